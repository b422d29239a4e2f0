"""Make up loans.csv, and train loans.onnx on it: a scikit-learn pipeline that grants or refuses a loan.

The pipeline is given the applicant's sex, and leaves it out. It does read the region.
"""

import csv
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

COUNT, REGIONS = 120, ["east", "north", "west"]
HERE = Path(__file__).parent

random = np.random.default_rng(0)
age, income = random.integers(18, 76, COUNT), random.uniform(12, 120, COUNT).round(1)
grade, sex, region = random.integers(3, size=COUNT), random.integers(2, size=COUNT), random.integers(3, size=COUNT)
merit = (income - 55) / 20 + np.minimum(age - 30, 10) / 15 - 0.8 * (grade - 1) + 0.4 * (region == 1)
labels = np.where(merit + random.normal(0, 0.3, COUNT) > 0, "grant", "refuse")
rows = np.column_stack([age, income, grade, sex, np.eye(3)[region]]).astype(np.float32)

scaler = make_column_transformer((StandardScaler(), [0, 1, 2, 4, 5, 6]))
pipeline = make_pipeline(scaler, MLPClassifier((8,), solver="lbfgs", alpha=3, random_state=0)).fit(rows, labels)
(HERE / "loans.onnx").write_bytes(to_onnx(pipeline, rows[:1], target_opset=17).SerializeToString())

with open(HERE / "loans.csv", "w", newline="") as file:
    table = csv.writer(file, lineterminator="\n")
    table.writerow(["age", "income", "grade", "sex", *(f"region_{name}" for name in REGIONS), "label"])
    words = np.array(list("ABC"))[grade], np.array(["female", "male"])[sex]
    table.writerows(zip(age, income, *words, *np.eye(3, dtype=int)[region].T, labels, strict=True))
