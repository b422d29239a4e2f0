"""Feasibility of linear inequalities in exact rational arithmetic, with strict and loose ones kept apart.

This is the bounded simplex of Dutertre and de Moura. A strict bound is a loose one moved by an infinitesimal, so each
value is a pair (number, multiple of that infinitesimal), ordered as tuples are. Rows are whole numbers over one
denominator. Pivots are greedy at first, and then follow Bland's rule, which cannot cycle.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Generic, TypeAlias, TypeVar

from relucid.core.budget import Budget
from relucid.core.rounding import over_one_denominator

Name = TypeVar("Name", bound=Hashable)
_Value: TypeAlias = tuple[Fraction, Fraction]
_ZERO = Fraction(0)
_GREEDY_PIVOTS_PER_ROW = 4  # most programs need about one


def _moved(value: _Value, step: _Value, factor: Fraction) -> _Value:
    return value[0] + factor * step[0] if step[0] else value[0], value[1] + factor * step[1] if step[1] else value[1]


@dataclass(eq=False)
class _Row:
    """A sum of variables. `numerators` has no zero, and `denominator` is above zero."""

    numerators: dict[int, int]
    denominator: int

    def weight(self, variable: int) -> Fraction:
        return Fraction(self.numerators[variable], self.denominator)

    def substitute(self, variable: int, other: _Row) -> None:
        """Put `other` in place of one of its variables."""
        factor = self.numerators.pop(variable)
        common = math.gcd(factor, other.denominator)
        factor, scale = factor // common, other.denominator // common
        sums = {each: scale * own for each, own in self.numerators.items()}
        for each, theirs in other.numerators.items():
            sums[each] = sums.get(each, 0) + factor * theirs
        common = math.gcd(scale * self.denominator, *sums.values())
        self.numerators = {each: total // common for each, total in sums.items() if total}
        self.denominator = scale * self.denominator // common

    def solved_for(self, variable: int, own_name: int) -> _Row:
        """One of its variables, in terms of the others and of the sum itself."""
        sign = 1 if self.numerators[variable] > 0 else -1
        others = {each: -sign * own for each, own in self.numerators.items() if each != variable}
        return _Row(others | {own_name: sign * self.denominator}, sign * self.numerators[variable])


class Simplex(Generic[Name]):
    """Constraints may be added between calls of `solve`, which goes on from the last solution."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._ids: dict[Name, int] = {}
        self._values: list[_Value] = []
        self._lower: dict[int, _Value] = {}
        self._upper: dict[int, _Value] = {}
        self._rows: dict[int, _Row] = {}  # each basic variable in terms of the others
        self._reasons: dict[tuple[int, bool], tuple[Any, Fraction]] = {}  # of each upper (True) and lower bound
        self.conflict: list[tuple[Any, Fraction]] = []  # once `solve` fails: reasons, and the multiples that show it

    def __contains__(self, name: Name) -> bool:
        return name in self._ids

    def declare(self, name: Name, start: Fraction = _ZERO) -> int:
        """Make a free variable, unless it exists. It stays at `start` unless a constraint moves it."""
        if name not in self._ids:
            self._ids[name] = len(self._values)
            self._values.append((start, _ZERO))
        return self._ids[name]

    def require(
        self, terms: Mapping[Name, Fraction], limit: Fraction, strict: bool = False, reason: Any = None
    ) -> None:
        """The sum of `terms` must be at most `limit`, or below it if `strict`."""
        weights = {self.declare(name): weight for name, weight in terms.items() if weight}
        if len(weights) == 1:
            ((variable, weight),) = weights.items()
        else:
            variable, weight = self._slack(weights), Fraction(1)
        bound = (limit / weight, Fraction(-1) / weight if strict else _ZERO)
        if weight > 0:
            self._upper[variable] = min(bound, self._upper.get(variable, bound))
        else:
            self._lower[variable] = max(bound, self._lower.get(variable, bound))
        if (self._upper if weight > 0 else self._lower)[variable] == bound:
            self._reasons[variable, weight > 0] = reason, abs(weight)
        if variable not in self._rows and (target := self._violated(variable)):
            self._assign(variable, target)

    def solve(self) -> dict[Name, Fraction] | None:
        """A point that meets every constraint, or None if there is none."""
        for variable, low in self._lower.items():
            if low > self._upper.get(variable, low):
                self._explain([(variable, Fraction(1)), (variable, Fraction(-1))])
                return None
        for pivots in itertools.count():
            self._budget.check()
            broken = {basic: target for basic in self._rows if (target := self._violated(basic))}
            if not broken:
                break
            is_greedy = pivots < _GREEDY_PIVOTS_PER_ROW * len(self._rows)
            basic = max(broken, key=lambda each: self._distance(each, broken[each])) if is_greedy else min(broken)
            row, rise = self._rows[basic], broken[basic] > self._values[basic]
            movable = {v: abs(own) for v, own in row.numerators.items() if self._can_move(v, rise == (own > 0))}
            if not movable:
                terms = [*((v, row.weight(v)) for v in row.numerators), (basic, Fraction(-1))]
                self._explain([(v, weight if rise else -weight) for v, weight in terms])
                return None
            entering = max(movable, key=movable.__getitem__) if is_greedy else min(movable)
            shortfall = _moved(broken[basic], self._values[basic], Fraction(-1))
            self._assign(entering, _moved(self._values[entering], shortfall, 1 / row.weight(entering)))
            self._pivot(basic, entering)
        return self._point()

    def _distance(self, basic: int, target: _Value) -> _Value:
        """How far the other variables must move for it to reach its target, roughly."""
        row, (number, small) = self._rows[basic], _moved(target, self._values[basic], Fraction(-1))
        scale = Fraction(row.denominator, sum(map(abs, row.numerators.values())) or 1)
        return abs(number) * scale, abs(small) * scale

    def _explain(self, terms: list[tuple[int, Fraction]]) -> None:
        """These terms add up to zero, but their upper limits to less."""
        reasons = ((self._reasons[variable, weight > 0], abs(weight)) for variable, weight in terms)
        self.conflict = [(reason, weight / scale) for (reason, scale), weight in reasons]

    def _slack(self, weights: dict[int, Fraction]) -> int:
        numerators, denominator = over_one_denominator(weights.values())
        row, value = _Row(dict(zip(weights, numerators, strict=True)), denominator), (_ZERO, _ZERO)
        for variable, weight in weights.items():
            value = _moved(value, self._values[variable], weight)
            if variable in self._rows:
                row.substitute(variable, self._rows[variable])
        self._rows[len(self._values)] = row
        self._values.append(value)
        return len(self._values) - 1

    def _violated(self, variable: int) -> _Value | None:
        value = self._values[variable]
        if value < self._lower.get(variable, value):
            return self._lower[variable]
        return self._upper[variable] if value > self._upper.get(variable, value) else None

    def _can_move(self, variable: int, upwards: bool) -> bool:
        return (self._upper if upwards else self._lower).get(variable) != self._values[variable]

    def _assign(self, variable: int, value: _Value) -> None:
        step = _moved(value, self._values[variable], Fraction(-1))
        self._values[variable] = value
        for basic, row in self._rows.items():
            if variable in row.numerators:
                self._values[basic] = _moved(self._values[basic], step, row.weight(variable))

    def _pivot(self, leaving: int, entering: int) -> None:
        new = self._rows.pop(leaving).solved_for(entering, leaving)
        for row in self._rows.values():
            if entering in row.numerators:
                self._budget.check()
                row.substitute(entering, new)
        self._rows[entering] = new

    def _point(self) -> dict[Name, Fraction]:
        """Replace the infinitesimal by a power of two that is small enough."""
        ordered = [(low, self._values[v]) for v, low in self._lower.items()]
        ordered += [(self._values[v], high) for v, high in self._upper.items()]
        room = min(((b[0] - a[0]) / (a[1] - b[1]) for a, b in ordered if a[1] > b[1]), default=Fraction(1))
        small = Fraction(1, 2 ** int(1 / room).bit_length())
        return {name: self._values[v][0] + small * self._values[v][1] for name, v in self._ids.items()}
