"""Training the layers that the graph holds in pieces: recurrent ones, Einsums and those of a .rlv file."""

import numpy as np
import pytest
from models import RELU, chain, node, run
from onnx import numpy_helper
from reduction.test_reduce import FLATTEN, assert_valid, error, inputs_for, operators

import relucid

pytest.importorskip("torch")

RANDOM = np.random.default_rng(0)


def recurrent(kind, gates, **attributes):
    weights = (RANDOM.normal(size=shape) for shape in ((1, gates * 3, 2), (1, gates * 3, 3), (1, gates * 6)))
    cell = node(kind, *weights, hidden_size=3, **attributes)
    return chain([1, 2, 2], node("Transpose", perm=[1, 0, 2]), cell, node("Transpose", perm=[2, 0, 1, 3]), FLATTEN)


def sparse_rlv(folder):
    """Each of its hidden units reads two of the inputs, and each output a few of those units."""

    def unit(kind, name, sources):
        return f"{kind} {name} 0.5 " + " ".join(f"{RANDOM.normal():.3f} {source}" for source in sources)

    lines = [f"Input x{number}" for number in range(70)]
    lines += [unit("ReLU", f"h{number}", [f"x{number}", f"x{number + 10}"]) for number in range(60)]
    lines += [unit("Linear", f"y{start}", [f"h{start + step}" for step in range(10)]) for start in range(0, 60, 10)]
    lines += [f"Assert {bound} 1.0 x{number}" for number in range(70) for bound in ("<= 0.0", ">= 1.0")]
    (path := folder / "sparse.rlv").write_text("\n".join(lines))
    return path


MODELS = {
    "GRU": recurrent("GRU", 3, linear_before_reset=1),
    "LSTM": recurrent("LSTM", 4),
    "RNN": recurrent("RNN", 1),
    "Einsum": chain([1, 3, 4], node("Einsum", RANDOM.normal(size=(5, 4)), equation="bti,oi->bto"), RELU, FLATTEN),
}


def zeros_of(model):
    return {each.name: (numpy_helper.to_array(each) == 0).tolist() for each in model.graph.initializer}


@pytest.mark.parametrize("name", [*MODELS, "sparse"])
def test_training_wins_back_what_pruning_lost(name, tmp_path):
    source = MODELS.get(name) or sparse_rlv(tmp_path)
    original = MODELS.get(name) or relucid.reduce(source, "prune-weights", amount=0, data=np.zeros((1, 70))).model
    options = {"data": inputs_for(original, 200), "steps": 80}
    pruned = relucid.reduce(source, "prune-weights", amount=0.4, **options).model
    trained = relucid.reduce(source, "prune-weights,dropout-train", amount=[0.4, 0], **options).model
    assert_valid(trained)
    assert operators(trained) == operators(pruned) and "Gemm" not in operators(trained)
    assert zeros_of(trained) == zeros_of(pruned)
    unseen = inputs_for(original, seed=2)
    assert error(trained, original, unseen) < 0.9 * error(pruned, original, unseen)


def test_stabilize_flattens_a_recurrent_layer(monkeypatch):
    monkeypatch.setattr("relucid.reduction.stability._LAST_LOOKS", 1)
    original, inputs = MODELS["RNN"], inputs_for(MODELS["RNN"], 100)
    stable = relucid.reduce(original, "stabilize", amount=0.99, epsilon=0.3, data=inputs, steps=60).model
    assert run(stable, inputs).std(axis=0).mean() < 0.95 * run(original, inputs).std(axis=0).mean()
