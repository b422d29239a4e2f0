"""Train pendulum.onnx, a toy controller that holds a pendulum upright.

Inputs: the angle from the vertical in radians, and the speed in radians a second. Output: a torque.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

UNITS = 24


def teacher(angle, speed):
    """A proportional-derivative law, from a motor that saturates."""
    return -12 * np.tanh((22 * angle + 4 * speed) / 12)


def train():
    """The hidden layer is random, and the last one is fitted by least squares, with most weight near the origin."""
    random = np.random.default_rng(0)
    hidden, bias = random.normal([[2], [0.4]], [[0.3], [0.1]], (2, UNITS)), np.linspace(-2, 2, UNITS)
    states = np.vstack([random.uniform(-1, 1, (2000, 2)) * [0.8, 2], np.zeros((500, 2))])
    features = np.column_stack([np.maximum(states @ hidden + bias, 0), np.ones(len(states))])
    last = np.linalg.solve(features.T @ features + np.eye(UNITS + 1), features.T @ teacher(*states.T))
    return {"w0": hidden, "b0": bias, "w1": last[:-1, None], "b1": last[-1:]}


def export(constants):
    nodes = [
        helper.make_node("Gemm", ["state", "w0", "b0"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["units"]),
        helper.make_node("Gemm", ["units", "w1", "b1"], ["torque"]),
    ]
    sizes = {"state": 2, "torque": 1}
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])] for name, size in sizes.items()]
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "pendulum", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


if __name__ == "__main__":
    onnx.save(export(train()), Path(__file__).with_name("pendulum.onnx"))
