"""Quantized networks with violations that only onnxruntime's kernels show. Run it to check them on this processor.

It is a script, so that it can run under an emulator without the rest of the tests.
"""

import itertools
import sys

import numpy as np
from models import RELU, chain, node, run
from onnx import numpy_helper

import relucid
from relucid import Y, box

FORMS = "initializer", "constant", "float", "operator"


def kernels_saturate():
    product = node("MatMulInteger", np.full((2, 1), 127, np.int8))
    model = chain([1, 2], node("QuantizeLinear", np.float32(1), np.uint8(0)), product, node("Cast", to=1))
    return run(model, [[255, 255]])[0, 0] == 2**15 - 1


def layer(form, number, weights, before, after):
    """A product with int8 weights of scale 1/127. `before` and `after` are the activations' scale and zero point."""
    own = np.float32(1 / 127), np.int8(0)
    if form == "operator":
        return [node("QLinearMatMul", *before, weights, *own, *after)]
    steps, stored = [node("DequantizeLinear", *before, name=f"x{number}")], f"stored{number}"
    if form == "constant":
        steps.append(node("Constant", source=None, name=stored, value=numpy_helper.from_array(weights)))
    elif form == "float":
        steps.append(node("QuantizeLinear", weights * own[0], *own, source=None, name=stored))
    codes = weights if form == "initializer" else stored
    steps.append(node("DequantizeLinear", codes, *own, source=None, name=f"W{number}"))
    steps.append(node("MatMul", f"W{number}", source=f"x{number}"))
    _, zero_point = after
    if zero_point == 0:
        steps.append(RELU)
    return [*steps, node("QuantizeLinear", *after)]


def network(form, weights, grids):
    steps = [node("QuantizeLinear", *grids[0])]
    for number, matrix in enumerate(weights):
        steps += layer(form, number, matrix.astype(np.int8), grids[number], grids[number + 1])
    return chain([1, len(weights[0])], *steps, node("DequantizeLinear", *grids[-1]))


def grid(scale, zero=0):
    return np.float32(scale), np.uint8(zero)


def planted(seed):
    """A 6-12-3 network with large weights, a box of 729 bright codes, and those inputs."""
    random = np.random.default_rng(seed)
    weights = [np.rint(random.normal(20, 80, shape)).clip(-127, 127) for shape in ((6, 12), (12, 3))]
    model = network(FORMS[seed % 4], weights, [grid(1 / 255), grid(2.5 / 255), grid(24 / 255, 128)])
    codes = random.integers(150, 254, 6) + np.array(list(itertools.product((-1, 0, 1), repeat=6)))
    inputs = codes.astype(np.float32) * np.float32(1 / 255)
    return model, box(inputs.min(axis=0), inputs.max(axis=0)), inputs


def check(seed, **options):
    """Every extreme that onnxruntime reaches is found, with a witness that it shows, and nothing lies beyond all."""
    model, region, inputs = planted(seed)
    loaded, truth = relucid.load_network(model), run(model, inputs)
    unfused = np.array([loaded.replay_as_written(each) for each in inputs])
    for output, sign in itertools.product(range(3), (1, -1)):
        extreme = float((sign * truth[:, output]).max())
        result = relucid.verify(loaded, region & (sign * Y[output] >= extreme), timeout=300, **options)
        assert result.verdict == "sat", (seed, output, sign, result.reason)
        assert sign * run(model, [result.witness.inputs])[0, output] == extreme
        beyond = max(extreme, float((sign * unfused[:, output]).max())) + 0.01
        result = relucid.verify(loaded, region & (sign * Y[output] >= beyond), timeout=300, **options)
        assert result.verdict == "unsat", (seed, output, sign, result.reason)


if __name__ == "__main__":
    assert kernels_saturate()
    for each in sys.argv[1:]:
        check(int(each), attack=False, threads=1)
