"""A float network against a quantized copy. The truth is onnxruntime's, near the corners of every input step."""

import itertools

import numpy as np
import pytest
from api.test_compare import root_bounds, sampled_difference
from models import RELU, chain, dense, node, run
from search.test_quantized import rounded

import relucid
from relucid import X, Y


def with_quantized_copy(seed, inputs, width, step):
    """The hidden quantizer stands in place of the ReLU, and saturates now and then."""
    random = np.random.default_rng(seed)
    plain, quantized = [], [*rounded(step, 3)]
    for fan_in, size, next_step, zero in ((inputs, width, 0.006, -128), (width, 2, 0.017, 1)):
        weights, bias = random.normal(0, fan_in**-0.5, (size, fan_in)), random.normal(0, 0.2, size)
        unit = np.float32(np.abs(weights).max() / 63)
        weight_codes = np.rint(weights / unit).astype(np.int8)
        bias_codes = np.rint(bias / (unit * step)).astype(np.int32)
        plain += [dense(weights, bias), RELU]
        quantized += [
            node("Identity", name=f"x{zero}"),
            node("DequantizeLinear", weight_codes, unit, np.int8(0), source=None, name=f"W{zero}"),
            node("DequantizeLinear", bias_codes, unit * np.float32(step), source=None, name=f"B{zero}"),
            node("Gemm", f"W{zero}", f"B{zero}", source=f"x{zero}", transB=1),
            *rounded(next_step, zero),
        ]
        step = next_step
    return chain([1, inputs], *plain[:-1]), chain([1, inputs], *quantized)


@pytest.mark.parametrize("seed", range(4))
def test_the_worst_quantization_error_is_bracketed(seed):
    step = 1 / 16 if seed % 2 else 0.03
    pair = with_quantized_copy(seed, 2, 6, step)
    if seed >= 2:
        pair = pair[::-1]
    marks = np.unique(np.clip(np.add.outer(np.arange(-1, 35), [-0.4999, 0.4999]) * step, 0, 1))
    points = np.array(list(itertools.product(marks, repeat=2)))
    errors = np.abs(run(pair[0], points).astype(float) - run(pair[1], points)).max(axis=1)
    square, options = relucid.box([0, 0], 1), {"attack": False, "timeout": 60}
    bracket = relucid.compare(*pair, square, **options)
    assert (bracket.verdict, bracket.arithmetic) == ("converged", "quantized")
    assert errors.max() <= bracket.upper <= bracket.lower + 2e-4
    assert np.abs(np.subtract(*(run(model, [bracket.witness.inputs]) for model in pair))).max() >= bracket.lower - 1e-7
    assert relucid.compare(*pair, square, 0.999 * errors.max(), **options).verdict == "sat"
    assert relucid.compare(*pair, square, bracket.upper + 1e-3, **options).verdict == "unsat"
    in_corner = errors[points.sum(axis=1) <= 0.5].max()
    assert relucid.compare(*pair, square & (X[0] + X[1] <= 0.5), 0.99 * in_corner, **options).verdict == "sat"


def test_a_quantizer_follows_the_relu_that_it_stands_for():
    pair = with_quantized_copy(0, 36, 40, 1 / 120)
    for ordered in (pair, pair[::-1]):
        side_by_side, in_step = root_bounds(*ordered, 36)
        assert sampled_difference(*pair, 36) <= in_step < side_by_side / 2


def test_a_pool_on_codes_follows_the_float_one():
    random = np.random.default_rng(0)
    convolution, head = node("Conv", random.normal(0, 0.3, (2, 1, 3, 3))), dense(random.normal(0, 0.3, (2, 8)))
    rest = node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), node("Flatten"), head
    pair = chain([1, 1, 6, 6], convolution, *rest), chain([1, 1, 6, 6], convolution, *rounded(0.02, 5), *rest)
    side_by_side, in_step = root_bounds(*pair, 36)
    assert sampled_difference(*pair, 36) <= in_step < side_by_side / 10


def test_a_quantized_network_against_itself_and_as_a_detour():
    original, quantized = with_quantized_copy(0, 2, 6, 0.03)
    square = relucid.box([0, 0], 1)
    assert relucid.compare(quantized, quantized, square).upper == 0
    result = relucid.verify(original, square & (Y[0] >= 5), via=quantized)
    assert (result.verdict, result.arithmetic) == ("unsat", "float32")
    assert "proved difference" in result.reason
