"""A VNN-LIB 2.0 query's bounds on inputs, which the standard rounds to the inputs' types.

The searches keep such a bound as it is written, and allow for the rounding of what the network is given. That leaves
out the rounded input's own part in the assertions: `X <= 0.1` and `X >= 0.100000001` both hold of one float32.
In this file, `types` is [input], and has the name of each one's element type.
"""

from __future__ import annotations

from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Array, Floats
from relucid.spec.bound_table import BoundTable
from relucid.spec.ends import Ends
from relucid.spec.formula import Comparison, Junction, ListedBounds, Property, join, leaves


@np.errstate(over="ignore")
def _in_types(numbers: Floats, types: Array) -> Floats:
    """Each number in its own type, unless that is no float type or has no room for it."""
    rounded = numbers.copy()
    for each in FLOAT_TYPES:
        rounded[types == each] = numbers[types == each].astype(each)
    return np.where(np.isfinite(rounded), rounded, numbers)


def _is_closed_bound(comparison: Comparison) -> bool:
    (_, weight), *others = comparison.terms
    return comparison.on_inputs and not (others or comparison.strict) and abs(weight) == 1


def rounded_bounds_matter(formula: Property, types: Array) -> bool:
    """Whether an input is compared with anything but constants and inputs of its type, or bounds meet once rounded."""
    tables, related = set[BoundTable](), set[int]()
    single, exact = list[int](), list[Fraction]()  # the sides and the numbers of the bounds that are in no table
    for leaf in leaves(formula):
        if isinstance(leaf, ListedBounds):
            tables.add(leaf.table)
        elif isinstance(leaf, Comparison) and _is_closed_bound(leaf):
            (((_, index), weight),) = leaf.terms
            single.append(2 * index + (weight > 0))
            exact.append(leaf.limit * weight)
        elif isinstance(leaf, Comparison):
            inputs = [index for (name, index), _ in leaf.terms if name == "X"]
            is_an_order = leaf.on_inputs and len(set(types[inputs])) == 1 and not sum(w for _, w in leaf.terms)
            if inputs and leaf.terms[1:] and not is_an_order:
                return True
            related.update(inputs if leaf.terms[1:] else ())
    numbers = reduce(Ends.followed_by, (table.numbers for table in tables), Ends.of_fractions(exact))
    inputs_bounded, is_upper = np.divmod(np.concatenate([np.array(single, np.intp), *(t.sides for t in tables)]), 2)
    rounded = _in_types(numbers.nearest_floats(), types[inputs_bounded])
    groups = np.where(np.isin(inputs_bounded, list(related)), -1, inputs_bounded)
    cells = np.unique(groups + 1j * rounded, return_inverse=True)[1]  # of the bounds in one group that round alike
    lower, upper = (np.flatnonzero(is_upper == side) for side in (0, 1))
    least_upper = np.full(len(cells), np.inf, object)
    np.minimum.at(least_upper, cells[upper], numbers.offsets[upper])  # the offsets are the exact numbers here
    return bool((numbers.offsets[lower] > least_upper[cells[lower]]).any())


def with_either_bounds(formula: Property, types: Array) -> Property:
    """The formula with each closed bound on an input as it is written or as it is rounded, whichever is looser."""

    @cache
    def looser_table(table: BoundTable) -> BoundTable:
        inputs, is_upper = np.divmod(table.sides, 2)
        rounded = _in_types(table.numbers.nearest_floats(), types[inputs])
        is_looser = np.where(is_upper, rounded >= table.numbers.up, rounded <= table.numbers.down)
        rows = zip(table.decimals, rounded.tolist(), is_looser.tolist(), strict=True)
        return BoundTable(table.listed_sides, [str(Decimal(new)) if is_new else old for old, new, is_new in rows])

    def looser(part: Property) -> Property:
        if isinstance(part, Junction):
            return join(part.needs_all, map(looser, part.members))
        if isinstance(part, ListedBounds):
            return ListedBounds(looser_table(part.table), part.rows)
        if isinstance(part, Comparison) and _is_closed_bound(part):
            (((_, index), _),) = part.terms
            (rounded,) = _in_types(np.array([float(part.limit)]), types[[index]])
            return replace(part, limit=max(part.limit, Fraction(rounded)))
        return part

    return looser(formula)
