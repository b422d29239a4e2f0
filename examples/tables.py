"""Questions about the loan model, by the names of its features."""

from pathlib import Path

import relucid

model = relucid.load_network(Path(__file__).with_name("loans.onnx"))
features = relucid.load_features(Path(__file__).with_name("loans.toml"))
applicant = {"age": 41, "income": 70, "grade": "B", "sex": "female", "region": "west"}

steady = relucid.robust(model, applicant, features=features, vary={"age": 2, "income": "10%", "region": "any"})
print("Small errors in the form do not change the decision:", steady.holds)

room = relucid.radius(model, applicant, features=features, vary={"income": "1%"}, tolerance=0.1)
print(f"The income may be off by {room.lower:.1f}%.")

by_sex, by_region = relucid.fair(model, features, "sex"), relucid.fair(model, features, "region")
print("The sex never decides:", by_sex.holds)
print("The region never decides:", by_region.holds, by_region.witness.table.features)

slight = relucid.fair(model, features, "region", max_change=0.6)
print("It moves a probability by at most 0.6:", slight.holds)
