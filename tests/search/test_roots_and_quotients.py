"""Arguments that only their correlation keeps from a pole, against values that are known or that onnxruntime gives."""

import numpy as np
import pytest
from models import chain, dense, node

import relucid
from relucid import Y, box

SQUARED_LENGTH = node("Mul", "z", source="z"), node("ReduceSum", np.array([1]))
UNIT = *SQUARED_LENGTH, node("Sqrt", name="length"), node("Div", "length", source="z")
ANGLE = node("Sin", name="sine"), node("Cos", source="X"), node("Concat", "sine", axis=1, name="z")
# The number of inputs, which lie in [-1, 1]; the steps; and the greatest value of the first output.
CASES = {
    "a length at zero": (2, [node("Identity", name="z"), *SQUARED_LENGTH, node("Sqrt")], 2**0.5),
    "a product with itself": (3, [node("Transpose", name="t"), node("MatMul", "t", source="X"), node("Sqrt")], 3**0.5),
    "a parabola": (1, [node("Mul", "X"), node("Sub", "X"), node("Add", 0.3), node("Reciprocal")], 20),
    "a circle": (1, [*ANGLE, *UNIT], 1),
    # The two elements are 1 + 2 m and 1 - 2 m, for the inputs' mean m. Either can be 0, but not both.
    "a line of many inputs": (100, [dense(np.outer([0.02, -0.02], np.ones(100)), [1, 1], name="z"), *UNIT], 1),
}


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_the_greatest_value_is_decided_from_both_sides(case, arithmetic):
    inputs, steps, greatest = CASES[case]
    model, region = chain([1, inputs], *steps), box([-1] * inputs, 1)
    for share, verdict in ((1.3, "unsat"), (0.97, "sat")):
        result = relucid.verify(model, region & (Y[0] >= share * greatest), timeout=20, arithmetic=arithmetic)
        assert result.verdict == verdict


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_pole_among_many_inputs_is_never_proved_away(arithmetic):
    model = chain([1, 100], dense(np.outer([0.02, -0.02], np.ones(100)), [1, -1], name="z"), *UNIT)
    result = relucid.verify(model, box([-1] * 100, 1) & (Y[0] >= 2), timeout=20, arithmetic=arithmetic)
    assert result.verdict == "unknown" and "undefined value" in result.reason
