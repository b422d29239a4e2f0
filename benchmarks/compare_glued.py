"""`compare` of a network with a pruned copy, against `verify` on the two glued side by side.

python benchmarks/compare_glued.py ACASXU_FOLDER [--method prune-weights] [--amount 0.1] [--slack 2] [--timeout S]

The tolerance is `slack` times the largest difference that a short search finds, so the queries are mostly proofs.
"""

import argparse
import math
import statistics
from pathlib import Path

import onnx
from onnx import compose, helper, version_converter

import relucid
from relucid.spec.regions import without_outputs

LEAST_TOLERANCE = 1e-5  # a copy that lost only dead units does not differ at all
CASES = [("1_1", 1), ("1_1", 3), ("2_1", 2), ("2_4", 4), ("3_3", 1), ("3_7", 3), ("4_5", 1), ("5_3", 4), ("5_9", 1)]


def glued(first, second):
    """One model whose outputs are the first's minus the second's."""
    first = version_converter.convert_version(first, second.opset_import[0].version)
    parts = [compose.add_prefix(model, prefix).graph for model, prefix in ((first, "a_"), (second, "b_"))]
    weights = [tensor for part in parts for tensor in part.initializer]
    ports = [port for part in parts for port in part.input if port.name not in {each.name for each in weights}]
    nodes = [*parts[0].node, helper.make_node("Identity", [ports[0].name], [ports[1].name]), *parts[1].node]
    nodes.append(helper.make_node("Sub", [part.output[0].name for part in parts], ["difference"]))
    output = helper.make_tensor_value_info("difference", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "glued", ports[:1], [output], weights)
    return helper.make_model(graph, opset_imports=second.opset_import, ir_version=max(second.ir_version, 4))


def measure(path, query, arguments):
    first = onnx.load(path)
    second = relucid.reduce(path, arguments.method, amount=arguments.amount, query=query, lowest_wins=True).model
    region, options = without_outputs(relucid.load_property(query)), {"threads": arguments.threads}
    networks, both = [relucid.load_network(model) for model in (first, second)], glued(first, second)
    largest = relucid.compare(
        *networks, region, precision=LEAST_TOLERANCE, timeout=arguments.timeout / 10, **options
    ).lower
    tolerance = max(arguments.slack * largest, LEAST_TOLERANCE)
    apart = relucid.any_of(sign * relucid.Y[i] > tolerance for i in range(5) for sign in (1, -1))
    return tolerance, [
        relucid.compare(*networks, region, tolerance, timeout=arguments.timeout, **options),
        relucid.verify(both, region & apart, timeout=arguments.timeout, **options),
        relucid.compare(path, path, region, 0, **options),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", default="prune-weights")
    parser.add_argument("--amount", type=float, default=0.1)
    parser.add_argument("--slack", type=float, default=2)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--threads", type=int)
    arguments, times = parser.parse_args(), []
    relucid.warmup()
    print(f"| network | region | tolerance | compare | glued | with itself |\n{'|---' * 6}|")
    for name, number in CASES:
        path = arguments.folder / "onnx" / f"ACASXU_run2a_{name}_batch_2000.onnx"
        tolerance, results = measure(path, arguments.folder / "vnnlib" / f"prop_{number}.vnnlib", arguments)
        times.append([result.seconds for result in results])
        cells = (f"{each.verdict}, {each.seconds:.3f} s, {each.statistics.get('boxes', 0)} boxes" for each in results)
        print("|", *(f"{cell} |" for cell in (name, number, f"{tolerance:.2g}", *cells)), flush=True)
    ours, theirs, _ = (math.fsum(column) for column in zip(*times, strict=True))
    typical = statistics.geometric_mean(row[1] / row[0] for row in times)
    print(f"\ncompare is {theirs / ours:.1f} times as fast in total, and {typical:.1f} times in the geometric mean.")
