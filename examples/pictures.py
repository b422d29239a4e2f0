"""Lighting and patches, on the digit classifier that comes with relucid."""

from importlib.resources import files

import numpy as np

import relucid

data = files("relucid") / "data"
model, digit = relucid.load_network(data / "lenet.onnx"), np.load(data / "digits.npz")["images"][0]

lit = relucid.robust(model, digit, brightness=0.2, contrast=0.2)
print("The class stays within 20% of brightness and contrast:", lit.holds)

patched = relucid.robust(model, digit, patch=6)
print("It stays under any patch of 6 x 6 pixels:", patched.holds, patched.witness.changes)
