"""Train braking.onnx, a toy controller that tells a car when to brake.

Inputs: the gap to an obstacle in metres, and the speed in metres a second. Outputs: scores for coasting and braking.
"""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTHS = (2, 16, 16, 2)
CENTRE, SPREAD = np.array([50.0, 15.0]), np.array([50.0, 15.0])


def stopping_distance(speed):
    return speed + speed**2 / 12


def train(steps=6000):
    random = np.random.default_rng(0)
    layers = [[random.normal(0, (2 / a) ** 0.5, (a, b)), np.zeros(b)] for a, b in itertools.pairwise(WIDTHS)]
    for step in range(steps):
        values = [random.uniform(-1, 1, (256, 2))]
        gap, speed = (values[0] * SPREAD + CENTRE).T
        labels = np.eye(2)[(gap < stopping_distance(speed)).astype(int)]
        for weights, bias in layers:
            scores = values[-1] @ weights + bias
            values.append(np.maximum(scores, 0))
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        gradient = (odds / odds.sum(axis=1, keepdims=True) - labels) * 0.3 * (1 - step / steps) / 256
        for layer, before in zip(layers[::-1], values[-2::-1], strict=True):
            passed = gradient @ layer[0].T * (before > 0)
            layer[0] -= before.T @ gradient
            layer[1] -= gradient.sum(axis=0)
            gradient = passed
    return layers


def export(layers):
    constants = {"centre": CENTRE, "spread": SPREAD}
    nodes = [
        helper.make_node("Sub", ["X", "centre"], ["centred"]),
        helper.make_node("Div", ["centred", "spread"], ["h0"]),
    ]
    for i, (weights, bias) in enumerate(layers):
        constants |= {f"w{i}": weights, f"b{i}": bias}
        nodes.append(helper.make_node("Gemm", [f"h{i}", f"w{i}", f"b{i}"], [f"z{i}"]))
        nodes.append(helper.make_node("Relu", [f"z{i}"], [f"h{i + 1}"]))
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2])] for name in ("X", f"z{len(layers) - 1}")]
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes[:-1], "braking", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


if __name__ == "__main__":
    onnx.save(export(train()), Path(__file__).with_name("braking.onnx"))
