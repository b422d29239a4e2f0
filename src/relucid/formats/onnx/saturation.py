"""The 16-bit saturation in onnxruntime's integer products.

Without VNNI, x86 kernels multiply unsigned by signed bytes with an instruction that adds each two neighbouring products
in 16 bits, and clips the sum. So the kernel's result is the exact sum, less each pair's excess over the limit. An
excess is a ReLU, and only a pair of large weights of one sign needs one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.limits import MAX_SATURATING_PAIRS
from relucid.core.rounding import Reals
from relucid.formats.onnx.values import Tensor, TensorBuilder, Uncovered, elements_of
from relucid.graph.network import Elements
from relucid.ops.piecewise import RELU
from relucid.ops.windows import Windows

_LEAST, _MOST = -(2**15), 2**15 - 1
_PADDING = -1
_PROBED_OUTPUTS = 256  # of each run
_PROBED_PAIRS = 512  # in all; a quarter of them saturate
_PROBE_CODES = 120  # the most output steps that a probe's sums span, to either side


class Terms(NamedTuple):
    """Which elements a product multiplies, in the order in which the kernel adds them.

    Output `outputs[b, r, c]` sums, over k, element `first[b, r, k]` of one factor times `second[b, c, k]` of the other.
    Position -1 is padding, and reads the zero point.
    """

    first: Indices
    second: Indices
    outputs: Indices
    length: int  # of a sum; if it is odd, the tables have one more, which adds nothing

    @staticmethod
    def of(first: Indices, second: Indices, outputs: Indices) -> Terms:
        count = first.shape[-1]
        first, second = (np.pad(table, ((0, 0), (0, 0), (0, count % 2)), "edge") for table in (first, second))
        return Terms(first, second, outputs, count)

    @staticmethod
    def of_matrices(left: Indices, right: Indices) -> Terms:
        """For `left @ right`, where each array holds its factor's flat positions."""
        left = np.atleast_2d(left)
        right = right[None] if right.ndim == 1 else np.swapaxes(right, -1, -2)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        first, second = (
            np.broadcast_to(side, (*batch, *side.shape[-2:])).reshape(-1, *side.shape[-2:]) for side in (left, right)
        )
        shape = len(first), first.shape[1], second.shape[1]
        return Terms.of(first, second, np.arange(math.prod(shape)).reshape(shape))

    @staticmethod
    def of_convolution(windows: Windows, image: Shape, weights: Shape, channels_adjoin: bool) -> Terms:
        """The terms of a convolution.

        With `channels_adjoin`, the kernel sums all channels at one tap before the next.
        """
        (samples, channels, *_), (filters, depth, *_) = image, weights
        groups, positions = channels // depth, math.prod(windows.positions)
        patches = windows.table(samples * channels).reshape(samples * groups, depth, -1, positions)
        patches = patches.transpose(0, 3, 1, 2)
        taps = np.tile(np.arange(math.prod(weights)).reshape(groups, filters // groups, depth, -1), (samples, 1, 1, 1))
        first, second = (
            (table.swapaxes(2, 3) if channels_adjoin else table).reshape(*table.shape[:2], -1)
            for table in (patches, taps)
        )
        outputs = np.arange(samples * filters * positions).reshape(samples * groups, -1, positions)
        return Terms.of(first, second, outputs.swapaxes(1, 2))

    def swapped(self) -> Terms:
        return Terms(self.second, self.first, self.outputs.swapaxes(1, 2), self.length)


@dataclass(frozen=True, eq=False)
class Bytes:
    """The storage of one factor."""

    shape: Shape
    dtype: np.dtype[np.integer]
    zero: Array  # its zero point, which broadcasts to `shape`

    @property
    def ends(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    def zero_at(self, table: Indices) -> Array:
        return np.broadcast_to(self.zero, self.shape).ravel()[table].astype(np.int64)

    def read(self, codes: Array, table: Indices) -> Array:
        return np.where(table == _PADDING, self.zero_at(table), codes.ravel()[table].astype(np.int64))


class Run(NamedTuple):
    """A kernel with its second factor fixed. It maps the first factor to the sums, each to within `error`."""

    sums: Callable[[Array], Array]
    error: float


def saturates(terms: Terms, first: Bytes, second: Bytes, start: Callable[[Array, float], Run]) -> bool:
    """Ask the kernel itself whether it clips the pairs in `terms`, on factors that are chosen to saturate.

    `start` takes the second factor and the size of an output step. A kernel that neither clips those pairs nor is exact
    raises Uncovered.
    """
    random = np.random.default_rng(0)
    # Both weights of a pair are at one end, and both ends are as common, so that the sums stay small beside the excess.
    is_high = random.random(second.shape).ravel() < 0.5
    is_high[terms.second[0, 0, 0]] = True
    is_high[terms.second[..., 1::2]] = is_high[terms.second[..., ::2]]
    weights = np.where(is_high, second.ends[1], second.ends[0]).astype(second.dtype).reshape(second.shape)
    chosen = random.permutation(terms.outputs.size)[:_PROBED_OUTPUTS]
    batch, row, column = np.unravel_index(chosen, terms.outputs.shape)
    own, other = terms.first[batch, row, : terms.length], terms.second[batch, column, : terms.length]
    right = second.read(weights, other)

    def predicted(codes: Array) -> tuple[Array, Array]:
        left = first.read(codes, own)
        exact = ((left - first.zero_at(own)) * (right - second.zero_at(other))).sum(axis=1)
        pairs = np.add.reduceat(left * right, np.arange(0, terms.length, 2), axis=1)
        return exact, exact + (pairs.clip(_LEAST, _MOST) - pairs).sum(axis=1)

    runs = math.ceil(2 * _PROBED_PAIRS / own.size)
    inputs = [random.choice(np.array(first.ends, first.dtype), first.shape) for _ in range(runs)]
    # Sums that wrap around are another matter, so both sides are taken modulo 2^32.
    exact, clipped = np.concatenate([predicted(codes) for codes in inputs], axis=1).astype(np.int32).astype(float)
    kernel = start(weights, max(np.abs(exact).max(), np.abs(clipped).max(), 1) / _PROBE_CODES)
    seen = np.concatenate([kernel.sums(codes).ravel()[terms.outputs[batch, row, column]] for codes in inputs])
    for answer, expected in ((False, exact), (True, clipped)):
        if (np.abs(seen - expected) <= kernel.error).all():
            return answer
    raise Uncovered("onnxruntime's integer product departs from ONNX on this processor in a way that is not modelled")


class Excess(NamedTuple):
    """One unit for each pair that can saturate. The kernel adds `signs[k] * units[k]` to output `outputs[k]`."""

    units: Tensor
    outputs: Indices
    signs: Floats


def excess(
    builder: TensorBuilder,
    terms: Terms,
    centred: Tensor,
    storage: Bytes,
    weights: Array,
    dynamic: Callable[[], tuple[Tensor, Tensor]] | None,
) -> Excess | None:
    """The excess of a product of varying codes by constant `weights`, or None if no pair can have any.

    Args:
        centred: The codes less their zero point, which are the first factor of `terms`.
        dynamic: For the codes of a dynamic quantizer, `centred` is in the units of its input. This then gives the size
            of a step, and about how far the lowest code is below zero.
    """
    pairs = weights.ravel()[terms.second].astype(np.int64)
    pairs[..., terms.length :] = 0
    pairs = pairs.reshape(*pairs.shape[:2], -1, 2)
    at_ends = pairs * storage.ends[0], pairs * storage.ends[1]
    overshoots = np.maximum(*at_ends).sum(axis=-1) > _MOST, np.minimum(*at_ends).sum(axis=-1) < _LEAST
    side, batch, column, pair = np.nonzero(overshoots)
    rows = terms.first.shape[1]
    if not len(pair):
        return None
    _check_count(len(pair) * rows)
    # The arrays below are [unit] or [unit, term of the pair]. An excess at the low end is mirrored.
    directions = np.repeat(1.0 - 2 * side, rows)
    limits = np.where(directions > 0, _MOST, -_LEAST).astype(float)
    factors = np.repeat(pairs[batch, column, pair], rows, axis=0) * directions[:, None]
    places = terms.first.reshape(*terms.first.shape[:2], -1, 2)[batch, :, pair].reshape(-1, 2)
    units, slots = np.nonzero(places != _PADDING)
    elements, slopes = elements_of(centred).take(places[units, slots]), Reals.of(factors[units, slots])
    if dynamic is None:
        sums = builder.weighted_sum(elements, units, slopes, limits.shape)
        argument = builder.shifted(sums, Reals.of((factors * storage.zero_at(places)).sum(axis=1) - limits))
    else:
        step, depth = (elements_of(each).take(np.zeros(len(limits), np.intp)) for each in dynamic())
        totals = factors.sum(axis=1)
        # The zero point is the depth in steps, rounded to a whole number.
        rounded_limits = Reals.within(-limits, 0.51 * np.abs(totals))
        argument = builder.weighted_sum(
            Elements.concatenate([elements, step, depth]),
            np.concatenate([units, np.tile(np.arange(len(limits)), 2)]),
            Reals.concatenate([slopes, rounded_limits, Reals.of(totals)]),
            limits.shape,
        )
    builder.excess_arguments.append(argument)
    return Excess(builder.activate(argument, RELU), terms.outputs[batch, :, column].ravel(), -directions)


def excess_of_activations(builder: TensorBuilder, terms: Terms, first: Tensor, second: Tensor) -> Excess:
    """The excess of a matrix product whose factors are both varying codes. Any pair can have one, at either end."""
    whole_pairs = terms.length // 2
    _check_count(2 * terms.outputs.size * whole_pairs)

    def in_pairs(codes: Tensor, table: Indices) -> Indices:
        """[batch and pair, row or column, term of the pair]."""
        positions = codes.index.ravel()[table[..., : 2 * whole_pairs]].reshape(*table.shape[:2], whole_pairs, 2)
        return positions.swapaxes(1, 2).reshape(-1, table.shape[1], 2)

    left, right = in_pairs(first, terms.first), in_pairs(second, terms.second).swapaxes(1, 2)
    shape = (len(terms.outputs), whole_pairs, *terms.outputs.shape[1:])
    sums = builder.matrix_products(Tensor(first.node, left), Tensor(second.node, right), shape)
    directions, limits = (np.reshape(each, (2, 1, 1, 1, 1)) for each in ((1.0, -1.0), (_MOST, -_LEAST)))
    argument = builder.shifted(builder.scaled_sum([(sums, Reals.of(directions))]), Reals.of(-limits))
    builder.excess_arguments.append(argument)
    outputs, signs = (np.broadcast_to(each, argument.shape).ravel() for each in (terms.outputs[:, None], -directions))
    return Excess(builder.activate(argument, RELU), outputs, signs)


def _check_count(pairs: int) -> None:
    if pairs > MAX_SATURATING_PAIRS:
        raise Uncovered(
            f"over {MAX_SATURATING_PAIRS} pairs of products in one layer can saturate onnxruntime's kernels"
        )
