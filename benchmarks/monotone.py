"""CPU seconds of `monotone` on one core, on networks that are monotone by their weights' signs and on given models.

python benchmarks/monotone.py [MODEL.onnx DATA.csv]...

A model is asked about its last output, in each feature and in both directions, over the box of its data. The data has a
header, and its label in the last column. A column of whole numbers is an integer.
"""

import itertools
import sys
import time
from collections import Counter

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import relucid


def rising_network(*widths):
    random, nodes, constants, last = np.random.default_rng(0), [], [], "X"
    for number, (before, after) in enumerate(itertools.pairwise(widths)):
        arrays = {f"W{number}": random.random((before, after)), f"b{number}": random.normal(size=after)}
        constants += [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()]
        nodes.append(helper.make_node("Gemm", [last, *arrays], [f"z{number}"]))
        nodes.append(helper.make_node("Relu", [f"z{number}"], [last := f"h{number}"]))
    ports = {"X": widths[0], last: widths[-1]}
    first, final = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in ports.items())
    graph = helper.make_graph(nodes, "rising", [first], [final], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def report(name, model, region, questions):
    network, verdicts, seconds = relucid.load_network(model), Counter(), []
    for question in questions:
        started = time.process_time()
        verdicts[relucid.monotone(network, region, **question, output=-1, threads=1, timeout=10).verdict] += 1
        seconds.append(time.process_time() - started)
    print(f"{name}: {dict(verdicts)}; the slowest took {max(seconds):.2f} s, and all {sum(seconds):.2f} s")


def main():
    for widths in ((4, 16, 1), (12, 48, 48, 1)):
        region = relucid.variables([-1] * widths[0], 1)
        report(widths, rising_network(*widths), region, [{"increasing": range(widths[0])}])
    for model, data in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        rows = np.loadtxt(data, delimiter=",", skiprows=1)[:, :-1]
        whole = np.flatnonzero((rows == rows.round()).all(axis=0)).tolist()
        region = relucid.variables(rows.min(axis=0), rows.max(axis=0), integer=whole)
        ways = ("increasing", "decreasing")
        report(model, model, region, [{way: [feature]} for feature in range(rows.shape[1]) for way in ways])


if __name__ == "__main__":
    main()
