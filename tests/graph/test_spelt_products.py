"""Products that are spelt with squares."""

import numpy as np
from models import chain, dense, node, run

import relucid
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.graph.execution import as_executed
from relucid.graph.products import balanced
from relucid.graph.spelling import with_small_operators_spelt


def test_a_gate_that_is_shut_on_every_sample_does_not_blow_up_the_error_term():
    """The samples show next to no variation in the gate, so the squares are badly balanced, and huge where it opens."""
    gate = dense(np.full((1, 20), 3.0), [-60.0]), node("Sigmoid", name="gate")
    model = chain([1, 20], *gate, dense(np.full((1, 20), 0.1), source="X"), node("Mul", "gate"))
    network, ends = relucid.load_network(model), (np.zeros(20), np.ones(20))
    executed = as_executed(with_small_operators_spelt(network))
    graph = balanced(executed.reading(executed.variables["Y"]), *ends)
    bounds = back_substitute(graph, ends, None, Budget())
    (least,), (most,) = bounds.of(graph.last)
    assert -1e-3 < least <= 0 and run(model, [ends[1]]).item() <= most < 1.001
