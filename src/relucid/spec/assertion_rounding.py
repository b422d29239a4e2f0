"""The rounding within a VNN-LIB 2.0 query's assertions, where they add or multiply floats.

A `Property` is exact. So the reader also lists each operation as it is written, and adds a variable `(SLACK, k)` to a
side of a comparison that operation k computes. Given the size of each tensor's elements, those variables become
numbers by which the comparisons are loosened, and the result holds wherever the rounded assertions do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.spec.formula import FALSE, TRUE, ZERO, Comparison, Expression, Junction, Property, Variable, join

SLACK = "slack"
_OWN_ROUNDING = 1 + 2.0**-20  # for the float64 in which the errors are added up


class Operation(NamedTuple):
    """An operand is the number of an earlier operation, a constant, a variable, or an exact sum of integers."""

    name: str  # "+", which stands for a difference too, "*" or "/"
    operands: tuple[int | Expression | Fraction, ...]
    element_type: str  # the coarsest float type of the variables in it


class Computed(Expression):
    """The exact value of an operation."""

    __slots__ = ("number",)

    def __init__(self, value: Expression, number: int) -> None:
        super().__init__(value.terms, value.constant)
        self.number = number


@np.errstate(over="ignore")
def is_of_type(number: Fraction, element_type: str) -> bool:
    """Whether a float type has this very number."""
    return float(np.dtype(element_type).type(float(number))) == number


def outputs_in(operations: Sequence[Operation]) -> list[int]:
    """The elements of Y that they read."""
    operands = (each for operation in operations for each in operation.operands if isinstance(each, Expression))
    return sorted({index for each in operands for side, index in each.terms if side == "Y"})


def errors_of(operations: Sequence[Operation], size_of: Callable[[Variable], float]) -> list[float]:
    """How far each operation's result can be from its exact value. It is infinite where an operand may have overflowed.

    A result that overflows only at the end compares with any finite number as its exact value does.
    """
    sizes, errors = list[float](), list[float]()
    for name, operands, element_type in operations:
        limits = np.finfo(element_type)
        unit, tiny = float(limits.eps) / 2, float(limits.smallest_subnormal)
        parts = []  # the size and the error of each operand
        for place, each in enumerate(operands):
            if isinstance(each, int):
                parts.append((sizes[each], errors[each]))
            elif not isinstance(each, Fraction):
                size = float(abs(each.constant)) + sum(float(abs(w)) * size_of(v) for v, w in each.terms.items())
                parts.append((size, size * unit + tiny))  # an integer or a finer float is rounded to this type
            elif name == "/" and place:
                size = float(min(1 / abs(each), Fraction(2**1023)))
                parts.append((size, 2 * size * (unit + size * tiny) if abs(each) < float(limits.max) else size))
            else:
                parts.append((size := float(abs(each)), size * unit + tiny))
        size, error = parts[0]
        is_finite = all(
            sum(part) < float(limits.max)
            for each, part in zip(operands, parts, strict=True)
            if not isinstance(each, Expression)
        )
        for other, its_error in parts[1:]:
            if name == "+":
                size, error = size + other, error + its_error
            else:
                size, error = size * other, error * (other + its_error) + size * its_error + tiny
            error += unit * (size + error)
            is_finite &= len(parts) == 2 or size + error < float(limits.max)
        if name == "+" and len(parts) > 2:  # in another order, the largest operand may pass through every rounding
            error += len(parts) * unit * (size + error)
        sizes.append(size)
        is_finite &= not math.isnan(error)  # zero times an unknown size
        errors.append(error * _OWN_ROUNDING if is_finite else math.inf)
    return errors


def loosened(formula: Property, errors: Sequence[float] | None) -> Property:
    """The formula with no slack variables: loosened by these errors, or else as it is in exact arithmetic.

    Negative errors tighten it.
    """
    if isinstance(formula, Junction):
        return join(formula.needs_all, (loosened(member, errors) for member in formula.members))
    if not isinstance(formula, Comparison) or all(name != SLACK for (name, _), _ in formula.terms):
        return formula
    own = [errors[number] if errors else 0.0 for (name, number), _ in formula.terms if name == SLACK]
    if not math.isfinite(sum(own)):
        return FALSE if sum(own) < 0 else TRUE
    left = Expression({variable: weight for variable, weight in formula.terms if variable[0] != SLACK})
    return formula.with_left(left - sum(map(Fraction, own), ZERO))
