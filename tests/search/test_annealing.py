"""Annealing on the inputs of a quantized network."""

import numpy as np
import pytest
from models import chain, dense, node
from search.test_attack import context_of
from search.test_quantized import outputs, rounded

import relucid
from relucid import Y, box
from relucid.graph.graph import INPUT
from relucid.kernels.annealing import AnnealingScratch, Moves, anneal
from relucid.search.attack.annealing import Annealer
from relucid.search.attack.first_layers import FirstLayers
from relucid.search.attack.objective import Objective
from relucid.search.context import Context
from relucid.spec.lattice import in_tighter_form, with_integers


def network(seed, *middle):
    """Integer inputs, a quantized convolution, `middle`, and a sum. No weight is a round number, so no sum ties."""
    random = np.random.default_rng(seed)
    first = node("Conv", random.normal(0, 0.2, (4, 1, 3, 3)), random.normal(0, 1, 4), pads=[1] * 4)
    last = dense(random.normal(0, 1, (1, 256)))
    return chain(
        [1, 1, 8, 8], *rounded(1), first, *rounded(1), node("Identity", name="first"), *middle, node("Flatten"), last
    )


def run(model, inputs):
    """onnxruntime's optimiser would round the weights, so it is off."""
    return outputs(model, inputs, as_written=True)


def context_within(model, radius):
    return context_of(model, box([-radius] * 64, radius) & (Y[0] <= 0), arithmetic="as-written")


def second_convolution():
    return node("Conv", np.random.default_rng(9).normal(0, 0.2, (4, 4, 3, 3)), pads=[1] * 4)


MIDDLES = {
    "one layer": ([], 1),
    "a table": ([node("HardSwish"), *rounded(0.37)], 1),
    "two layers": ([second_convolution(), node("Relu"), *rounded(0.7)], 2),
    "a skip": ([second_convolution(), *rounded(0.7), node("Add", "first"), *rounded(0.913)], 3),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_the_kernel_follows_each_move_as_onnxruntime_computes_it(name):
    (middle, depth), random = MIDDLES[name], np.random.default_rng(0)
    model = network(0, *middle)
    problem = with_integers(context_within(model, 3).problem, keep_values=True)
    graph = in_tighter_form(problem.graph, has_tables=True)
    depths = FirstLayers.of_each_depth(graph, 10**6)
    assert len(depths) == depth
    layers, ends = depths[-1], np.array(problem.box.outer, np.float32)
    values, scratch = graph.evaluate(np.zeros((64, 1), np.float32)), AnnealingScratch.of(layers.units)
    tables, arguments = layers.tables(np.vstack([ends, np.zeros(64)]).T), layers.arguments(values)
    costs, before = layers.costs(values, np.ones((1, 1), np.float32)), run(model, values[INPUT].T).item()
    for moved in random.integers(64, size=40, dtype=np.int32):
        is_greedy = moved % 2 == 0
        move = Moves(np.array([moved]), random.choice(np.float32([-2, 1]), 1), np.float32([0 if is_greedy else np.inf]))
        tried, effect = anneal(layers.units, tables, arguments, costs, ends, move, 1, scratch)
        after = run(model, arguments[None, :64]).item()
        assert tried == 1 and np.abs(arguments[:64]).max() <= 3
        assert after <= before + 1e-3 if is_greedy else abs(after - before) == pytest.approx(effect, abs=1e-3)
        before = after


def test_layers_with_too_many_links_are_left_to_the_gradient():
    model = network(0, *MIDDLES["two layers"][0])
    graph = context_within(model, 1).problem.graph
    assert [len(FirstLayers.of_each_depth(graph, most)) for most in (1000, 5000, 20_000)] == [0, 1, 2]


@pytest.mark.parametrize("on_codes", [True, False])
def test_annealing_turns_roundings_to_its_advantage(on_codes):
    model = network(1)
    context = context_within(model, 1)
    if on_codes:
        context = Context(with_integers(context.problem, keep_values=True), context.judge, context.query)
    annealer = Annealer(context, Objective(context.problem.goal, 1))
    point, margin = min(annealer.run(np.zeros(64)), key=lambda reached: reached[1].item())
    assert margin.item() == pytest.approx(run(model, point.T).item(), abs=1e-3)
    graph, centre = context.problem.graph, np.zeros((64, 1))
    slopes = dict(graph.gradients(graph.evaluate(centre), np.ones((1, 1))))[INPUT]
    at_centre, at_corner = run(model, np.vstack([centre.T, -np.sign(slopes.T)])).ravel()
    assert at_centre - margin.item() > 1.2 * (at_centre - at_corner)


def test_the_attack_anneals_where_descents_fall_short(monkeypatch):
    monkeypatch.setattr("relucid.search.heuristics.ANNEALING_START_SECONDS", 0)
    model = network(1)
    context = context_within(model, 1)
    least = min(margin.item() for _, margin in Annealer(context, Objective(context.problem.goal, 1)).run(np.zeros(64)))
    result = relucid.verify(model, box([-1] * 64, 1) & (Y[0] <= least + 3), arithmetic="as-written", timeout=60)
    assert result.verdict == "sat" and result.statistics["annealing moves"]
