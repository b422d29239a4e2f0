"""Curves, against 60-digit arithmetic and onnxruntime."""

import math
from dataclasses import dataclass
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
import torch
from devices import LikeAGpu
from models import assert_encloses_onnxruntime, chain, dense, node, run
from truths import TRUE_CURVES

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS
from relucid.formats.onnx.runtime import Session
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate
from relucid.kernels.cache import kernel
from relucid.kernels.curves import line_below, slopes_between
from relucid.ops import smooth
from relucid.ops.curve import Curve
from relucid.ops.curve_pieces import concave, convex
from relucid.ops.power import Power
from relucid.search import heuristics
from relucid.search.bisect.curve_tables import tabulated

# A new curve needs its formula in truths.py, and a row here unless an ONNX operator has its name.
SPELT = {
    smooth.NormalCdf(): [node("Div", 2**0.5), node("Erf"), node("Add", 1.0), node("Mul", 0.5)],
    smooth.TanhGelu(): [node("Gelu", approximate="tanh")],
}
CURVES = {
    op: (formula, SPELT.get(op, [node(type(op).__name__)])) for op, formula in TRUE_CURVES.items() if op != smooth.Tan()
}
OPSET = 24


@dataclass(frozen=True)
class Wave(Curve):
    """No part of relucid knows this one, which has four pieces and three turns."""

    pieces = (concave(end=-1.0), convex(-1.0, 0.0), concave(0.0, 1.0), convex(start=1.0))
    error_floor = 8.0

    def function(self, x):
        return x * (5 + x * x * (3 * x * x - 10))

    def derivative(self, x):
        return 5 + x * x * (15 * x * x - 30)


FORMULAS = {op: formula for op, (formula, _) in CURVES.items()}
FORMULAS |= {smooth.Tan(): mp.tan, Wave(): lambda x: 3 * x**5 - 10 * x**3 + 5 * x, Power(3.0): lambda x: x**3}
each_curve = pytest.mark.parametrize("op", CURVES, ids=repr)
each_description = pytest.mark.parametrize("op", FORMULAS, ids=repr)
each_engine = pytest.mark.parametrize("engine", ["auto", "bisect", "branch"])
compiled_line = kernel(lambda *arguments: line_below(*arguments))
compiled_slopes = kernel(lambda *arguments: slopes_between(*arguments))


def intervals(count):
    random = np.random.default_rng(0)
    low = random.normal(size=count) * 10.0 ** random.integers(-3, 3, count)
    return low, low + random.random(count) * 10.0 ** random.integers(-9, 3, count)


def awkward_intervals(op, count):
    """Random ones, and others that end at a bend or a turn, are a point, or lie far out."""
    marks = [piece.start for piece in op.pieces if math.isfinite(piece.start)] + op.turning_points(np.float64(0))
    ends = [
        (mark + before, mark + after) for mark in marks for before, after in ((0, 0), (0, 2), (-2, 0), (-1e-7, 1e-7))
    ]
    ends += [(-3, 3), (-5, 50), (0, 20), (1e-12, 1), (1e6, 1e6 + 2), (-1e15, -1e15 + 4), (-1e30, 1e30), (700, 720)]
    return np.concatenate([intervals(count), np.transpose(ends)], axis=1)


def test_every_named_curve_is_tested():
    classes = [each for each in vars(smooth).values() if isinstance(each, type) and issubclass(each, Curve)]
    assert {each() for each in classes if not each.__abstractmethods__} == {*CURVES, smooth.Tan()}


@each_description
def test_a_curve_is_the_same_on_a_device(op):
    x = np.random.default_rng(0).normal(0, 3, (40, 2))
    tensor = torch.tensor(x)
    with LikeAGpu():
        ours = op.evaluate(tensor), *op.gradient([tensor], tensor, 0.0)
        assert op.evaluate(tensor.float()).dtype == torch.float32
    assert np.allclose(torch.stack(ours), [op.evaluate(x), *op.gradient([x], x, 0.0)], equal_nan=True)


@each_description
@mp.workdps(60)
def test_the_description_is_true(op):
    formula, random = FORMULAS[op], np.random.default_rng(0)
    for piece in op.pieces:
        start, end = max(piece.start, -45), min(piece.end, 45)
        shares = np.append(random.random(24), [1e-12, 1e-3, 1 - 1e-3, 1 - 1e-12])
        x = np.sort(
            np.append(start + (end - start) * shares, np.clip(3 * random.normal(size=8), start + 0.1, end - 0.1))
        )
        slopes = [mp.diff(formula, mp.mpf(each)) for each in x]
        assert all(piece.bend * step >= -1e-50 for step in np.diff(slopes))
        for ours, truth in ((op.function(x), [formula(mp.mpf(each)) for each in x]), (op.derivative(x), slopes)):
            assert (abs(ours - truth) <= op.library_error / 2 * (abs(ours) + op.error_floor)).all()
    for bend in (piece.start for piece in op.pieces[1:] if op != smooth.HardSwish()):
        assert abs(mp.diff(formula, mp.mpf(bend), 2)) < 1e-15


@each_description
@mp.workdps(60)
def test_lines_and_ranges_enclose_the_function(op):
    low, high = awkward_intervals(op, 40)
    interval, tilted = op.interval(low, high), op.offset_range(-0.3, low, high)
    fans, steepest = [op.fan(side, low, high).lines for side in (0, 1)], op.steepest(low, high) + np.zeros(len(low))
    for i, (start, end) in enumerate(zip(low, high, strict=True)):
        sides = []
        for side, sign in enumerate((1, -1)):
            in_kernel = sign * np.array(compiled_line(tabulated((op,)), side, start, end, 1e-15))
            fan = zip(fans[side].slope[:, i], fans[side].offset[:, i], strict=True)
            sides.append([(0, interval[side][i]), (-0.3, tilted[side][i]), in_kernel, *fan])
            assert not (abs(fans[side].slope[:, i]) > steepest[i]).any()
        if not op.is_defined(low, high)[i]:
            assert all(np.isinf(offset) for side in sides for _, offset in side)
            continue
        assert end > 700 or np.isfinite(sides[0] + sides[1]).all()
        for x in map(mp.mpf, np.clip([*np.linspace(start, end, 5), *op.turning_points(start)], start, end)):
            below, above = ([mp.mpf(slope) * x + mp.mpf(offset) for slope, offset in side] for side in sides)
            value = FORMULAS[op](mp.mpf(np.clip(x, -1e4, 1e4)) if op in (smooth.NormalCdf(), smooth.Exp()) else x)
            assert max(below) <= value <= min(above), (start, end)


@each_description
@np.errstate(all="ignore")
def test_lines_touch_the_function_and_never_cross_it(op):
    """On a fine grid, which would show a turn that the bounds missed."""
    random = np.random.default_rng(1)
    low = random.normal(size=300) * 4
    high = low + random.random(300) * 10.0 ** random.uniform(-1, 1.3, 300)
    low, high = (end[op.is_defined(low - 0.01, high + 0.01)] for end in (low, high))
    x = np.linspace(low, high, 2001)
    values, slopes, curves = op.function(x), op.derivative(x), tabulated((op,))
    slack = 1e-3 * np.ptp(values, axis=0) + 1e-5 * (1 + abs(values).max(axis=0))
    for side, sign in enumerate((1, -1)):
        in_kernel = sign * np.transpose(
            [compiled_line(curves, side, *ends, 1e-15) for ends in zip(low, high, strict=True)]
        )
        fan = zip(*op.fan(side, low, high).lines, strict=True)
        for slope, offset in [(0, op.interval(low, high)[side]), in_kernel, *fan]:
            gap = (sign * (values - slope * x - offset)).min(axis=0)
            assert (gap >= 0).all() and (gap <= slack).all()
    flattest, steepest = np.transpose([compiled_slopes(curves, 0, *ends) for ends in zip(low, high, strict=True)])
    assert (np.maximum(flattest, op.slope_range[0]) <= slopes).all()
    assert (slopes <= np.minimum(steepest, op.slope_range[1])).all() and (abs(slopes) <= op.lipschitz(low, high)).all()


def test_an_interval_with_a_pole_gets_no_bounds():
    low, high = np.array([[1.5, 1.6], [1.6, 4.7], [100 * math.pi + 1.57, 100 * math.pi + 1.58]]).T
    assert np.isfinite(smooth.Tan().interval(low, high)).tolist() == [[False, True, False]] * 2


def test_hard_swish_evaluates_exactly():
    x = np.array([Fraction(-7, 2), Fraction(1, 3), Fraction(22, 7)])
    assert smooth.HardSwish().evaluate(x).tolist() == [0, Fraction(5, 27), Fraction(22, 7)]


def assert_covers_onnxruntime(steps, dtype, is_positive=False):
    """Fused and as written, from the least number of the type to the greatest."""
    limits = np.finfo(dtype)
    sizes = np.exp(np.linspace(math.log(limits.smallest_subnormal), math.log(limits.max) - 1e-3, 1500))
    x = np.concatenate([np.linspace(-20, 20, 8001), np.linspace(-760, 720, 3001), sizes, -sizes]).astype(dtype)
    x = x[x > 0] if is_positive else x
    model = chain([len(x)], *steps, opset=OPSET, dtype=dtype)
    try:
        sessions = [
            Session(model.SerializeToString(), {"X": x.shape}, [model.graph.output[0].name], plain) for plain in (0, 1)
        ]
    except relucid.InputError:
        pytest.skip("onnxruntime has no kernel of this type")
    executed = as_executed(relucid.load_network(model))
    # An affine node's error term grows with its largest operand, so small and large inputs are bounded apart.
    results, scales = [session(x) for session in sessions], np.log2(abs(x.astype(float)).clip(32)) // 128
    for is_chosen in [abs(x) <= 32, *(scales == scale for scale in np.unique(scales))]:
        point = np.where(is_chosen, x, 1).astype(float)
        with np.errstate(all="ignore"):
            enclosure = propagate(executed.graph, point, point)
        low, high = (executed.variables["Y"].read(end)[is_chosen] for end in (enclosure.low, enclosure.high))
        for theirs in results:
            assert (((low <= theirs[is_chosen]) & (theirs[is_chosen] <= high)) | (high - low == np.inf)).all()
        assert abs(point).max() > 32 or np.isfinite(high - low)[abs(x[is_chosen]) < 8].all()


@each_curve
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_error_term_covers_onnxruntime(op, dtype):
    assert_covers_onnxruntime(CURVES[op][1], dtype, is_positive=op == smooth.Log())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_error_term_covers_onnxruntimes_tangent(dtype):
    """Its poles keep it out of the random networks below, and so out of `CURVES`."""
    assert_covers_onnxruntime([node("Tan")], dtype)
    poles = ((np.arange(-3000, 3000) + 0.5) * np.pi).astype(dtype)
    assert_encloses_onnxruntime(chain([len(poles)], node("Tan"), dtype=dtype), poles[None])


@each_engine
def test_a_tangent_is_bounded_only_between_its_poles(engine):
    model, options = chain([1, 1], node("Tan"), node("Sub", "X")), {"engine": engine, "attack": False, "timeout": 60}
    assert relucid.verify(model, box(-1.5, 1) & (Y[0] >= 0.56), **options).verdict == "unsat"
    assert relucid.verify(model, box(1, 2) & (Y[0] >= 100), **options).verdict != "unsat"


def test_nothing_is_proved_about_an_exponential_that_overflows():
    model, formula = chain([1, 1], node("Exp"), node("Mul", 1e-30)), box(0, 89) & (Y[0] <= -1)
    verdicts = [relucid.verify(model, formula, arithmetic=each, timeout=60).verdict for each in ("real", "float32")]
    assert verdicts == ["unsat", "unknown"]


@each_engine
def test_nothing_is_proved_where_a_logarithm_is_undefined(engine):
    model, options = chain([1, 1], node("Log")), {"engine": engine, "attack": False, "timeout": 60}
    assert relucid.verify(model, box(1e-6, 2) & (Y[0] >= 0.7), **options).verdict == "unsat"
    assert relucid.verify(model, box(-1, 2) & (Y[0] >= 0.7), **options).verdict == "unknown"


def small_network(op, seed=0, scale=2):
    """Two layers of a curve. A logarithm's arguments are kept positive, and an exponential's small."""
    random, steps = np.random.default_rng(seed), []
    for shape in ((3, 2), (2, 3)):
        weights, bias = random.normal(size=shape) * (0.5 if op == smooth.Exp() else scale), random.normal(size=shape[0])
        if op == smooth.Log():
            bias = abs(weights).sum(axis=1) * (3 if steps else 1) + 0.2
        steps += [dense(weights, bias), *CURVES[op][1]]
    return chain([1, 2], *steps, dense(random.normal(size=(1, 2))), opset=OPSET)


def on_a_grid(model):
    return run(model, np.stack(np.meshgrid(*[np.linspace(-1, 1, 61)] * 2)).reshape(2, -1).T)


@each_curve
@pytest.mark.parametrize("seed", range(2))
def test_each_engine_closes_in_on_the_maximum(op, seed):
    model = small_network(op, seed)
    network, values = relucid.load_network(model), on_a_grid(model)
    margin = max(0.02 * np.ptp(values), 1e-3)  # well above float32's rounding
    for engine in ("auto", "bisect", "branch"):
        for level, expected in ((values.max() - margin, "sat"), (values.max() + margin, "unsat")):
            formula = box([-1, -1], 1) & (Y[0] >= float(level))
            assert relucid.verify(network, formula, engine=engine, attack=False, timeout=60).verdict == expected, engine


@each_curve
def test_branch_splits_it_in_batches(op, monkeypatch):
    monkeypatch.setattr(heuristics, "FEW_UNITS", 0)  # a network this small would otherwise go straight to the LP
    model = small_network(op, scale=0.7 if op.is_periodic else 2)  # the highest of many waves takes long to find
    values = on_a_grid(model)
    for share, expected in ((-0.02, "sat"), (0.1, "unsat")):
        formula = box([-1, -1], 1) & (Y[0] >= float(values.max() + share * max(np.ptp(values), 0.05)))
        assert relucid.verify(model, formula, engine="branch", attack=False, timeout=60).verdict == expected


def test_a_gate_that_does_not_quite_close_is_allowed_for():
    ranges = relucid.bounds(chain([1, 1], node("Sigmoid"), node("Mul", "X")), box([-1e6], -1e6), "interval")
    assert ranges.lower[0] < -1e6 * 2**-24


@each_curve
def test_each_domain_encloses_it(op, no_attained_ranges):
    network, values = relucid.load_network(small_network(op)), on_a_grid(small_network(op))
    for domain in set(DOMAINS) - {"exact"}:
        ranges = relucid.bounds(network, box([-1, -1], 1), domain=domain)
        assert -1e6 < ranges.lower.item() <= values.min() and values.max() <= ranges.upper.item() < 1e6, domain


@pytest.mark.parametrize("op", [smooth.Sin(), smooth.Gelu(), smooth.Exp()], ids=repr)
@pytest.mark.parametrize("engine", ["bisect", "branch"])
def test_two_networks_are_compared(op, engine):
    layers = (dense([[1, 2], [weight, -1]]) for weight in (1, 1.125))
    first, second = (chain([1, 2], layer, *CURVES[op][1], dense([1, -1]), opset=OPSET) for layer in layers)
    seen = float(abs(on_a_grid(first) - on_a_grid(second)).max())
    for factor, expected in ((0.95, "sat"), (1.2, "unsat")):
        result = relucid.compare(
            first, second, box([-1, -1], 1), factor * seen, engine=engine, attack=False, timeout=60
        )
        assert result.verdict == expected


ERF_GATE = [node("Div", 2**0.5, source="X"), node("Erf"), node("Add", 1.0)]
# How exporters write the gated curves, each with the one that it is.
PATTERNS = {
    "silu": (smooth.Swish(), [node("Sigmoid"), node("Mul", "X")]),
    "quick gelu": (smooth.Swish(), [node("Mul", 1.702), node("Sigmoid"), node("Mul", "X", position=1)]),
    "swish with alpha": (smooth.Swish(), [node("Swish", alpha=-2.0)]),
    "gelu, halved last": (smooth.Gelu(), [*ERF_GATE, node("Mul", "X"), node("Mul", 0.5)]),
    "gelu, gate halved": (smooth.Gelu(), [*ERF_GATE, node("Mul", 0.5), node("Mul", "X")]),
    "gelu, halved first": (smooth.Gelu(), [node("Mul", 0.5, name="half"), *ERF_GATE, node("Mul", "half")]),
    "mish": (smooth.Mish(), [node("Softplus"), node("Tanh"), node("Mul", "X")]),
    "hard sigmoid": (smooth.HardSwish(), [node("HardSigmoid", alpha=1 / 6), node("Mul", "X")]),
    "relu6": (smooth.HardSwish(), [node("Add", 3.0), node("Clip", 0.0, 6.0), node("Div", 6.0), node("Mul", "X")]),
}


def curves_in(model):
    network = relucid.load_network(model)
    outputs = network.variables["Y"]
    graph = network.measuring(outputs, np.arange(len(outputs)), np.ones(len(outputs)))
    return [each.op for each in graph.nodes if not each.op.as_affine]


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_product_with_a_gate_is_one_curve(name, dtype):
    op, steps = PATTERNS[name]
    assert curves_in(chain([1, 3], *steps, opset=OPSET, dtype=dtype)) == [op]
    assert_covers_onnxruntime(steps, dtype)


ZERO_BUT_FOR_ROUNDING = (
    node("Add", -(2.0**14), -(2.0**-10), source=None),
    node("Add", 2.0**14),
    node("Add", 2.0**-10, name="c"),
)


@pytest.mark.parametrize(
    "steps",
    [
        [node("Add", 1.0), node("Sigmoid"), node("Mul", "X")],
        [node("Sigmoid"), node("Add", 0.25), node("Mul", "X")],
        [node("Sigmoid"), node("Add", 1e6), node("Sub", 1e6), node("Mul", "X")],
        [node("Mul", [1.0, 2.0]), node("Sigmoid"), node("Mul", "X")],
        [node("Gather", [1, 0], axis=1), node("Sigmoid"), node("Mul", "X")],
        [node("HardSigmoid", beta=0.4), node("Mul", "X")],
        [node("Tanh"), node("Mul", "X")],
        [*ZERO_BUT_FOR_ROUNDING, node("Add", "c", source="X"), node("Sigmoid"), node("Mul", "X")],
        [node("Sigmoid"), node("Add", 0.1), node("Add", 0.2), node("Sub", 0.1), node("Sub", 0.2), node("Mul", "X")],
        [node("Add", 16.0), node("Sub", 13.0), node("Clip", 0.0, 6.0), node("Mul", "X")],
        [node("Add", 2.0**-11), node("Clip", 0.0, 2.0**-10), node("Mul", "X")],
        [node("Cast", to=10), node("Sigmoid"), node("Cast", to=1), node("Mul", "X")],
    ],
    ids=lambda steps: " ".join(step.op for step in steps),
)
def test_other_products_stay_products(steps):
    model = chain([1, 2], *steps)
    assert not any(isinstance(op, smooth.Gated) for op in curves_in(model))
    assert_encloses_onnxruntime(model, np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32) * 4)


@pytest.mark.parametrize(
    "steps", [[node("Gelu")], [node("Gelu", approximate="tanh")], PATTERNS["gelu, halved last"][1]]
)
def test_back_substitution_bounds_gelu_closely(steps):
    model = chain([1, 1], *steps, opset=OPSET)
    values, ranges = run(model, np.linspace(-3, 3, 601)), relucid.bounds(model, box(-3, 3), domain="backsub")
    assert 0 <= values.min() - ranges.lower.item() < 1e-3 and 0 <= ranges.upper.item() - values.max() < 1e-3
