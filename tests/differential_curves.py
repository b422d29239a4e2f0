"""A random network of operators that are not piecewise linear, with a planted violation that nothing may prove away.

No brute force decides these, so the truth is an input at which onnxruntime shows the behaviour.
"""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
from models import chain, dense, learnt, node, run, shaped
from onnx import TensorProto
from onnx.parser import parse_graph

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS
from relucid.graph import spelling

_SECONDS = 0.12  # the margin is zero, so many time out, which is no fault
_WIDTH = 4
_CURVES = "Relu", "Sigmoid", "Tanh", "Softplus", "Elu", "Sin", "Cos", "Gelu", "Swish", "Mish", "HardSwish", "Erf"
_JUMPS = "Sign", "Floor", "Ceil", "Round", "ThresholdedRelu"


def _mixing(random, source, **options):
    return dense(random.normal(0, 0.8, (_WIDTH, _WIDTH)), random.normal(size=_WIDTH), source=source, **options)


def _sequences(random, source):
    """Recurrent layers, attention, masks, scatters, lookups and loops."""

    def recurrent(kind, gates, **attributes):
        weights = (random.normal(0, 0.8, shape) for shape in ((1, 2 * gates, 2), (1, 2 * gates, 2), (1, 4 * gates)))
        direction, clip = random.choice(["forward", "reverse"]), random.choice([0.7, 50.0])
        return [shaped(2, 1, 2), node(kind, *weights, hidden_size=2, direction=direction, clip=clip, **attributes)]

    other, mask = f"beside_{source}", [[0, random.choice([-np.inf, -1e38])], [0, 0]]
    reduction, places = random.choice(["add", "mul", "max", "min"]), random.integers(-_WIDTH, _WIDTH, (1, _WIDTH))
    index = node("Clip", -3.5, 3.5), node("Cast", to=TensorProto.INT64, name=other)
    heads, curve = shaped(1, 1, 2, 2, name=other), random.choice(["Relu", "Tanh", "Sin"])
    scanned = parse_graph(
        f"g (float[2] s, float[2] x) => (float[2] t, float[2] u) {{ a = Sub(x, s) t = {curve}(a) u = Mul(t, x) }}"
    )
    looped = parse_graph(
        "g (int64 i, bool c, float[1, 4] s) => (bool d, float[1, 4] t) "
        f"{{ d = Identity(c) a = {curve}(s) t = Sub({source}, a) }}"
    )
    sides = (parse_graph(f"g () => (float[1, 4] y) {{ y = {op}({other}) }}") for op in (curve, "Abs"))
    branches = dict(zip(("then_branch", "else_branch"), sides, strict=True))
    directions = {f"scan_{side}_directions": [int(random.integers(2))] for side in ("input", "output")}
    scan = node(
        "Scan",
        random.normal(size=2),
        position=1,
        name=[other, f"all_{source}"],
        body=scanned,
        num_scan_inputs=1,
        **directions,
    )
    blocks = [
        recurrent("RNN", 1),
        recurrent("GRU", 3, linear_before_reset=random.integers(2)),
        recurrent("LSTM", 4, input_forget=random.integers(2)),
        [heads, node("Attention", other, other, is_causal=random.integers(2))],
        [heads, node("Attention", other, other, mask, softcap=random.choice([0.0, 1.5]))],
        [shaped(2, 2), node("Add", mask), node("Softmax")],
        [node("ScatterElements", places, source, axis=1, reduction=reduction)],
        [node("ScatterND", np.stack([0 * places, places], axis=-1), source, reduction=reduction)],
        [*index, node("Gather", random.normal(size=_WIDTH), position=1)],
        [*index, node("GatherElements", other, source=source, axis=1)],
        [shaped(2, 2), scan, node("Identity", source=f"all_{source}")],
        [node("Loop", np.array(3), np.array(True), position=2, body=looped)],
        [node("Identity", name=other), node("If", np.array(random.random() < 0.5), source=None, **branches)],
    ]
    return [[_mixing(random, source), *block, shaped(1, _WIDTH)] for block in blocks]


def _curves(random, source):
    """Curves, products and Softmax."""
    mixed, square, row = partial(_mixing, random, source), shaped(2, 2), shaped(1, _WIDTH)
    other, curve = f"beside_{source}", node(random.choice(_CURVES))
    return [
        [mixed(), curve],
        [mixed(), curve, node("Add", source)],
        [mixed(), node("Tanh"), node("Mul", 3.0), node("Exp")],
        [mixed(), node("Abs"), node("Add", 0.3), node(random.choice(["Log", "Sqrt", "Reciprocal"]))],
        [mixed(name=other), mixed(), curve, node("Mul", other)],
        [mixed(), shaped(2, 2, name=other), mixed(), square, node("MatMul", other), row],
        [mixed(), node(random.choice(["Softmax", "LogSoftmax"]))],
        [mixed(), shaped(2, 2, name=other), node("Softmax"), node("MatMul", other), row],
        [mixed(), node("LayerNormalization", random.normal(size=_WIDTH), epsilon=0.1)],
    ]


def _jumps(random, source):
    """Signs, roundings, rankings and norms."""
    mixed, row, other = partial(_mixing, random, source), shaped(1, _WIDTH), f"beside_{source}"
    winner = node(random.choice(["ArgMax", "ArgMin"]), axis=1, keepdims=0)
    ranked = node("TopK", np.array([_WIDTH]), name=[other, f"order_{source}"], largest=random.integers(2))
    mask, binarize = node("OneHot", np.array([_WIDTH]), [-0.5, 1.0]), [node("Sign"), node("Add", 0.1), node("Sign")]
    image, kernel = (shaped(1, 1, 2, 2, name=name) for name in (None, other))
    return [
        [mixed(), node(random.choice(_JUMPS))],
        [mixed(), node(random.choice(_JUMPS)), node("Sub", source)],
        [mixed(), *binarize, dense(random.choice([-1, 1], (_WIDTH, _WIDTH))), node(random.choice(_JUMPS))],
        [mixed(), *binarize, dense(random.choice([-1, 1], (_WIDTH, _WIDTH))), *binarize],
        [mixed(), winner, mask],
        [mixed(), node("Softmax"), winner, node("Sub", np.int64(2)), mask],
        [mixed(), ranked],
        [mixed(), ranked, node("Cast", source=f"order_{source}", to=TensorProto.FLOAT)],
        [mixed(), node("Atan"), node("Mul", 0.9), node("Tan")],
        [mixed(), node(random.choice(["ReduceProd", "ReduceLogSumExp"])), node("Add", source)],
        [mixed(), node("Abs"), node("Add", 0.3), node("LpNormalization", p=random.integers(1, 3))],
        [mixed(), shaped(1, _WIDTH, 1, 1), node("LRN", size=3, alpha=0.5), row],
        [mixed(), kernel, mixed(), image, node("Conv", other, pads=[1, 1, 0, 0]), node("Trilu"), row],
    ]


def _tabular(random, source):
    """The operators of scikit-learn's exporter."""
    mixed, outputs = partial(_mixing, random, source), [f"label_{source}", f"scores_{source}"]
    linear = {
        "coefficients": random.normal(size=_WIDTH**2).tolist(),
        "intercepts": random.normal(size=_WIDTH).tolist(),
        "post_transform": random.choice(["NONE", "LOGISTIC", "SOFTMAX"]),
    }
    classifier = learnt("LinearClassifier", name=outputs, classlabels_ints=[3, -1, 0, 2], **linear)
    label, scores = (node("Cast", source=each, to=TensorProto.FLOAT) for each in outputs)
    fillers = random.normal(size=random.choice([1, _WIDTH])).tolist()
    imputer = learnt("Imputer", imputed_value_floats=fillers, replaced_value_float=random.choice([0.0, np.nan]))
    encoder = learnt("OneHotEncoder", cats_int64s=[1, -1, 0]), node("MatMul", random.normal(size=3))
    return [
        [learnt("LinearRegressor", targets=_WIDTH, **linear)],
        [classifier, scores],
        [classifier, scores, learnt("Normalizer", norm="L1")],
        [classifier, label, node("Add", source)],
        [mixed(), node("Relu"), imputer],
        [mixed(), *encoder],
        [mixed(), learnt("Normalizer", norm=random.choice(["L1", "L2", "MAX"]))],
    ]


def _cases(random, source):
    """Slices that an input moves, which are decided by cases."""
    start, end = f"start_{source}", f"end_{source}"
    first = node("Gather", np.array([0]), source="X", axis=1), node("Cast", to=TensorProto.INT64), shaped(1)
    ends = node("Add", np.array([2 * _WIDTH]), name=start), node("Add", np.array([_WIDTH]), name=end)
    long = dense(random.normal(size=(5 * _WIDTH, _WIDTH)), source=source)
    return [[*first, *ends, long, node(random.choice(["Relu", "Tanh"])), node("Slice", start, end, np.array([1]))]]


# Each gives blocks to choose from. A block is steps from the tensor named `source` to another of the same shape.
KINDS = {"curves": _curves, "jumps": _jumps, "sequences": _sequences, "tabular": _tabular, "cases": _cases}


def planted(seed, kind):
    """A model, a region, and onnxruntime's outputs at some of its inputs. Seeds take the first block in turn."""
    random = np.random.default_rng(seed)
    size = int(random.integers(1, 4))
    steps = [dense(random.normal(size=(_WIDTH, size)), name="block0")]
    for number in range(random.integers(1, 4)):
        blocks = KINDS[kind](random, f"block{number}")
        block = blocks[random.integers(len(blocks)) if number else seed % len(blocks)]
        steps += [*block, node("Identity", name=f"block{number + 1}")]
    model = chain([1, size], *steps, dense(random.normal(size=(2, _WIDTH))), opset=24)
    # In a narrow region the bounds are nearly exact, so that a small mistake in them shows. A wide one has jumps in it.
    is_wide = kind in ("jumps", "tabular", "cases") and seed % 3
    low = random.normal(size=size).astype(np.float32)
    high = (low + 10 ** random.uniform(-1 if is_wide else -5, 0.5)).astype(np.float32)
    shares = np.vstack([random.integers(0, 2, (16, size)), random.random((48, size))])
    inputs = np.clip((low + shares * (high - low)).astype(np.float32), low, high)
    outputs = run(model, inputs).astype(float)
    return model, box(low, high), outputs


def _unspelt():
    return patch.multiple(spelling, _MOST_ELEMENTWISE_PRODUCTS=0, _MOST_MATRIX_PRODUCTS=0, _MOST_SOFTMAX_UNITS=0)


def compare(seed, kind):
    """The true verdict, and a line for each method that is at odds with it."""
    model, region, outputs = planted(seed, kind)
    is_one_network, faults = kind != "cases", []
    network = relucid.load_network(model) if is_one_network else model
    first, second = outputs[outputs[:, 0].argmax()].tolist()
    formula = region & (Y[0] >= first) & (Y[1] <= second)
    with _unspelt() if seed % 2 else nullcontext():
        for engine in ("auto", "bisect", "branch"):
            result = relucid.verify(network, formula, engine=engine, attack=False, timeout=_SECONDS)
            if result.verdict == "unsat":
                faults.append(f"{engine} says unsat")
            if result.witness and not result.witness.exact_inputs:
                shown = run(model, [result.witness.inputs])[0].tolist()
                if not (shown[0] >= first and shown[1] <= second):
                    faults.append(f"{engine} gives a false witness")
        for domain in sorted(set(DOMAINS) - {"exact"}) if is_one_network else ():
            ranges = relucid.bounds(network, region, domain, timeout=60)
            if (outputs < ranges.lower).any() or (outputs > ranges.upper).any():
                faults.append(f"the {domain} domain leaves out an output")
    return "sat", faults
