"""Other ways to write a dense layer and its activation, so that brute force decides networks of more operators.

Each takes weights as [output, input], a bias, the activation's steps, and a prefix for names. It gives steps on a row.
"""

import numpy as np
from models import dense, learnt, node, shaped
from onnx.parser import parse_graph


def regressor(weights, bias, activation, _):
    attributes = {"coefficients": weights.ravel().tolist(), "intercepts": bias.tolist(), "targets": len(bias)}
    imputer = learnt("Imputer", imputed_value_floats=[1.0], replaced_value_float=np.nan)
    return [imputer, learnt("LinearRegressor", **attributes), *activation]


def kernel(weights, bias, activation, _):
    """Each row of the weights is an image, and the layer's input is the filter."""
    product = node("Conv", weights[:, None], position=1)
    return [shaped(1, 1, -1), product, shaped(1, -1), node("Add", bias), *activation]


def triangle(weights, bias, activation, _):
    """The sums are the diagonal of a matrix, which both of its triangles share."""
    diagonal = node("Trilu"), node("Trilu", upper=0), node("ReduceSum", np.array([0]))
    return [dense(weights, bias), node("Expand", np.array([len(bias), 1])), *diagonal, *activation]


def scatter(weights, bias, activation, _):
    """Each product is added into its place in the bias."""
    places = np.repeat(np.arange(len(bias)), weights.shape[1])[:, None]
    total = node("ScatterND", bias, places, position=2, reduction="add")
    return [node("Mul", weights), shaped(-1), total, shaped(1, -1), *activation]


def recurrent(weights, bias, activation, _):
    """One direction rectifies the sums, and the other their negations."""
    size = len(bias)
    biases = np.hstack([[bias, -bias], np.zeros((2, size))])
    attributes = {"hidden_size": size, "direction": "bidirectional", "activations": ["Relu"] * 2}
    layer = node("RNN", np.stack([weights, -weights]), np.ones((2, size, size)), biases, **attributes)
    return [shaped(1, 1, -1), layer, shaped(2, size), node("MatMul", [[1.0, -1.0]], position=1), *activation]


def scan(weights, bias, activation, _):
    """The columns of the weights are added one by one, from the last."""
    body = parse_graph("g (float[n] s, float[n] w, float x) => (float[n] t) { p = Mul(w, x) t = Add(s, p) }")
    layout = {"num_scan_inputs": 2, "scan_input_axes": [1, 0], "scan_input_directions": [1, 1]}
    return [shaped(-1), node("Scan", bias, weights, position=2, body=body, **layout), shaped(1, -1), *activation]


def loop(weights, bias, activation, name):
    """A quarter of the products is added four times."""
    body = parse_graph(
        f"g (int64 i, bool c, float[1, n] s) => (bool d, float[1, n] t) {{ d = Identity(c) t = Add(s, {name}) }}"
    )
    total = node("Loop", np.array(4), np.array(True), bias[None], source=None, body=body)
    return [dense(weights / 4, name=name), total, *activation]


def branch(weights, bias, activation, name):
    sides = {"then_branch": "Relu", "else_branch": "Neg"}
    graphs = {side: parse_graph(f"g () => (float[1, n] y) {{ y = {op}({name}) }}") for side, op in sides.items()}
    return [dense(-weights, -bias, name=name), node("If", np.array(False), source=None, **graphs), *activation]


SPELLINGS = regressor, kernel, triangle, scatter, recurrent, scan, loop, branch
