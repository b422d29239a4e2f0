"""Curves as the tables that the kernel reads."""

from functools import cache

import numpy as np

from relucid.kernels.curves import SEGMENTS_PER_UNIT, Curves
from relucid.ops import Power
from relucid.ops.smooth import FLAT_BEYOND, Gentle, Smooth

_TABLE_ROUNDING = 1e-10  # far above the rounding in a table of segments, and what its straight tails leave out


@cache
def tabulated(kinds: tuple[Smooth, ...]) -> Curves:
    reach = int(FLAT_BEYOND * SEGMENTS_PER_UNIT)
    knots = np.arange(-reach, reach + 1) / SEGMENTS_PER_UNIT
    lines, errors = np.zeros((2 * len(kinds), len(knots) + 1, 2)), np.zeros(2 * len(kinds))
    inflections, powers = np.zeros((len(kinds), 2)), np.zeros((len(kinds), 2, 3))
    for number, op in enumerate(kinds):
        if isinstance(op, Power):
            powers[number] = (op.exponent, 1, op.at_minus_one), (op.exponent, -op.at_minus_one, -1)
            errors[2 * number : 2 * number + 2] = np.inf  # so that no unit follows a twin
            continue
        assert isinstance(op, Gentle)
        inflections[number] = op.inflection, -op.inflection  # a convex function's mirror image is concave all over
        slopes = op.chord(knots[:-1], knots[1:])
        least, most = op.offset_range(slopes, knots[:-1], knots[1:])
        tails = op.derivative(np.array([-1e9, 1e9]))
        slopes, anchors = np.concatenate([tails[:1], slopes, tails[1:]]), np.append(knots[0], knots)
        lines[2 * number] = np.column_stack([slopes, op.evaluate(anchors) - slopes * anchors])
        lines[2 * number + 1] = lines[2 * number, ::-1] * (1, -1)
        errors[2 * number : 2 * number + 2] = (most - least).max() + _TABLE_ROUNDING
    return Curves(lines, inflections.ravel(), errors, powers.reshape(-1, 3))
