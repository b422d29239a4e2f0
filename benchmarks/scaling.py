"""Time and memory on random networks of the usual size, and at ten times the width, the depth and the input size.

    taskset -c 0 python benchmarks/scaling.py

Each network gets a process, which loads it, bounds it by back-substitution, and searches for a few seconds.
"""

import itertools
import math
import multiprocessing
import resource
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import relucid
from relucid import Y, box

SEARCH_SECONDS = 4
USUAL = {"dense": (256, 4, 784), "convolutional": (8, 2, 3072)}  # units or channels, layers, inputs


def random_model(kind, width, depth, inputs):
    random, nodes, weights = np.random.default_rng(0), [], []

    def layer(op, *shape, **attributes):
        values = random.normal(0, (2 / math.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(nodes)}"))
        sources = [f"t{len(nodes)}", f"w{len(nodes)}"]
        nodes.append(helper.make_node(op, sources, [f"t{len(nodes) + 1}"], **attributes))

    side = round((inputs / 3) ** 0.5 / 4) * 4
    shape, features = ([1, inputs], width) if kind == "dense" else ([1, 3, side, side], width * (side // 4) ** 2)
    for number, (before, after) in enumerate(itertools.pairwise([shape[1], *[width] * depth])):
        if kind == "dense":
            layer("Gemm", after, before, transB=1)
        else:
            layer("Conv", after, before, *[4 if number < 2 else 3] * 2, strides=[1 + (number < 2)] * 2, pads=[1] * 4)
        nodes.append(helper.make_node("Relu", [f"t{len(nodes)}"], [f"t{len(nodes) + 1}"]))
    nodes.append(helper.make_node("Flatten", [f"t{len(nodes)}"], [f"t{len(nodes) + 1}"]))
    layer("Gemm", 2, features, transB=1)
    ports = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, own)
        for name, own in (("t0", shape), (f"t{len(nodes)}", [1, 2]))
    )
    graph = helper.make_graph(nodes, kind, [next(ports)], [next(ports)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def measure(name, kind, *sizes):
    model, started = random_model(kind, *sizes), time.perf_counter()
    network = relucid.load_network(model)
    loading, centre = time.perf_counter() - started, np.random.default_rng(1).random(network.graph.input_size)
    region = box(centre - 0.004, centre + 0.004)
    ranges = relucid.bounds(network, region, timeout=60)
    # Between what an attack reaches and what bounds prove, but close enough to the first to keep the search busy.
    limit = ranges.attained_upper[0] + 0.02 * (ranges.attained_upper[0] - ranges.attained_lower[0])
    relucid.warmup()
    result = relucid.verify(network, region & (Y[0] >= limit), timeout=SEARCH_SECONDS, attack=False)
    weights, peak = (
        sum(math.prod(each.dims) for each in model.graph.initializer),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    units = sum(node.size for node, _ in network.graph.nonlinear())
    cells = name, f"{units:,}", f"{weights:,}", f"{sum(ranges.unstable):,}", f"{loading:.2f}", f"{ranges.seconds:.2f}"
    print("|", " | ".join([*cells, f"{result.seconds:.1f}", f"{peak / 1024:.0f}"]), "|", flush=True)


if __name__ == "__main__":
    print(
        "| network | units | weights | unstable | loading, s | bounds, s | search, s | peak, MB |\n" + "|---" * 8 + "|"
    )
    for kind, usual in USUAL.items():
        for name, factors in zip(
            ("usual", "10x width", "10x depth", "10x inputs"), 1 + 9 * np.eye(4, 3, -1, int), strict=True
        ):
            child = multiprocessing.Process(target=measure, args=(f"{kind}, {name}", kind, *(usual * factors).tolist()))
            child.start()
            child.join()
