"""Zonotopes that are carried through a loop hold every path, and cost no more as the loop goes on."""

from fractions import Fraction

import numpy as np
import pytest
from models import perceptron

import relucid
from relucid.bounding.carried_zonotopes import CarriedZonotopes
from relucid.core.budget import Budget
from relucid.expressions.assembly import Assembly
from relucid.expressions.program import Program
from relucid.graph.loops import ForwardOrder, as_loop
from relucid.spec.problem import with_margins

TURN = 0.97 * np.array([[np.cos(0.7), -np.sin(0.7)], [np.sin(0.7), np.cos(0.7)]])
PLANTS = {
    "sine": lambda x: np.sin(x),
    "product": lambda x: x * x[::-1],
    "maximum": lambda x: np.maximum(x, 0.5 * x[::-1]) - x.min(),
    "jump": lambda x: np.where(x > 0.1, 0.1, -0.1) + np.floor(4 * x) / 8,
    "root": lambda x: np.sqrt(x**2 + 1) / (2 + np.tanh(x)),
    "clip": lambda x: np.clip(x, -0.1, 0.2),
}


def _unrolled(plant, steps):
    """A graph whose last node has every state, and the program that runs it in onnxruntime."""
    policy, states = relucid.load_network(perceptron(1, 2, 8, 2)), [relucid.variables([-1, -1], 1)]
    for _ in range(steps):
        states.append(TURN @ states[-1] + 0.05 * plant(states[-1]) + 0.02 * policy(states[-1]))
    path = np.stack(states[1:])
    program = Program.of([path], Budget())
    assembly = Assembly(program)
    margins = [assembly.objective(path, position) <= 0 for position in range(path.size)]
    graph = with_margins(assembly.network(None), margins)
    return graph, program, path


@pytest.mark.parametrize("name", PLANTS)
def test_they_hold_sampled_paths_in_onnxruntime(name):
    graph, program, path = _unrolled(PLANTS[name], 16)
    random = np.random.default_rng(0)
    centres, radii = random.uniform(-0.7, 0.7, (2, 12)), np.array([0, 1e-9, 1e-4, 1e-2, 0.1, 0.3] * 2)
    forms = CarriedZonotopes(ForwardOrder.of(graph), centres - radii, centres + radii)
    offsets = np.clip(random.normal(size=(2, 12, 6)), -1, 1)
    points = centres[..., None] + radii[:, None] * offsets
    over_reals = graph.evaluate(points.reshape(2, -1))
    for node in forms.nodes():
        (low, high), values = forms.ends_of(node.id), over_reals[node.id].reshape(-1, 12, 6)
        assert (low[..., None] <= values).all() and (values <= high[..., None]).all()
    executed = program.elements(path).read(program.run(points.reshape(2, -1))).reshape(-1, 12, 6)
    assert (low[..., None] <= executed).all() and (executed <= high[..., None]).all()
    assert np.median((high - low)[-1, radii <= 1e-4]) < 1e-3


def test_they_hold_exact_values_where_rounding_is_all_that_there_is():
    x = relucid.variables([0, 0], 1)
    for _ in range(30):
        x = TURN @ (abs(x + 1e6) - 1e6) / 3 * 3.3
    program = Program.of([x], Budget())
    assembly = Assembly(program)
    margins = [assembly.objective(x, position) <= 0 for position in range(2)]
    graph, points = with_margins(assembly.network(None), margins), np.random.default_rng(0).random((2, 3))
    forms = CarriedZonotopes(ForwardOrder.of(graph), points, points)
    exact = graph.evaluate(np.frompyfunc(Fraction, 1, 1)(points))
    for node in forms.nodes():
        low, high = forms.ends_of(node.id)
        assert (low <= exact[node.id]).all() and (exact[node.id] <= high).all()
    assert (high - low).max() < 1e-4


def test_a_turning_state_neither_swells_nor_gathers_generators():
    graph, *_ = _unrolled(PLANTS["sine"], 100)
    order = as_loop(graph, 100)
    forms, counts = CarriedZonotopes(order, np.full((2, 1), 0.3), np.full((2, 1), 0.31)), []
    for node in forms.nodes():
        counts.append(forms.zonotopes[node.id].generators.shape[1])
    low, high = forms.ends_of(graph.last)
    assert max(counts) < 60 and (high - low)[-2:].max() < 0.02


def test_a_deep_network_of_even_width_is_no_loop():
    assert as_loop(relucid.load_network(perceptron(0, 2, *[20] * 30, 1)).graph, 16) is None
