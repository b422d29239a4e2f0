"""Properties: and/or combinations of linear comparisons, with exact coefficients."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from relucid.core.arrays import FLOAT_TYPES, Array, Indices, Shape
from relucid.core.errors import InputError
from relucid.core.limits import MAX_ALTERNATION, MAX_DIGITS
from relucid.spec.bound_table import BoundTable
from relucid.spec.ends import Ends

Variable: TypeAlias = tuple[str, int]
Number: TypeAlias = int | float | Fraction | Decimal | np.integer | np.floating

ZERO, ONE = Fraction(0), Fraction(1)
_LARGEST = int(sys.float_info.max)
_EXACT_INTEGERS = 2**53  # below this, float64 has every integer


def exact_number(number: Number) -> Fraction:
    try:
        if isinstance(number, numbers.Integral):
            return Fraction(int(number))
        return Fraction(*number.as_integer_ratio())  # type: ignore[union-attr]
    except (AttributeError, OverflowError, ValueError):
        raise InputError(f"a property needs finite numbers, not {number!r}") from None


def checked(number: Fraction) -> Fraction:
    """Refuse a number that float64 cannot approach, or that arithmetic has made enormous."""
    if abs(number.numerator) > _LARGEST * number.denominator:
        raise InputError("a number is beyond the range of float64")
    if number.denominator.bit_length() > 8 * MAX_DIGITS:
        raise InputError("arithmetic makes a number with too many digits to be held exactly")
    return number


class Property:
    """The *unwanted* behaviour. Combine with `&`, `|` and `~`."""

    __slots__ = ()

    @property
    def depth(self) -> int:
        return 0

    def comparisons(self) -> Iterator[Comparison]:
        raise NotImplementedError

    def __invert__(self) -> Property:
        raise NotImplementedError

    def __and__(self, other: Property) -> Property:
        return all_of([self, other])

    def __or__(self, other: Property) -> Property:
        return any_of([self, other])

    def __bool__(self) -> bool:
        raise TypeError("combine properties with &, | and ~, and write a <= x <= b as (a <= x) & (x <= b)")


@dataclass(frozen=True, slots=True)
class Comparison(Property):
    """The sum of `terms` is at most `limit`, or below it if `strict`."""

    terms: tuple[tuple[Variable, Fraction], ...]
    limit: Fraction
    strict: bool

    def comparisons(self) -> Iterator[Comparison]:
        yield self

    def __invert__(self) -> Property:
        return Comparison(tuple((name, -weight) for name, weight in self.terms), -self.limit, not self.strict)

    def with_left(self, left: Expression) -> Property:
        return left < self.limit if self.strict else left <= self.limit

    def accepts(self, total: Fraction) -> bool:
        return total < self.limit if self.strict else total <= self.limit

    @property
    def on_inputs(self) -> bool:
        return all(name == "X" for (name, _), _ in self.terms)


class PackedBounds(Property):
    """Conditions on many single inputs, held together. They occur only among the `members` of a conjunction."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class ListedBounds(PackedBounds):
    """Some rows of a file's table of bounds, in the order in which the file states them."""

    table: BoundTable
    rows: Indices

    def comparisons(self) -> Iterator[Comparison]:
        for row in self.rows:
            (index, is_upper), number = divmod(self.table.listed_sides[row], 2), self.table.numbers[row]
            weight, limit = (ONE, number) if is_upper else (-ONE, -number)
            yield Comparison(((("X", index), weight),), limit, strict=False)


@dataclass(frozen=True, slots=True, eq=False)
class IntegerInputs(PackedBounds):
    """These inputs are integers. No comparisons say that, so whatever does not take it out of a formula refuses it."""

    indices: tuple[int, ...]

    def comparisons(self) -> Iterator[Comparison]:
        return iter(())


@dataclass(frozen=True, slots=True, eq=False)
class InputLimits(PackedBounds):
    """`low[i] <= X[i] <= high[i]` for each i."""

    low: Ends
    high: Ends

    def comparisons(self) -> Iterator[Comparison]:
        for index in range(len(self.low)):
            yield Comparison(((("X", index), -ONE),), -self.low[index], strict=False)
            yield Comparison(((("X", index), ONE),), self.high[index], strict=False)


@dataclass(frozen=True, eq=False)
class Junction(Property):
    """All of `members`, or any of them. With no members, that is true and false."""

    needs_all: bool
    members: tuple[Property, ...]
    levels: int = 1
    is_whole_file: bool = False  # so its variables are declared real, which those of a formula in Python are not
    declared_inputs: int | None = None  # how many a whole file has

    @property
    def depth(self) -> int:
        return self.levels

    @cached_property
    def parts(self) -> tuple[Property, ...]:
        """The members as comparisons and junctions alone. That is slow for a box of many inputs."""
        return tuple(spelt_out(self.members))

    def comparisons(self) -> Iterator[Comparison]:
        for member in self.members:
            yield from member.comparisons()

    def __invert__(self) -> Property:
        return Junction(not self.needs_all, tuple(~part for part in self.parts), self.levels)


def spelt_out(members: Iterable[Property]) -> Iterator[Property]:
    """The members of a conjunction, with each `PackedBounds` replaced by its comparisons."""
    for member in members:
        if isinstance(member, IntegerInputs):
            raise InputError("a query with Int variables can only be verified as it stands")
        if isinstance(member, PackedBounds):
            yield from member.comparisons()
        else:
            yield member


TRUE, FALSE = Junction(True, ()), Junction(False, ())


def join(needs_all: bool, parts: Iterable[Property]) -> Property:
    flat: list[Property] = []
    levels = 1
    for part in parts:
        if not isinstance(part, Property):
            raise InputError(f"expected a comparison, not {type(part).__name__}")
        if isinstance(part, Junction) and part.needs_all == needs_all:
            flat += part.members
            levels = max(levels, part.levels)
        elif isinstance(part, Junction) and not part.members:
            return FALSE if needs_all else TRUE
        else:
            flat.append(part)
            levels = max(levels, part.depth + 1)
    if levels > MAX_ALTERNATION:
        raise InputError(f"'and' and 'or' alternate more than {MAX_ALTERNATION} levels deep")
    if not flat:
        return TRUE if needs_all else FALSE
    if len(flat) == 1 and not isinstance(flat[0], PackedBounds):
        return flat[0]
    return Junction(needs_all, tuple(flat), levels)


def all_of(parts: Iterable[Property]) -> Property:
    """The property that holds when every one of `parts` does."""
    return join(True, parts)


def any_of(parts: Iterable[Property]) -> Property:
    """The property that holds when at least one of `parts` does."""
    return join(False, parts)


def as_whole_file(formula: Property, declared_inputs: int) -> Property:
    """The same formula, marked as all that a query file asserts."""
    if formula is TRUE or formula is FALSE:
        return formula
    junction = formula if isinstance(formula, Junction) else Junction(True, (formula,))
    return replace(junction, is_whole_file=True, declared_inputs=declared_inputs)


def with_integer_inputs(formula: Property, integers: tuple[int, ...]) -> Property:
    return all_of([IntegerInputs(integers), formula]) if integers else formula


def without_integers(formula: Property) -> tuple[Property, tuple[int, ...]]:
    """The formula with all its inputs taken as real, and those that it wants to be integers."""
    members = formula.members if isinstance(formula, Junction) and formula.needs_all else ()
    integers = {index for member in members if isinstance(member, IntegerInputs) for index in member.indices}
    if not integers:
        return formula, ()
    return all_of(member for member in members if not isinstance(member, IntegerInputs)), tuple(sorted(integers))


def mapped(formula: Property, change: Callable[[Comparison], Property]) -> Property:
    """The formula with each comparison replaced by what `change` gives for it."""
    if isinstance(formula, Junction):
        return join(formula.needs_all, (mapped(part, change) for part in formula.parts))
    assert isinstance(formula, Comparison)
    return change(formula)


def leaves(formula: Property) -> Iterator[Property]:
    """The comparisons in a formula, and its packed bounds as they are."""
    if isinstance(formula, Junction):
        for member in formula.members:
            yield from leaves(member)
    else:
        yield formula


def pins(formula: Property) -> set[tuple[int, Fraction]]:
    """Each input and value at which the formula bounds it both from above and from below."""
    bounds = (each for each in formula.comparisons() if len(each.terms) == 1 and each.on_inputs)
    ends = {(index, each.limit / weight, weight > 0) for each in bounds for (_, index), weight in each.terms}
    return {(index, value) for index, value, is_upper in ends if is_upper and (index, value, False) in ends}


class Expression:
    """A linear expression in a network's inputs and outputs. Comparing two gives a `Property`."""

    __slots__ = ("constant", "terms")
    __array_ufunc__ = None  # so that `numpy_scalar * expression` comes here

    def __init__(self, terms: dict[Variable, Fraction], constant: Fraction = ZERO) -> None:
        self.terms = terms
        self.constant = constant

    @staticmethod
    def of(value: Expression | Number) -> Expression:
        return value if isinstance(value, Expression) else Expression({}, exact_number(value))

    @staticmethod
    def total(parts: Iterable[Expression]) -> Expression:
        longest, *others = sorted(parts, key=lambda part: -len(part.terms))
        terms, constant = dict(longest.terms), longest.constant
        for part in others:
            if part.constant:
                constant = checked(constant + part.constant) if constant else part.constant
            for variable, weight in part.terms.items():
                terms[variable] = checked(terms[variable] + weight) if variable in terms else weight
        return Expression(terms, constant)

    def __add__(self, other: Expression | Number) -> Expression:
        return Expression.total([self, Expression.of(other)])

    __radd__ = __add__

    def __neg__(self) -> Expression:
        return Expression({variable: -weight for variable, weight in self.terms.items()}, -self.constant)

    def __sub__(self, other: Expression | Number) -> Expression:
        return self + -Expression.of(other)

    def __rsub__(self, other: Number) -> Expression:
        return -self + other

    def __mul__(self, other: Expression | Number) -> Expression:
        scaled, factor = self, Expression.of(other)
        if factor.terms:
            scaled, factor = factor, scaled
        if factor.terms:
            raise InputError("a product of two variables is not linear")
        terms = {variable: checked(weight * factor.constant) for variable, weight in scaled.terms.items()}
        return Expression(terms, checked(scaled.constant * factor.constant))

    __rmul__ = __mul__

    def __truediv__(self, other: Expression | Number) -> Expression:
        divisor = Expression.of(other)
        if divisor.terms or not divisor.constant:
            raise InputError("a divisor must be a constant other than zero")
        return self * (1 / divisor.constant)

    def _below(self, other: Expression, strict: bool) -> Property:
        difference = self - other
        terms = tuple(term for term in difference.terms.items() if term[1])
        comparison = Comparison(terms, checked(-difference.constant), strict)
        if terms:
            return comparison
        return TRUE if comparison.accepts(ZERO) else FALSE

    def __le__(self, other: Expression | Number) -> Property:
        return self._below(Expression.of(other), strict=False)

    def __lt__(self, other: Expression | Number) -> Property:
        return self._below(Expression.of(other), strict=True)

    def __ge__(self, other: Expression | Number) -> Property:
        return Expression.of(other)._below(self, strict=False)

    def __gt__(self, other: Expression | Number) -> Property:
        return Expression.of(other)._below(self, strict=True)

    def __eq__(self, other: Expression | Number) -> Property:  # type: ignore[override]
        return (self <= other) & (self >= other)

    def __ne__(self, other: Expression | Number) -> Property:  # type: ignore[override]
        return (self < other) | (self > other)


@dataclass(frozen=True)
class Variables:
    """A tensor's elements in row-major order: `X[3]`, `Y[0]`."""

    name: str
    __iter__ = None  # it has no end

    def __getitem__(self, index: int) -> Expression:
        if operator.index(index) < 0:
            raise InputError(f"{self.name}[{index}]: an index counts from 0")
        return Expression({(self.name, int(index)): ONE})


X, Y = Variables("X"), Variables("Y")


def box(lower: ArrayLike, upper: ArrayLike) -> Property:
    """Every input lies between its two bounds. The arrays may have any shape; one may be a scalar."""
    lows, highs = np.asarray(lower), np.asarray(upper)
    shape = np.broadcast_shapes(lows.shape, highs.shape)
    if 0 in shape:
        return TRUE
    return all_of([InputLimits(as_ends(lows, shape), as_ends(highs, shape))])


def as_ends(numbers: Array, shape: Shape) -> Ends:
    """Numbers of any type, broadcast to a shape and flattened."""
    flat = numbers.ravel()
    if flat.dtype.kind in "iu":
        fits_float64 = bool((np.abs(flat.astype(float)) < _EXACT_INTEGERS).all())
    else:
        fits_float64 = flat.dtype.name in FLOAT_TYPES and bool(np.isfinite(flat).all())
    if fits_float64:
        ends = Ends.of_floats(flat)
    else:
        ends = Ends.of_fractions([checked(exact_number(number)) for number in flat.tolist()])
    return ends.take(np.broadcast_to(np.arange(len(flat)).reshape(numbers.shape), shape).ravel())
