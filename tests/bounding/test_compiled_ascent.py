"""The compiled loops of the ascent, against the same steps on the array API."""

import math

import numpy as np
import pytest
from models import RELU, chain, dense, node

import relucid
from relucid.bounding.compiled import CompiledStepper
from relucid.bounding.device import Device, ForgoneSavings
from relucid.bounding.dual import FROM_PARENT, FROM_SCRATCH, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.bounding.stepper import Stepper
from relucid.core.budget import Budget

SHAPES = (14, 5), (9, 14), (2, 9)


def dual_of(activation, device):
    random = np.random.default_rng(0)
    first, second, last = (dense(random.normal(size=shape), random.normal(size=shape[0])) for shape in SHAPES)
    network = relucid.load_network(chain([1, 5], first, activation, second, RELU, last))
    graph = network.measuring(network.variables["Y"], np.arange(2), np.ones(2))
    folded = FoldedNetwork.of(back_substitute(graph, (np.full(5, -1.0), np.ones(5)), None, Budget()), Budget())
    return Dual(folded, folded.reading(graph.last, np.arange(2)), device, optimises_weights=True)


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize(
    "activation", [RELU, node("LeakyRelu", alpha=0.3), node("Abs"), node("Tanh")], ids=lambda a: a.op
)
def test_they_take_the_same_steps(activation, count, monkeypatch):
    dual = dual_of(activation, Device())
    batch = dual.improve(dual.roots(np.eye(1, 2), np.full(1, -np.inf)), FROM_SCRATCH, np.inf, Budget()).subproblems
    while len(batch) < count:
        batch = dual.improve(dual.split(batch), FROM_PARENT, np.inf, Budget()).subproblems
    batch, results = dual.split(batch).take(slice(count)), []
    for kind in (Stepper, CompiledStepper):
        monkeypatch.setattr(Dual, "_stepper", lambda *_, kind=kind: kind(Device()))
        results.append(dual.improve(batch, FROM_PARENT._replace(steps=3), np.inf, Budget()))
    plain, compiled = results
    assert (compiled.proved > batch.bound).any() and np.allclose(compiled.proved, plain.proved, atol=1e-3)
    assert np.allclose(compiled.subproblems.parameters, plain.subproblems.parameters, atol=1e-2)
    assert np.array_equal(compiled.subproblems.choices, plain.subproblems.choices)
    for number, arrays in plain.pulls.items():
        assert np.allclose(np.array(compiled.pulls[number])[..., :count], arrays, atol=1e-2)


@pytest.mark.parametrize(
    ("forgone", "memory", "kind"), [(0.0, None, Stepper), (math.inf, None, CompiledStepper), (math.inf, 10**4, Stepper)]
)
def test_an_easy_query_or_little_memory_does_without_them(forgone, memory, kind):
    dual = dual_of(RELU, Device(savings=ForgoneSavings(forgone)))
    assert type(dual._stepper(8, FROM_PARENT, Budget(memory=memory))) is kind
