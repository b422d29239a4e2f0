"""Softmax, against values that are known."""

import pytest
from models import chain, dense, node
from ops.test_curves import each_engine

import relucid
from relucid import Y, any_of, box


@each_engine
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_final_softmax_is_not_dropped(engine, arithmetic):
    """Scores (x, 0) on [0, 2] give at most 0.8808."""
    network = relucid.load_network(chain([1, 1], dense([[1], [0]]), node("Softmax")))
    options = {"engine": engine, "attack": False, "arithmetic": arithmetic}
    verdicts = [relucid.verify(network, box(0, 2) & (Y[0] >= level), **options).verdict for level in (0.88, 0.881, 0.9)]
    assert verdicts == ["sat", "unsat", "unsat"]


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
def test_order_among_softmax_outputs_is_decided_exactly_by_any_engine(solve, last):
    network = relucid.load_network(chain([1, 1], dense([[1], [0], [-1]]), node(last)))
    assert solve(network, box(0, 2) & any_of(Y[j] > Y[0] for j in (1, 2))).verdict == "unsat"
    assert solve(network, box(0, 2) & (Y[1] >= Y[0])).verdict == "sat"


def test_float32_softmax_can_tie_where_the_scores_do_not():
    model = chain([1, 1], dense([[1e-9], [0]]), node("Softmax"))
    verdicts = [relucid.robust(model, [0.5], 0.1, label=0, arithmetic=each).verdict for each in ("real", "float32")]
    assert verdicts == ["unsat", "sat"]
    underflows = chain([1, 1], dense([[0], [0], [0]], [0, -200, -300]), node("Softmax"))
    assert relucid.verify(underflows, box(0, 1) & (Y[2] >= Y[1]), arithmetic="float32").verdict == "sat"
