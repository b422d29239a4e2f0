"""How the loan model's output changes with its features, and how steep the braking controller is."""

from pathlib import Path

import relucid

HERE = Path(__file__).parent
model, features = relucid.load_network(HERE / "loans.onnx"), HERE / "loans.toml"

by_income = relucid.monotone(model, features, increasing=["income"], label="grant")
print(f"More income never hurts: {by_income.holds}, give or take {by_income.slack:.1g} for rounding")

by_grade = relucid.monotone(model, features, increasing=["grade"], label="grant")
print("A later grade never hurts:", by_grade.holds, by_grade.witness.table.features["grade"])

steepest = relucid.lipschitz(HERE / "braking.onnx", relucid.box([20, 10], [30, 15]), output=1)
print(f"Errors of 0.1 in both sensors move the score for braking by at most {0.1 * steepest.upper:.3f}")
