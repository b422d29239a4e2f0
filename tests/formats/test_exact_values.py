"""Bounds over the reals against each operator's formula in 60-digit arithmetic, which shares nothing with the importer.

The boxes are so narrow that the bounds are nearly the values, so a rounding in the wrong direction shows.
"""

from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from models import chain, dense, learnt, node, shaped
from onnx import TensorProto
from onnx.parser import parse_graph

import relucid
from relucid import Y, box
from relucid.core.options import DOMAINS

RANDOM = np.random.default_rng(0)
FLOAT = node("Cast", to=TensorProto.FLOAT)
exact, exp, tanh = (np.frompyfunc(each, 1, 1) for each in (mp.mpf, mp.exp, mp.tanh))


def w(*shape):
    """Weights that float32 holds."""
    return RANDOM.normal(0, 0.7, shape).astype(np.float32).astype(float)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softmax(x):
    return exp(x) / exp(x).sum(axis=-1, keepdims=True)


def rnn(own, recurrent, h, _):
    return tanh(own + recurrent(h)), None


def gru(own, recurrent, h, _):
    update, reset = np.split(sigmoid(own + recurrent(h))[:4], 2)
    return (1 - update) * tanh(own + recurrent(reset * h))[4:] + update * h, None


def lstm(own, recurrent, h, c):
    entry, way_out, forget, new = np.split(own + recurrent(h), 4)
    c = sigmoid(forget) * c + sigmoid(entry) * tanh(new)
    return sigmoid(way_out) * tanh(c), c


def unrolled(kind, gates, cell):
    """Three steps of two inputs and two units. Like the next two functions, it gives the steps and their formula."""
    weights, state_weights, biases = w(2 * gates, 2), w(2 * gates, 2), w(2, 2 * gates)

    def formula(x):
        h, c, states = exact(np.zeros(2)), exact(np.zeros(2)), []
        for step in x.reshape(3, 2):
            h, c = cell(weights @ step + biases[0], lambda state: state_weights @ state + biases[1], h, c)
            states.append(h)
        return np.array(states)

    layer = node(kind, weights[None], state_weights[None], biases.reshape(1, -1), hidden_size=2)
    return [shaped(3, 1, 2), layer], formula


def attention(mask, **attributes):
    def formula(x):
        tokens = x.reshape(3, 2)
        shown = np.tril(np.ones((3, 3))) if attributes.get("is_causal") else np.isfinite(mask)
        return softmax(np.where(shown, tokens @ tokens.T / mp.sqrt(2), mp.mpf("-inf"))) @ tokens

    return [shaped(1, 1, 3, 2, name="t"), node("Attention", "t", "t", mask, **attributes)], formula


def linear(op, transform, function):
    weights, bias = w(3, 6), w(3)
    attributes = {"coefficients": weights.ravel().tolist(), "intercepts": bias.tolist(), "post_transform": transform}
    if op == "LinearRegressor":
        steps = [learnt(op, targets=3, **attributes)]
    else:
        steps = [learnt(op, name=["label", "p"], classlabels_ints=[0, 1, 2], **attributes), node("Neg", source="p")]
    return steps, lambda x: function(weights @ x + bias)


def each(function):
    return lambda x: np.array([function(value) for value in x])


def local_response(x):
    squares = [(x[max(channel - 1, 0) : channel + 2] ** 2).sum() for channel in range(6)]
    return x / (1 + np.array(squares) / 6) ** 0.75


def statistics(x):
    return np.append(x.sum() / 6, 1 / mp.sqrt(((x - x.sum() / 6) ** 2).sum() / 6 + 0.25))


LOOP = "g (int64 i, bool c, float[1, 6] s) => (bool d, float[1, 6] t) { d = Identity(c) t = Mul(s, z) }"
SCAN = "g (float[2] s, float[2] x) => (float[2] t) { a = Mul(s, x) t = Sin(a) }"
BRANCHES = {
    side: parse_graph(f"g () => (float[1, 6] y) {{ y = {op}(z) }}")
    for side, op in (("then_branch", "Atan"), ("else_branch", "Neg"))
}
IMAGE, TABLE, SHOWN = w(7), w(16), np.array([[1, 0, 0], [1, 0, 1], [0, 1, 1]], bool)
# Each takes the row "z" of six elements.
OPERATORS = {
    "Sign": ([node("Sign")], each(mp.sign)),
    "Floor": ([node("Floor")], each(mp.floor)),
    "Ceil": ([node("Ceil")], each(mp.ceil)),
    "Round": ([node("Round")], each(mp.nint)),
    "ThresholdedRelu": ([node("ThresholdedRelu", alpha=0.25)], each(lambda x: x if x > 0.25 else 0)),
    "ArgMax": ([node("ArgMax", axis=1), FLOAT], np.argmax),
    "ArgMin and OneHot": (
        [node("ArgMin", axis=1), node("OneHot", np.array([6]), [0.0, 1.0])],
        lambda x: np.eye(6)[x.argmin()],
    ),
    "TopK": ([node("TopK", np.array([3]), name=["values", "places"])], lambda x: np.sort(x)[:2:-1]),
    "Tan": ([node("Tan")], each(mp.tan)),
    "Atan": ([node("Atan")], each(mp.atan)),
    "ReduceProd": ([node("ReduceProd")], np.prod),
    "ReduceLogSumExp": ([node("ReduceLogSumExp")], lambda x: mp.log(exp(x).sum())),
    "LpNormalization": ([node("LpNormalization")], lambda x: x / mp.sqrt(x @ x)),
    "LRN": ([shaped(1, 6, 1, 1), node("LRN", size=3, alpha=0.5)], local_response),
    "LayerNormalization's statistics": (
        [
            node("LayerNormalization", np.ones(6), epsilon=0.25, name=["y", "mean", "inverse"]),
            node("Concat", "inverse", source="mean", axis=1),
        ],
        statistics,
    ),
    "Trilu": ([shaped(2, 3), node("Trilu")], lambda x: np.triu(x.reshape(2, 3))),
    "RNN": unrolled("RNN", 1, rnn),
    "GRU": unrolled("GRU", 3, gru),
    "LSTM": unrolled("LSTM", 4, lstm),
    "Attention with a mask": attention(np.where(SHOWN, 0, -np.inf)),
    "causal Attention": attention("", is_causal=1),
    "ScatterND": (
        [shaped(6), node("ScatterND", TABLE[:2], np.array([[0], [1]] * 3), position=2, reduction="mul")],
        lambda x: TABLE[:2] * x.reshape(3, 2).prod(axis=0),
    ),
    "If": ([node("If", np.array(True), source=None, **BRANCHES)], each(mp.atan)),
    "Loop": ([node("Loop", np.array(2), np.array(True), position=2, body=parse_graph(LOOP))], lambda x: x**3),
    "Scan": (
        [shaped(3, 2), node("Scan", np.ones(2), position=1, body=parse_graph(SCAN), num_scan_inputs=1)],
        lambda x: [mp.sin(mp.sin(mp.sin(a) * b) * c) for a, b, c in x.reshape(3, 2).T],
    ),
    "Conv by a variable kernel": (
        [shaped(1, 1, 6), node("Conv", IMAGE[None, None], position=1)],
        lambda x: [IMAGE[:6] @ x, IMAGE[1:] @ x],
    ),
    "Gather by a variable index": (
        [node("Clip", -9.0, 9.0), node("Cast", to=TensorProto.INT64), node("Gather", TABLE, position=1)],
        each(lambda x: TABLE[int(min(max(x, -9), 9))]),
    ),
    "LinearRegressor": linear("LinearRegressor", "NONE", lambda y: y),
    "logistic LinearClassifier": linear("LinearClassifier", "LOGISTIC", lambda y: -sigmoid(y)),
    "multinomial LinearClassifier": linear("LinearClassifier", "SOFTMAX", lambda y: -softmax(y)),
    "OneHotEncoder": ([learnt("OneHotEncoder", cats_int64s=[1, 0])], each(lambda x: [int(x) == 1, int(x) == 0])),
    "Imputer": (
        [node("Floor"), learnt("Imputer", imputed_value_floats=[0.25], replaced_value_float=-1.0)],
        each(lambda x: 0.25 if mp.floor(x) == -1 else mp.floor(x)),
    ),
    "L1 Normalizer": ([learnt("Normalizer", norm="L1")], lambda x: x / abs(x).sum()),
    "L2 Normalizer": ([learnt("Normalizer", norm="L2")], lambda x: x / mp.sqrt(x @ x)),
    "MAX Normalizer": ([learnt("Normalizer", norm="MAX")], lambda x: x / x.max()),
}
SPREAD, BIAS = 2 * w(6, 2), w(6)


@pytest.mark.parametrize("name", OPERATORS)
@mp.workdps(60)
def test_bounds_enclose_the_exact_value_closely_and_no_engine_refutes_it(name, no_attained_ranges, cpu_clock):
    steps, formula = OPERATORS[name]
    network = relucid.load_network(chain([1, 2], dense(SPREAD, BIAS, name="z"), *steps, opset=23))
    random = np.random.default_rng(0)
    for width in (0, 1e-12):
        low = random.normal(size=2)
        region, corners = box(low, low + width), (low, low + width)
        values = np.array([np.ravel(formula(SPREAD @ exact(corner) + BIAS)) for corner in corners], object)
        for domain in sorted(set(DOMAINS) - {"exact"}):
            ranges = relucid.bounds(network, region, domain, arithmetic="real")
            assert (ranges.lower <= values).all() and (values <= ranges.upper).all(), (domain, width)
            assert (ranges.upper - ranges.lower < 1e-4).all(), (domain, width)
    reached = region & (Y[0] >= Fraction(str(mp.mpf(values[:, 0].max()))) - Fraction(1, 10**50))
    for engine in ("bisect", "branch"):  # where the value is irrational, they can confirm no witness
        assert (
            relucid.verify(network, reached, engine=engine, attack=False, arithmetic="real", timeout=0.03).verdict
            != "unsat"
        )
