"""Cuts, lookups and the dynamic quantizer, against exact enumeration and onnxruntime."""

import itertools

import numpy as np
import pytest
from models import RELU, chain, dense, node
from search.test_quantized import outputs, random_network, rounded

import relucid
from relucid import Y, box
from relucid.core.rounding import as_fractions
from relucid.encoding.cuts import rounded_rows
from relucid.graph.execution import as_executed
from relucid.graph.quantized_forms import with_dynamic_quantizers
from relucid.ops.lookup import Lookup
from relucid.search import heuristics
from relucid.solvers.propagation import LinearLimits
from relucid.spec.lattice import in_tighter_form

DYNAMIC = node("DynamicQuantizeLinear", name=["q", "s", "z"]), node("DequantizeLinear", "s", "z")


@pytest.mark.parametrize("seed", range(12))
def test_any_weights_give_cuts_that_every_integer_point_meets(seed):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(3, 4)).round(1 + seed % 3)
    low, is_integer = random.integers(-200, 200, 4) - 0.25, np.array([True, True, True, False])
    point = low + random.choice([0.25, 1.6, 3.25], 4)
    limits = LinearLimits(low, low + 3.5, matrix @ point - [0, 1, np.inf], matrix @ point + [2, 1.5, 0.5])
    rows, columns = np.indices(matrix.shape).reshape(2, -1)
    cuts, most = rounded_rows((rows, columns, matrix.ravel()), limits, is_integer, random.normal(size=(10, 3)), point)
    grid = (np.array(list(itertools.product(*[np.arange(4) + 0.25] * 3, np.arange(8) / 2))) + low).T
    sums = as_fractions(matrix) @ as_fractions(grid)
    inside = grid[:, ((limits.row_low[:, None] <= sums) & (sums <= limits.row_high[:, None])).all(axis=0)]
    assert len(cuts) and inside.size
    assert (as_fractions(cuts) @ as_fractions(inside) <= most[:, None]).all()


def test_a_cut_is_the_rounding_of_its_row():
    """2 x <= 3 gives x <= 1."""
    limits = LinearLimits(np.zeros(1), np.full(1, 9.0), np.full(1, -np.inf), np.full(1, 3.0))
    entries = np.zeros(1, int), np.zeros(1, int), np.full(1, 2.0)
    cuts, most = rounded_rows(entries, limits, np.ones(1, bool), np.full((1, 1), 0.5), np.full(1, 1.5))
    assert 1 <= most[0] / cuts[0, 0] < 1 + 1e-6


def test_a_tree_with_cuts_and_trials_from_its_root_agrees_with_running_every_code(monkeypatch):
    monkeypatch.setattr(heuristics, "NODES_BEFORE_CUTS", 0)
    monkeypatch.setattr(heuristics, "CODE_BATCH_RANGE", (4, 4))
    rounds = 0
    for seed in range(4):
        model, region, inputs = random_network(seed)
        network, lead = relucid.load_network(model), (outputs(model, inputs) @ [1, -1]).max()
        for limit, verdict in ((lead, "sat"), (lead + 1e-3, "unsat")):
            result = relucid.verify(network, region & (Y[0] - Y[1] >= limit), engine="branch", attack=False, threads=1)
            assert result.verdict == verdict
            rounds += result.statistics.get("rounds of cuts", 0)
    assert rounds


def test_an_outputs_codes_are_split_last():
    """Splitting them first makes the LP's objective flat, and this search then takes thousands of LPs."""
    random = np.random.default_rng(2)
    hidden = dense(random.normal(0, 0.2, (6, 40))), *rounded(1 / 16)
    model = chain([1, 40], *rounded(1 / 16), *hidden, dense(random.normal(0, 0.5, (2, 6))), *rounded(1 / 8))
    query = box([-1 / 16] * 40, 1 / 16) & (Y[0] - Y[1] >= 0.75)
    result = relucid.verify(model, query, engine="branch", attack=False, threads=1, arithmetic="as-written", timeout=60)
    assert result.verdict == "sat" and result.statistics["LPs"] < 1000


def between_quantizers(activation):
    random = np.random.default_rng(0)
    hidden = dense(random.normal(size=(6, 2)), random.normal(size=6)), *rounded(0.04, 3), node(activation)
    last = *rounded(1 / 64, -100), dense(random.normal(size=(2, 6))), *rounded(0.02)
    return chain([1, 2], *rounded(0.1), *hidden, *last)


@pytest.mark.parametrize("activation", ["HardSwish", "Tanh", "LeakyRelu"])
def test_an_activation_between_quantizers_is_decided_as_a_table(activation, monkeypatch):
    monkeypatch.setattr(heuristics, "CODE_BATCH_RANGE", (32, 32))
    model, inputs = between_quantizers(activation), np.array(list(itertools.product(range(-8, 9), repeat=2))) * 0.1
    network = relucid.load_network(model)
    for execution in as_executed(network).executions:
        assert any(isinstance(each.op, Lookup) for each in in_tighter_form(execution.graph, has_tables=True).nodes)
    highest = max(outputs(model, inputs, as_written)[:, 0].max() for as_written in (False, True))
    for engine, (room, verdict) in itertools.product(("bisect", "branch"), ((0, "sat"), (0.01, "unsat"))):
        query = box([-0.8, -0.8], 0.8) & (Y[0] >= highest + room)
        assert relucid.verify(network, query, engine=engine, attack=False, threads=1).verdict == verdict


def test_a_tables_relaxation_is_the_range_over_its_codes():
    random = np.random.default_rng(0)
    lows = random.integers(-9, 9, 12).astype(float)
    op = Lookup(-4, lows, lows + (random.random(12) < 0.3))
    ends, slopes = np.sort(random.integers(-4, 8, (2, 50)), axis=0), random.normal(size=50)
    least, most = op.offset_range(slopes, ends[0] - 0.5, ends[1] + 0.5)
    for unit, (first, last) in enumerate(ends.T):
        codes = np.arange(first, last + 1)
        offsets = np.array([op.lows, op.highs])[:, codes + 4] - slopes[unit] * codes
        assert 0 <= offsets.min() - least[unit] < 1e-12 and 0 <= most[unit] - offsets.max() < 1e-12


@pytest.mark.parametrize("width", [0, 1e-4, 1e-2, 1])
@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_a_dynamic_quantizers_bounds_hold_what_onnxruntime_gives(width, shift):
    model, random = chain([1, 24], *DYNAMIC), np.random.default_rng(0)
    graph = with_dynamic_quantizers(as_executed(relucid.load_network(model)).graph)
    op = next(each.op for each in graph.nodes if each.op.as_coupled)
    for scale in (1e-33, 1, 1e6):
        low = scale * (random.normal(size=24) * (random.random(24) < 0.8) + shift)
        points = np.float32(low + scale * width * random.normal(0.5, 1, (40, 24)).clip(0, 1)).astype(float)
        truth, ends = outputs(model, points), [(points.min(axis=0), points.max(axis=0))]
        (least, most), planes = op.enclose(ends, None), op.linear_bounds(ends, None, None, graph.gamma)
        assert ((least <= truth) & (truth <= most)).all()
        assert (np.abs(planes.step.op.evaluate(points.T).T - truth) <= planes.noise).all()
        if not width and scale == 1:
            assert np.median(most - least) < 1e-4


@pytest.mark.parametrize("inputs", [2, 40])
def test_a_margin_below_half_a_dynamic_step_is_decided(inputs):
    """Input 0 sets the step to 1, so the others, from 7.1 to 7.4, round to 7."""
    model = chain([1, inputs], RELU, *DYNAMIC, dense([np.arange(inputs) > 0]))
    region, total = box([255, *[7.1] * (inputs - 1)], [255, *[7.4] * (inputs - 1)]), 7.0 * (inputs - 1)
    options = {"threads": 1, "timeout": 30}
    assert relucid.verify(model, region & (Y[0] >= total * 1.05), attack=False, **options).verdict == "unsat"
    assert relucid.verify(model, region & (Y[0] <= total * 1.001), **options).verdict == "sat"


def mixed_slopes_case():
    """A model, a region, and the least output. Input 0 sets the step to 1, and 40 others run from 7 to 10.

    Each adds its rounding, less 0.3 times itself. That is least at 7.5, where neither a flat line nor one of slope 1
    comes near it, but a mix of them does.
    """
    steps = node("Identity", name="x"), *DYNAMIC, dense([np.arange(41) > 0], name="rounded")
    model = chain([1, 41], *steps, dense([-0.3 * (np.arange(41) > 0)], source="x"), node("Add", "rounded"))
    return model, box([255, *[7] * 40], [255, *[10] * 40]), 40 * (7 - 0.3 * 7.5)


def test_the_least_element_cannot_be_at_its_lowest_while_the_span_is_at_its_shortest():
    """As the background of a normalised image. Its code would be -34 if the two were independent, but is never so."""
    model, (low, high) = chain([1, 3], *DYNAMIC), (np.array([[0, 0, 254], [1, 1, 255]]) / 255 - 0.1307) / 0.3081
    graph = with_dynamic_quantizers(as_executed(relucid.load_network(model)).graph)
    op = next(each.op for each in graph.nodes if each.op.as_coupled)
    shares = np.array([*itertools.product(np.linspace(0, 1, 9), repeat=3)])
    points = np.float32(low + shares * (high - low)).astype(float)
    truth, (least, most) = outputs(model, points), op.enclose([(points.min(axis=0), points.max(axis=0))], None)
    assert ((least <= truth) & (truth <= most)).all()
    assert least[0] > truth[:, 0].min() - 1e-4


def test_slopes_through_a_dynamic_quantizer_are_tuned():
    model, region, least = mixed_slopes_case()
    assert outputs(model, [[255, *[7.4999] * 40]]).item() == pytest.approx(least, abs=0.01)
    options = {"engine": "branch", "threads": 1, "timeout": 30}
    assert relucid.verify(model, region & (Y[0] <= least - 0.05), attack=False, **options).verdict == "unsat"
    assert relucid.verify(model, region & (Y[0] <= least + 0.01), attack=False, **options).verdict != "unsat"


def test_the_attack_finds_a_witness_that_only_dynamic_rounding_makes():
    """Without rounding, the sum is at most 39 times 7.6. It takes nearly all the inputs rounded up to pass 310."""
    model = chain([1, 40], *DYNAMIC, dense([np.arange(40) > 0]))
    result = relucid.verify(model, box([255, *[6] * 39], [255, *[7.6] * 39]) & (Y[0] >= 310), threads=1, timeout=30)
    assert result.verdict == "sat" and "LPs" not in result.statistics


@pytest.mark.parametrize("end", [np.inf, np.nan])
def test_a_dynamic_quantizer_of_an_unbounded_element_has_no_finite_planes(end):
    graph = with_dynamic_quantizers(as_executed(relucid.load_network(chain([1, 2], *DYNAMIC))).graph)
    op, ends = next(each.op for each in graph.nodes if each.op.as_coupled), [(np.array([1.0, 0]), np.array([2, end]))]
    with np.errstate(all="ignore"):
        assert not (op.enclose(ends, None)[1] < np.inf).any()
        assert not np.isfinite(op.linear_bounds(ends, None, None, graph.gamma).noise).any()
