"""Turn a property into boxes of inputs, each with what is left to check inside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import Unbounded
from relucid.core.rounding import TINY, gamma, round_down, round_up
from relucid.solvers.propagation import LinearLimits, Propagation
from relucid.solvers.simplex import Simplex
from relucid.spec.ball import Ball
from relucid.spec.formula import (
    FALSE,
    TRUE,
    ZERO,
    Comparison,
    Junction,
    Property,
    Variable,
    X,
    all_of,
    any_of,
    checked,
    join,
    mapped,
)

# (input, 1) maps to the limit in `x <= limit`, and (input, -1) to that in `-x <= limit`; then whether it is loose.
_Limits: TypeAlias = dict[tuple[int, int], tuple[Fraction, bool]]

MOST_CASES = 64  # that a product of disjunctions over inputs is expanded into
_PROPAGATION_ROUNDS = 4
_NARROWING_ROUNDS = 200


@dataclass(frozen=True, eq=False)
class Box:
    """Exact bounds on every input. An open end excludes the bound itself."""

    lower: tuple[Fraction, ...]
    upper: tuple[Fraction, ...]
    open_lower: frozenset[int] = frozenset()
    open_upper: frozenset[int] = frozenset()

    @cached_property
    def outer(self) -> tuple[Floats, Floats]:
        """The smallest float64 box around this one."""
        return np.array([round_down(low) for low in self.lower]), np.array([round_up(high) for high in self.upper])

    @cached_property
    def free_inputs(self) -> Indices:
        return np.flatnonzero([low != high for low, high in zip(self.lower, self.upper, strict=True)])

    def contains(self, index: int, value: Fraction) -> bool:
        above = value > self.lower[index] if index in self.open_lower else value >= self.lower[index]
        return above and (value < self.upper[index] if index in self.open_upper else value <= self.upper[index])

    def nearest(self, index: int, value: Fraction) -> Fraction:
        """`value` if this input can take it, or else one close to it that it can."""
        low, high = self.lower[index], self.upper[index]
        value = min(max(value, low), high)
        if (self.open_lower or self.open_upper) and not self.contains(index, value):
            return value + (low + high - 2 * value) / 2**40
        return value

    def within(self, low: Floats, high: Floats) -> Box:
        """The part of this box that lies between `low` and `high`."""
        lower = tuple(map(max, self.lower, map(Fraction, low.tolist())))
        upper = tuple(map(min, self.upper, map(Fraction, high.tolist())))
        open_lower = frozenset(i for i in self.open_lower if lower[i] == self.lower[i])
        return Box(lower, upper, open_lower, frozenset(i for i in self.open_upper if upper[i] == self.upper[i]))

    def narrowed(self, linear: Sequence[Comparison]) -> Box:
        """A smaller box that still holds every point of this one which meets the comparisons among inputs."""
        if not linear or self.is_empty:
            return self
        low, high = self.outer
        rows, columns, weights, limits = as_safe_rows(linear, np.maximum(-low, high))
        bounds = LinearLimits(low.copy(), high.copy(), np.full(len(linear), -np.inf), limits)
        with np.errstate(all="ignore"):
            Propagation(*(each[weights != 0] for each in (rows, columns, weights))).run(bounds, _NARROWING_ROUNDS)
        return self.within(bounds.low, bounds.high)

    @property
    def is_empty(self) -> bool:
        touching = (self.lower[i] == self.upper[i] for i in self.open_lower | self.open_upper)
        return any(low > high for low, high in zip(self.lower, self.upper, strict=True)) or any(touching)


@dataclass(frozen=True, eq=False)
class Region:
    box: Box
    rest: Property  # with the box, it says the same as the case that this region stands for
    ball: Ball | None = None  # cuts the box further
    asks_for_the_winner: bool = False  # `rest` says that some class ties with or beats the one that should lead


def box_halves(low: Floats, high: Floats, axis: int) -> list[tuple[Floats, Floats]]:
    """A box's two halves. They share the cut, so they cover it however the middle is rounded."""
    is_axis, middle = np.arange(len(low)) == axis, low[axis] / 2 + high[axis] / 2
    return [(low, np.where(is_axis, middle, high)), (np.where(is_axis, middle, low), high)]


def as_safe_rows(comparisons: Sequence[Comparison], magnitudes: Floats) -> tuple[Indices, Indices, Floats, Floats]:
    """Comparisons among inputs as `A x <= b`: the rows, columns and values of A's entries, and b.

    b has room for the rounding, on inputs of these magnitudes.
    """
    terms = [(row, index, float(weight)) for row, each in enumerate(comparisons) for (_, index), weight in each.terms]
    rows, columns, weights = (np.array(part) for part in zip(*terms, strict=True))
    limits = np.array([float(each.limit) for each in comparisons])
    sizes = np.bincount(rows, (np.abs(weights) + 2.0**-1022) * magnitudes[columns]) + np.abs(limits)
    return rows, columns, weights, limits + gamma(0) * sizes + TINY


def regions(formula: Property, input_size: int, budget: Budget) -> list[Region]:
    """Regions that together hold exactly the points of `formula`. Cases with no input are left out."""
    found = []
    for case in _cases(formula, MOST_CASES):
        budget.check()
        parts = conjuncts(case)
        limits = _limits(case)
        if case is FALSE or limits is None:
            continue
        rest = [part for part in parts if not _is_bound(part)]
        linear = [part for part in rest if isinstance(part, Comparison) and part.on_inputs]
        if len(limits) < 2 * input_size and not _derive_limits(limits, linear, input_size, budget):
            continue
        inputs = range(input_size)
        box = Box(
            tuple(-limits[i, -1][0] for i in inputs),
            tuple(limits[i, 1][0] for i in inputs),
            frozenset(i for i in inputs if not limits[i, -1][1]),
            frozenset(i for i in inputs if not limits[i, 1][1]),
        )
        box = box.narrowed(linear)
        undecided = all_of(_decide_bounds(part, limits) for part in rest)
        if undecided is not FALSE and not box.is_empty:
            found.append(Region(box, undecided))
    return found


def joined(parts: Sequence[Region], input_size: int) -> Region:
    """One region that says the same as several."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return Region(Box((ZERO,) * input_size, (ZERO,) * input_size), X[0] >= 1)
    lower = tuple(map(min, zip(*(part.box.lower for part in parts), strict=True)))
    upper = tuple(map(max, zip(*(part.box.upper for part in parts), strict=True)))

    def inside(box: Box) -> Iterator[Property]:
        for i, (low, high) in enumerate(zip(box.lower, box.upper, strict=True)):
            if i in box.open_lower or low > lower[i]:
                yield X[i] > low if i in box.open_lower else X[i] >= low
            if i in box.open_upper or high < upper[i]:
                yield X[i] < high if i in box.open_upper else X[i] <= high

    return Region(Box(lower, upper), any_of(all_of([*inside(part.box), part.rest]) for part in parts))


def without_outputs(formula: Property) -> Property:
    """The formula with each comparison that names an output taken as true: its input region."""
    return mapped(formula, lambda comparison: comparison if comparison.on_inputs else TRUE)


def conjuncts(formula: Property) -> tuple[Property, ...]:
    return formula.parts if isinstance(formula, Junction) and formula.needs_all else (formula,)


def gaps(formula: Property) -> Iterator[tuple[Variable, Variable, Fraction, bool]]:
    """Each `a - b <= limit` that must hold: a, b, the limit, and whether it is strict."""
    for part in conjuncts(formula):
        if isinstance(part, Comparison) and len(part.terms) == 2:
            (b, minus), (a, plus) = sorted(part.terms, key=lambda term: term[1])
            if plus == -minus:
                yield a, b, part.limit / plus, part.strict


def _is_bound(part: Property) -> bool:
    return isinstance(part, Comparison) and len(part.terms) == 1 and part.on_inputs


def _as_limit(bound: Comparison) -> tuple[tuple[int, int], tuple[Fraction, bool]]:
    (((_, index), weight),) = bound.terms
    limit = bound.limit if weight.denominator == 1 == abs(weight.numerator) else checked(bound.limit / abs(weight))
    return (index, 1 if weight.numerator > 0 else -1), (limit, not bound.strict)


def _cases(formula: Property, most: int, is_first: bool = True) -> Iterator[Property]:
    """Split disjunctions that constrain the inputs. One of any length costs only linear work; a product is capped."""
    parts = conjuncts(formula)
    for position, part in enumerate(parts):
        if not isinstance(part, Junction) or not (is_first or len(part.parts) <= most):
            continue
        if any(comparison.on_inputs for comparison in part.comparisons()):
            for choice in part.parts:
                case = all_of([*parts[:position], choice, *parts[position + 1 :]])
                yield from _cases(case, most // len(part.parts), is_first=False)
            return
    yield formula


def _limits(formula: Property) -> _Limits | None:
    """The bounds that `formula` implies on single inputs, or None if they contradict each other."""
    if isinstance(formula, Comparison):
        return dict([_as_limit(formula)]) if _is_bound(formula) else {}
    assert isinstance(formula, Junction)
    children = [_limits(part) for part in formula.parts]
    possible = [child for child in children if child is not None]
    if not formula.needs_all:
        if not possible:
            return None
        shared = set(possible[0]).intersection(*possible[1:])
        return {side: max(child[side] for child in possible) for side in shared}
    limits: _Limits = {}
    for side, limit in itertools.chain.from_iterable(child.items() for child in possible):
        limits[side] = min(limit, limits[side]) if side in limits else limit
    return limits if len(possible) == len(children) else None


def _decide_bounds(formula: Property, limits: _Limits) -> Property:
    """Replace each bound on one input that the box decides by its truth value."""
    if isinstance(formula, Junction):
        return join(formula.needs_all, (_decide_bounds(part, limits) for part in formula.parts))
    if isinstance(formula, Comparison) and _is_bound(formula):
        (index, sign), limit = _as_limit(formula)
        if limits[index, sign] <= limit:
            return TRUE
        if -limits[index, -sign][0] > limit[0]:
            return FALSE
    return formula


def _derive_limits(limits: _Limits, linear: list[Comparison], input_size: int, budget: Budget) -> bool:
    """Fill in the bounds that only follow from constraints among inputs. False if those admit no input."""
    for comparison in linear * _PROPAGATION_ROUNDS:
        budget.check()
        _propagate(comparison, limits)
    for index, sign in itertools.product(range(input_size), (-1, 1)):
        if (index, sign) in limits:
            continue
        if not _is_feasible(limits, linear, budget):
            return False
        for reach in (Fraction(2) ** power for power in (0, 2, 4, 8, 16, 32, 64)):
            if not _is_feasible(
                limits, [*linear, Comparison(((("X", index), Fraction(-sign)),), -reach, True)], budget
            ):
                limits[index, sign] = reach, True
                break
        else:
            raise Unbounded(index, "upper" if sign > 0 else "lower")
    return True


def _propagate(comparison: Comparison, limits: _Limits) -> None:
    sides = [(index, 1 if weight > 0 else -1, abs(weight)) for (_, index), weight in comparison.terms]
    least = {index: -size * limits[index, -sign][0] for index, sign, size in sides if (index, -sign) in limits}
    room = comparison.limit - sum(least.values())
    for index, sign, size in sides:
        if (index, sign) not in limits and len(least) - (index in least) == len(sides) - 1:
            limits[index, sign] = Fraction(round_up(checked((room + least.get(index, 0)) / size))), True


def _is_feasible(limits: _Limits, linear: Iterable[Comparison], budget: Budget) -> bool:
    simplex: Simplex[Variable] = Simplex(budget)
    for (index, sign), (limit, loose) in limits.items():
        simplex.require({("X", index): Fraction(sign)}, limit, strict=not loose)
    for comparison in linear:
        simplex.require(dict(comparison.terms), comparison.limit, comparison.strict)
    return simplex.solve() is not None
