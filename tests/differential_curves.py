"""A random network of curves, products, jumps or sequences, with a planted violation that nothing may prove away.

No brute force decides these, so the truth is an input at which onnxruntime shows the behaviour.
"""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from models import chain, dense, node, run
from onnx import TensorProto

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS
from relucid.graph import spelling

_SECONDS = 0.3  # the margin is zero, so many time out, which is no fault
_WIDTH = 4
_CURVES = "Relu", "Sigmoid", "Tanh", "Softplus", "Elu", "Sin", "Cos", "Gelu", "Swish", "Mish", "HardSwish", "Erf"
_JUMPS = "Sign", "Floor", "Ceil", "Round", "ThresholdedRelu"


def _sequence_block(random, source):
    """Steps through a recurrent layer, attention, a mask, a scatter or a lookup."""

    def shaped(*shape, **options):
        return node("Reshape", np.array(shape), **options)

    def recurrent(kind, gates, **attributes):
        weights = (random.normal(0, 0.8, shape) for shape in ((1, 2 * gates, 2), (1, 2 * gates, 2), (1, 4 * gates)))
        direction, clip = random.choice(["forward", "reverse"]), random.choice([0.7, 50.0])
        return [shaped(2, 1, 2), node(kind, *weights, hidden_size=2, direction=direction, clip=clip, **attributes)]

    other, mask = f"beside {source}", [[0, random.choice([-np.inf, -1e38])], [0, 0]]
    reduction, places = random.choice(["add", "mul", "max", "min"]), random.integers(-_WIDTH, _WIDTH, (1, _WIDTH))
    index = node("Clip", -3.5, 3.5), node("Cast", to=TensorProto.INT64, name=other)
    blocks = [
        recurrent("RNN", 1),
        recurrent("GRU", 3, linear_before_reset=random.integers(2)),
        recurrent("LSTM", 4, input_forget=random.integers(2)),
        [shaped(1, 1, 2, 2, name=other), node("Attention", other, other, is_causal=random.integers(2))],
        [shaped(2, 2), node("Add", mask), node("Softmax")],
        [node("ScatterElements", places, source, axis=1, reduction=reduction)],
        [*index, node("Gather", random.normal(size=_WIDTH), position=1)],
        [*index, node("GatherElements", other, source=source, axis=1)],
    ]
    mixed = dense(random.normal(0, 0.8, (_WIDTH, _WIDTH)), random.normal(size=_WIDTH), source=source)
    return [mixed, *blocks[random.integers(len(blocks))], shaped(1, _WIDTH)]


def _block(random, source, has_jumps):
    """Steps from the tensor named `source` to another of the same shape."""

    def mixed(**options):
        return dense(random.normal(0, 0.8, (_WIDTH, _WIDTH)), random.normal(size=_WIDTH), source=source, **options)

    square, row = node("Reshape", np.array([2, 2])), node("Reshape", np.array([1, _WIDTH]))
    other, curve = f"beside {source}", node(random.choice(_CURVES))
    blocks = [
        [mixed(), curve],
        [mixed(), curve, node("Add", source)],
        [mixed(), node("Tanh"), node("Mul", 3.0), node("Exp")],
        [mixed(), node("Abs"), node("Add", 0.3), node(random.choice(["Log", "Sqrt", "Reciprocal"]))],
        [mixed(name=other), mixed(), curve, node("Mul", other)],
        [mixed(), node("Reshape", np.array([2, 2]), name=other), mixed(), square, node("MatMul", other), row],
        [mixed(), node(random.choice(["Softmax", "LogSoftmax"]))],
        [mixed(), node("Reshape", np.array([2, 2]), name=other), node("Softmax"), node("MatMul", other), row],
        [mixed(), node("LayerNormalization", random.normal(size=_WIDTH), epsilon=0.1)],
    ]
    if has_jumps:
        winner = node(random.choice(["ArgMax", "ArgMin"]), axis=1, keepdims=0)
        ranked = node("TopK", np.array([_WIDTH]), name=[other, f"order of {source}"], largest=random.integers(2))
        mask, binarize = node("OneHot", np.array([_WIDTH]), [-0.5, 1.0]), [node("Sign"), node("Add", 0.1), node("Sign")]
        image, kernel = (node("Reshape", np.array([1, 1, 2, 2]), name=name) for name in (None, other))
        blocks = [
            [mixed(), node(random.choice(_JUMPS))],
            [mixed(), node(random.choice(_JUMPS)), node("Sub", source)],
            [mixed(), *binarize, dense(random.choice([-1, 1], (_WIDTH, _WIDTH))), node(random.choice(_JUMPS))],
            [mixed(), *binarize, dense(random.choice([-1, 1], (_WIDTH, _WIDTH))), *binarize],
            [mixed(), winner, mask],
            [mixed(), node("Softmax"), winner, node("Sub", np.int64(2)), mask],
            [mixed(), ranked],
            [mixed(), ranked, node("Cast", source=f"order of {source}", to=TensorProto.FLOAT)],
            [mixed(), node("Atan"), node("Mul", 0.9), node("Tan")],
            [mixed(), node(random.choice(["ReduceProd", "ReduceLogSumExp"])), node("Add", source)],
            [mixed(), node("Abs"), node("Add", 0.3), node("LpNormalization", p=random.integers(1, 3))],
            [mixed(), node("Reshape", np.array([1, _WIDTH, 1, 1])), node("LRN", size=3, alpha=0.5), row],
            [mixed(), kernel, mixed(), image, node("Conv", other, pads=[1, 1, 0, 0]), node("Trilu"), row],
        ]
    return blocks[random.integers(len(blocks))]


def planted(seed, has_jumps=False, has_sequences=False):
    """A model, a region, and onnxruntime's outputs at some of its inputs."""
    random = np.random.default_rng(seed)
    size = int(random.integers(1, 4))
    steps = [dense(random.normal(size=(_WIDTH, size)), name="block 0")]
    for number in range(random.integers(1, 4)):
        source = f"block {number}"
        block = _sequence_block(random, source) if has_sequences else _block(random, source, has_jumps)
        steps += [*block, node("Identity", name=f"block {number + 1}")]
    model = chain([1, size], *steps, dense(random.normal(size=(2, _WIDTH))), opset=24)
    # In a narrow region the bounds are nearly exact, so that a small mistake in them shows.
    low = random.normal(size=size).astype(np.float32)
    high = (low + 10 ** random.uniform(-1 if has_jumps and seed % 3 else -5, 0.5)).astype(np.float32)
    shares = np.vstack([random.integers(0, 2, (16, size)), random.random((48, size))])
    inputs = np.clip((low + shares * (high - low)).astype(np.float32), low, high)
    outputs = run(model, inputs).astype(float)
    return model, box(low, high), outputs


def _unspelt():
    return patch.multiple(spelling, _MOST_ELEMENTWISE_PRODUCTS=0, _MOST_MATRIX_PRODUCTS=0, _MOST_SOFTMAX_UNITS=0)


def compare(seed, has_jumps=False, has_sequences=False):
    """The true verdict, and a line for each method that is at odds with it."""
    model, region, outputs = planted(seed, has_jumps, has_sequences)
    network, faults = relucid.load_network(model), []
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
        for domain in sorted(set(DOMAINS) - {"exact"}):
            ranges = relucid.bounds(network, region, domain, timeout=60)
            if (outputs < ranges.lower).any() or (outputs > ranges.upper).any():
                faults.append(f"the {domain} domain leaves out an output")
    return "sat", faults
