"""The pass through a transformer, and the checker's, against the graph's own values and onnxruntime's."""

import itertools
import tracemalloc
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from certificates import claim
from models import chain, dense, node, run, shaped
from transformer_models import LAST_AXIS, NORMS, transformer

import relucid
from relucid import Y, box
from relucid.bounding.normalised_rows import largest_eigenvalues
from relucid.bounding.transformer_pass import TransformerPass, estimated_cells
from relucid.checker.arithmetic import gamma_of
from relucid.checker.claim import Claim
from relucid.checker.rules import whole_query
from relucid.checker.transformers import WholeRowsPass
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import Rounding
from relucid.graph import spelling
from relucid.graph.graph import INPUT
from relucid.graph.intervals import Intervals
from relucid.graph.products import with_whole_products
from relucid.graph.row_operators import RowOperators

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def claim_on(model, inputs, radius, outputs=6):
    """Its last margins are the outputs themselves."""
    formula = box([-radius] * inputs, radius)
    for output in range(outputs):
        formula &= Y[output] <= 0
    return claim(model, formula, "float32", spans=())


def by_the_search(own, cuts):
    graph = with_whole_products(own.graph)
    case = whole_query(own)
    bounded = TransformerPass(graph, RowOperators.of(graph), (case.low[0, own.inputs], case.high[0, own.inputs]))
    deque(bounded.advance(cuts), maxlen=0)
    assert not bounded.is_empty
    return bounded.intervals


def by_the_checker(own, cuts, budget=None):
    case = whole_query(own)
    case.high[0, own.margins] = np.inf
    for number in cuts.low:
        case.narrow((0, own.spans[number]), *cuts.of(number))
    WholeRowsPass(own, case, gamma_of(own), budget or Budget()).narrow()
    return Intervals(
        own.graph, *({each: end[0, span] for each, span in own.spans.items()} for end in (case.low, case.high))
    )


def samples(inputs, radius, count=3000):
    """[input, point]. Half of the coordinates are at an end."""
    return np.float32(np.random.default_rng(0).uniform(-2 * radius, 2 * radius, (inputs, count)).clip(-radius, radius))


def assert_holds(bounds, values):
    for number in bounds.low:
        low, high = bounds.of(number)
        assert (low <= values[number].min(axis=1)).all() and (values[number].max(axis=1) <= high).all(), number


def no_cuts(own):
    return Intervals(own.graph, {}, {})


PASSES = pytest.mark.parametrize("bound", [by_the_search, by_the_checker])


@PASSES
@pytest.mark.parametrize("seed", range(24))
def test_every_node_stays_within_its_bounds_before_and_after_a_split(seed, bound, monkeypatch):
    random = np.random.default_rng(seed)
    if seed % 3 == 0:
        monkeypatch.setattr(spelling, "_SPELLINGS", {})
    inputs, radius = int(random.choice([1, 2, 3, 8])), 2.0 ** -int(random.integers(2, 7))
    quantizer = random.choice(["float", "float", "static", "dynamic"])
    model = transformer(seed, inputs, [*NORMS][seed % 4], random.choice([1, 5, 50]), quantizer)
    own, points = claim_on(model, inputs, radius), samples(inputs, radius)
    values, whole, rows = own.graph.evaluate(points.astype(float)), bound(own, no_cuts(own)), RowOperators.of(own.graph)
    assert (len(rows.softmaxes), len(rows.normalisations)) == (1, 2)
    assert_holds(whole, values)
    for number in (*rows.softmaxes, *(each.scale for each in rows.normalisations.values())):
        element, endless = int(np.ptp(values[number], axis=1).argmax()), np.full(len(values[number]), np.inf)
        cut = np.where(
            np.arange(len(endless)) == element, np.quantile(values[number][element], random.random()), np.nan
        )
        for low, high in ((np.fmax(-endless, cut), endless), (-endless, np.fmin(endless, cut))):
            is_inside = (low[element] <= values[number][element]) & (values[number][element] <= high[element])
            cuts = Intervals(own.graph, {number: low}, {number: high})
            assert_holds(bound(own, cuts), {each: table[:, is_inside] for each, table in values.items()})


@PASSES
@pytest.mark.parametrize(("norm", "sharpness"), [*itertools.product(NORMS, [1, 3000])])
def test_a_tiny_region_holds_what_onnxruntime_gives_and_little_more(norm, sharpness, bound):
    model, radius = transformer(1, 3, norm, sharpness), 2.0**-12
    own, truth = claim_on(model, 3, radius), run(model, samples(3, radius, 200).T)
    low, high = (end[-6:] for end in bound(own, no_cuts(own)).of(own.graph.last))
    assert ((low <= truth) & (truth <= high)).all()
    assert (high - low < 1.5 * np.ptp(truth, axis=0) + 2e-3).all()


@PASSES
@pytest.mark.parametrize("radius", [1 / 16, 1 / 4, 1 / 2, 7 / 8])
@pytest.mark.parametrize("kind", ["normalisation", "softmax"])
def test_one_operator_on_a_box_is_bounded_in_every_direction(kind, radius, bound):
    """With nothing around it, each of its error terms is needed in full somewhere."""
    random, directions = np.random.default_rng(0), np.array([*itertools.product([-1.0, 0, 1], repeat=3)])
    operator = [node("Softmax")] if kind == "softmax" else [node("LpNormalization")]
    for centre in ([2, 0, 0], [1, 1, 1], random.normal(0, 1.5, 3)):
        for moves in (np.eye(3), np.diag([1, 1, 0]), np.diag([0, 1, 0]), random.normal(0, 0.4, (3, 3))):
            model = chain([1, 3], dense(moves, centre), *operator, dense(directions))
            own = claim_on(model, 3, radius, len(directions))
            assert_holds(bound(own, no_cuts(own)), own.graph.evaluate(samples(3, radius).astype(float)))


def with_the_worst_errors(graph, points):
    """Each node errs by nearly all that a runtime may, in a direction that is drawn for each point."""
    random, values = np.random.default_rng(0), {INPUT: points}
    spelt = {each.id for rows in RowOperators.of(graph).softmaxes.values() for each in rows.inner}
    for each in graph.evaluating(values):
        if (op := each.op.as_affine or each.op.as_product) and each.id not in spelt:
            sizes = [np.abs(values[source]) for source in each.sources]
            summed = op.spread(sizes) if op.as_affine else op.evaluate(*sizes)
            values[each.id] += op.execution.relative * summed * random.choice([-0.99, 0.99], points.shape[1])
    return values


@PASSES
@pytest.mark.parametrize("is_spelt", [True, False])
@pytest.mark.parametrize("operator", ["Softmax", "LpNormalization"])
def test_one_operator_holds_the_worst_errors_of_float16(operator, is_spelt, bound, monkeypatch):
    """onnxruntime errs far less than it may, so its results would not show that such a term is missing."""
    if not is_spelt:
        monkeypatch.setattr(spelling, "_SPELLINGS", {})
    model = chain([1, 3], node(operator), dtype=np.float16)
    centre, radius = np.array([2, 1, 0.5]), 2.0**-9
    own = claim(model, box(centre - radius, centre + radius) & (Y[0] <= 0), "float16")
    values = with_the_worst_errors(with_whole_products(own.graph), centre[:, None] + samples(3, radius))
    bounds = bound(own, no_cuts(own))
    assert_holds(Intervals(own.graph, {each: bounds.low[each] for each in values}, bounds.high), values)


@PASSES
def test_a_normalisation_holds_the_worst_error_of_each_node_by_itself(bound, monkeypatch):
    """Among errors of like size, the room around one would hide that another is missing."""
    monkeypatch.setattr(spelling, "_SPELLINGS", {})
    centre, radius = np.array([2, 1, 0.5]), 2.0**-12
    formula = box(centre - radius, centre + radius) & (Y[0] <= 0)
    network = claim(chain([1, 3], node("LpNormalization")), formula, "float32").network
    for coarse in (each for each in network.graph.nodes if each.op.as_affine or each.op.as_product):
        op = replace(coarse.op, execution=Rounding(relative=0.01))
        graph = network.graph.with_nodes(
            replace(each, op=op) if each is coarse else each for each in network.graph.nodes
        )
        own = Claim(replace(network, graph=graph), formula)
        assert RowOperators.of(own.graph).normalisations
        assert_holds(bound(own, no_cuts(own)), with_the_worst_errors(own.graph, centre[:, None] + samples(3, radius)))


@PASSES
def test_codes_that_are_quantized_again_lose_nothing(bound):
    grid = 0.25, np.array(128, np.uint8)
    rounded = node("QuantizeLinear", *grid), node("DequantizeLinear", *grid)
    twice = node("Add", 0.1), *rounded, node("Sub", "once")
    model = chain([1, 2], dense([[1, 1], [1, -1]]), *rounded, node("Identity", name="once"), *twice, dense([[1, 1]]))
    own = claim_on(model, 2, 1, outputs=1)
    low, high = bound(own, no_cuts(own)).of(own.graph.last)
    assert -1e-3 < low[-1] <= 0 <= high[-1] < 1e-3


@pytest.mark.parametrize(
    "steps",
    [
        [node("Pow", 2.0), node("ReduceMean", LAST_AXIS), node("Sqrt"), node("Add", 1.0), node("Reciprocal")],
        [node("Pow", 2.0), node("ReduceMean", LAST_AXIS), node("Add", 1.0), node("Reciprocal")],
        [node("Pow", 2.0), node("MatMul", np.array([[1.0], [2.0]])), node("Pow", -0.5)],
        [node("Pow", 2.0), node("ReduceMean", np.array([0])), shaped(2, 1), node("Pow", -0.5)],
        [node("Add", 1.0), node("Pow", 2.0), node("ReduceMean", LAST_AXIS), node("Pow", -0.5)],
    ],
    ids=["added to the root", "no root", "unequal weights", "other rows", "another tensor"],
)
def test_a_scaling_that_only_looks_like_a_normalisation_is_not_taken_for_one(steps):
    model = chain([2, 2], *steps, node("Mul", "X"))
    assert not RowOperators.of(relucid.load_network(model).graph).normalisations


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def widened(width):
    random = np.random.default_rng(0)
    return dense(random.normal(size=(width, 2)), random.normal(size=width), name="wide")


@pytest.mark.parametrize(
    "steps",
    [
        [widened(192), shaped(96, 2), node("LpNormalization"), shaped(1, 192), node("LpNormalization")],
        [widened(600), shaped(600, 1), node("MatMul", "wide", position=1)],
    ],
    ids=["short rows and long ones", "a long dot product"],
)
def test_the_search_foresees_its_memory(steps):
    own = claim_on(chain([1, 2], *steps), 2, 2.0**-14, outputs=1)
    graph = with_whole_products(own.graph)
    cells = max(estimated_cells(graph, RowOperators.of(graph), (np.zeros(2), np.ones(2))))
    assert peak_bytes(lambda: by_the_search(own, no_cuts(own))) < 100 * cells


@pytest.mark.parametrize("kind", ["rows", "codes"])
def test_the_checker_gives_up_before_it_takes_more_memory_than_it_has(kind):
    grid = 2.0**-7, np.array(128, np.uint8)
    rounded = node("QuantizeLinear", *grid), node("DequantizeLinear", *grid), node("Tanh")
    if kind == "rows":
        own = claim_on(chain([1, 2], widened(4000), shaped(2000, 2), node("LpNormalization")), 2, 2.0**-40, outputs=1)
    else:
        own = claim_on(chain([1, 1], dense(np.eye(4000, 1), np.full(4000, 0.5)), *rounded), 1, 1, outputs=1)

    def work():
        with pytest.raises(Undecided, match="memory"):
            by_the_checker(own, no_cuts(own), Budget(memory=2**24))

    assert peak_bytes(work) < 2**24


def test_the_bound_on_an_eigenvalue_is_close_above_it():
    factors = np.random.default_rng(0).normal(size=(20, 6, 9)) * np.logspace(-30, 30, 20)[:, None, None]
    forms = factors @ factors.mT
    ratios = largest_eigenvalues(forms) / np.linalg.eigvalsh(forms)[:, -1]
    assert (ratios >= 1).all() and (ratios < 1.03).all()
