"""Classifiers whose class is not simply that of their highest output."""

import numpy as np
import onnx
import pytest
from commands import call
from models import IDENTITY, chain, dense, node, parsed, run

import relucid
from relucid import InputError, box

# The logit is x0 + 2 x1 - 1, which is 0.6 at POINT. Noise of 0.2 is the least that brings it to zero.
LOGIT, POINT = dense([1, 2], [-1]), [0.6, 0.5]
MODELS = {0: chain([1, 2], LOGIT), 0.5: chain([1, 2], LOGIT, node("Sigmoid"))}


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize("threshold", MODELS)
def test_one_output_against_a_threshold(threshold, attack, tmp_path):
    model, options = MODELS[threshold], {"threshold": threshold, "attack": attack, "threads": 1}
    assert relucid.robust(model, POINT, 0.199, certificate=tmp_path / "proof", **options).holds
    assert relucid.check(tmp_path / "proof", relucid.robust, model, POINT, 0.199, threshold=threshold).holds
    assert not relucid.check(tmp_path / "proof", relucid.robust, model, POINT, 0.199, threshold=threshold + 0.1).holds
    witness = relucid.robust(model, POINT, 0.201, **options).witness
    assert witness.outputs.tolist() == [threshold, run(model, witness.inputs).item()]
    assert witness.outputs[1] <= threshold
    bracket = relucid.radius(model, POINT, tolerance=0.01, **options)
    assert 0.19 <= bracket.lower <= 0.2 <= bracket.upper + 1e-6


def test_the_labels_of_a_binary_classifier():
    rows, labels = [POINT, POINT, [0.1, 0.1]], ["yes", "no", "no"]
    options = {"threshold": 0.5, "class_names": ["no", "yes"], "threads": 1}
    report = relucid.robust_dataset(MODELS[0.5], rows, 0.1, labels=labels, **options)
    assert [(each.predicted, each.holds) for each in report.samples] == [("yes", True), ("yes", False), ("no", True)]
    assert relucid.fair(MODELS[0.5], box([0, 0.6], 1), 0, **options).holds
    assert relucid.fair(MODELS[0.5], box([0, 0.4], 1), 0, **options).holds is False


def test_the_command_line_asks_for_the_threshold_and_takes_a_quotient(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODELS[0], "net.onnx")
    np.save("x.npy", POINT)
    line = "robust net.onnx --input x.npy --threads 1 --epsilon"
    assert "give --threshold" in call(f"{line} 0.1")[2]
    assert [call(f"{line} {each}/255 --threshold 0")[1].split()[0] for each in (50, 52)] == ["unsat", "sat"]
    assert call(f"{line} 1/0 --threshold 0")[0] == 2


def test_a_threshold_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="this one has 2"):
        relucid.robust(chain([1, 2], node("Relu")), POINT, 0.1, threshold=0)
    with pytest.raises(InputError, match="too large for float32"):
        relucid.robust(IDENTITY, [0.5], 0.1, threshold=1e39)
    with pytest.raises(InputError, match="not with reducing"):
        relucid.reduce(IDENTITY, "prune-weights", threshold=0)


def test_distances_are_not_taken_for_scores():
    nearest = parsed("""net (float[1, 2] x) => (int64[1] label, float[1, 2] distances) {
        squares = Mul(x, x)  label = ArgMin<axis = 1, keepdims = 0>(squares)  distances = Sqrt(squares)
    }""")
    with pytest.raises(InputError, match="its lowest output"):
        relucid.robust(nearest, POINT, 0.01)
    with pytest.raises(InputError, match="give --lowest-wins"):
        relucid.compare(nearest, nearest, box([0.1, 0.1], 1), top_class=True)
    assert relucid.robust(nearest, POINT, 0.01, max_change=0.1, threads=1).holds


@pytest.mark.parametrize("attack", [False, True])
@pytest.mark.parametrize(("types", "offset"), [(("float16", "float", 1), 1000.0), (("float", "double", 11), 1e8)])
def test_the_threshold_has_the_type_of_the_output(types, offset, attack):
    """The input's type would round the threshold down to the offset, which the output never reaches."""
    given, computed, code = types
    model = parsed(f"""net ({given}[1, 1] x) => ({computed}[1, 1] y) <{computed} offset = {{{offset}}}> {{
        wide = Cast<to = {code}>(x)  y = Add(wide, offset)
    }}""")
    options = {"threshold": offset + 0.2, "attack": attack, "threads": 1, "timeout": 60}
    assert relucid.robust(model, [0.5], 0.4, **options).verdict == "sat"
    assert relucid.robust(model, [0.5], 0.25, **options).verdict == "unsat"
