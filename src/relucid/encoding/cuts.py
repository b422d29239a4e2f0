"""Gomory's mixed-integer cuts, rounded outwards: what an integer program's solver knows beyond the LP, made checkable.

A weighted sum of the LP's rows is an equation, and mixed-integer rounding (MIR) of any equation gives a row that each
integer point meets. The solver's basis only suggests the weights, so a wrong suggestion costs strength, not soundness.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY, gamma
from relucid.solvers.lp import LinearProgram, Solution
from relucid.solvers.propagation import LinearLimits

_LEAST_FRACTION = 0.02  # nearer to a whole number, a cut gains little and its coefficients grow
_NEGLIGIBLE = 1e-9  # a smaller coefficient is moved into the limit
_LEAST_DEPTH = 1e-3  # the distance by which a cut must miss the LP's point
_MOST_ENTRIES = 300  # of a cut; denser ones slow the LP and add almost nothing
_MOST_CELLS = 2**19  # of all the equations of a round


def _without_negligible(coefficients: Floats, errors: Floats, magnitudes: Floats) -> tuple[Floats, Floats]:
    """Sparser coefficients, [row, variable], and how far that and their `errors` can move each row's value."""
    kept = np.where(np.abs(coefficients) < _NEGLIGIBLE, 0, coefficients)
    return kept, (errors + np.abs(coefficients - kept)) @ magnitudes * (1 + gamma(len(magnitudes))) + TINY


def rounded_rows(
    entries: tuple[Indices, Indices, Floats], limits: LinearLimits, is_integer: Mask, weights: Floats, point: Floats
) -> tuple[Floats, Floats]:
    """Rows `cuts @ x <= most` that hold wherever x is within the limits and whole in the `is_integer` variables.

    There is one for each usable row of `weights`, which is [sum, row of the `entries`]. The value of each of those
    rows counts as a further variable, and each variable is measured from the limit that is nearer to `point`.
    """
    (rows, columns, terms), shape = entries, (len(limits.row_low), len(point))
    matrix, absolute = (csr_array((each, (rows, columns)), shape=shape) for each in (terms, np.abs(terms)))
    error = gamma(sum(shape) + len(terms))
    low, high = np.where(is_integer, [np.ceil(limits.low), np.floor(limits.high)], [limits.low, limits.high])
    sizes = np.maximum(np.abs(low), np.abs(high))
    reach = absolute @ sizes * (1 + error) + TINY
    low, high = np.append(low, np.fmax(limits.row_low, -reach)), np.append(high, np.fmin(limits.row_high, reach))
    values, is_integer = np.append(point, matrix @ point), np.append(is_integer, np.zeros(len(reach), bool))
    is_high = high - values < values - low
    origins, directions = np.where(is_high, high, low), np.where(is_high, -1.0, 1.0)
    magnitudes = np.maximum(np.abs(low), np.abs(high))

    # With t = directions * (variables - origins), which is not negative, `slopes @ t <= room`.
    on_columns, doubt = _without_negligible(weights @ matrix, error * (np.abs(weights) @ absolute), sizes)
    equations = np.hstack([on_columns, -weights])
    room = doubt - equations @ origins + error * (np.abs(equations) @ magnitudes + doubt)
    fractions = room - np.floor(room)
    is_usable = (fractions > _LEAST_FRACTION) & (fractions < 1 - _LEAST_FRACTION)
    slopes, room, fractions = equations[is_usable] * directions, room[is_usable], fractions[is_usable, None]

    whole = np.floor(slopes)
    rounded = np.where(is_integer, whole, 0)
    rounded += np.where(is_integer, np.maximum(slopes - whole - fractions, 0), np.minimum(slopes, 0)) / (1 - fractions)
    slack = (error / _LEAST_FRACTION**2) * ((np.abs(slopes) + (slopes != 0)) @ (2 * magnitudes) + np.abs(room) + 1)

    on_columns, on_rows = np.split(rounded * directions, [matrix.shape[1]], axis=1)
    errors = error * (np.abs(on_columns) + np.abs(on_rows) @ absolute)
    cuts, doubt = _without_negligible(on_columns + on_rows @ matrix, errors, sizes)
    return cuts, np.floor(room) + (rounded * directions) @ origins + slack + doubt


def add_cuts(lp: LinearProgram, root: LinearLimits, is_integer: Mask, solution: Solution) -> bool:
    """Add rows that the last solution breaks, and that hold at all integer points within `root`. False if none.

    Rows beyond those of `root` are earlier cuts. The new ones may build on them, and replace those that are slack.
    """
    assert solution.point is not None and solution.duals is not None
    point, height = solution.point, len(root.row_low)
    is_fractional = is_integer & (np.abs(point - np.rint(point)) > _LEAST_FRACTION)
    ranked = np.argsort(-lp.absolute_weighted_rows(solution.duals), kind="stable")
    weights = lp.basis_weights(ranked[is_fractional[ranked]][: _MOST_CELLS // (len(point) + len(solution.duals))])
    row_low, row_high = lp.limits.row_low.copy(), lp.limits.row_high.copy()
    row_low[:height], row_high[:height] = root.row_low, root.row_high
    limits = LinearLimits(root.low, root.high, row_low, row_high)
    weights[np.abs(weights) < _NEGLIGIBLE] = 0
    cuts, most = rounded_rows(lp.entries(), limits, is_integer, weights, point)
    is_deep = cuts @ point - most > _LEAST_DEPTH * np.linalg.norm(cuts, axis=1)
    is_kept = is_deep & (np.count_nonzero(cuts, axis=1) <= _MOST_ENTRIES) & np.isfinite(most)
    if not is_kept.any():
        return False
    lp.keep_rows((np.arange(len(row_low)) < height) | (solution.duals != 0))
    rows, columns = np.nonzero(cuts[is_kept])
    lp.add_rows(rows, columns, cuts[is_kept][rows, columns], np.full(is_kept.sum(), -np.inf), most[is_kept])
    return True
