"""Robustness of a network quantized to int8 by onnxruntime, beside the float network and a plain integer program.

    taskset -c 0 python benchmarks/quantized.py MODEL.onnx MNIST_FOLDER [--timeout S] [--milp-images N]

The quantizer is calibrated on the first 500 training images. Queries are on the first 100 test images. Seconds are for
verifying alone, and an undecided query counts as its limit. The last line is on the agreement of the two networks.
"""

import argparse
import gzip
import logging
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx

import relucid

GREY_LEVELS = 1, 2, 4


def quantized(path, folder, shape):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static  # after relucid turned telemetry off

    model = onnx.load(path)
    model = onnx.version_converter.convert_version(model, max(13, model.opset_import[0].version))
    model.ir_version = max(model.ir_version, 7)
    pixels = np.frombuffer(gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    images = iter(pixels[: 500 * 784].reshape(500, *shape).astype(np.float32) / 255)

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(({model.graph.input[0].name: image} for image in images), None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, Path(scratch, "float.onnx"))
        quantize_static(Path(scratch, "float.onnx"), Path(scratch, "int8.onnx"), Reader())
        return onnx.load(Path(scratch, "int8.onnx"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--milp-images", type=int, default=100)
    given = parser.parse_args()
    original = relucid.load_network(given.model)
    int8 = relucid.load_network(quantized(given.model, given.mnist, original.input_shape))
    milp = {"engine": "milp", "attack": False, "limit": given.milp_images}
    print("| grey levels | network | decided | seconds | on the integer program's images |\n" + "|---" * 5 + "|")
    for levels in GREY_LEVELS:
        for name, network, more in ("float", original, {}), ("int8", int8, {}), ("int8, integer program", int8, milp):
            if more and not given.milp_images:
                continue
            options = {"limit": 100, "timeout": given.timeout, "threads": 1} | more
            results = [
                each.result
                for each in relucid.robust_dataset(network, given.mnist, Fraction(levels, 255), **options).samples
            ]
            decided, seconds = (
                sum(each.verdict in ("sat", "unsat") for each in results),
                [each.seconds for each in results],
            )
            totals = f"{sum(seconds):.1f} | {sum(seconds[: given.milp_images]):.1f}"
            print(f"| {levels} | {name} | {decided}/{len(results)} | {totals} |", flush=True)
    report = relucid.compare_dataset(
        original, int8, given.mnist, Fraction(1, 255), top_class=True, limit=100, timeout=5, threads=1
    )
    slowest = max(each.result.seconds for each in report.samples)
    print(
        f"\nAt one grey level, they agree on {report.certified:.0%} and disagree on {report.attacked:.0%}. "
        f"That takes {report.seconds:.1f} s, and the slowest image {slowest:.1f} s."
    )
