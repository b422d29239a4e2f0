"""Feasibility of linear inequalities in exact rational arithmetic, with strict and loose ones kept apart.

This is the bounded simplex of Dutertre and de Moura with Bland's rule. A strict bound is a loose one moved by an
infinitesimal, so each value is a pair (number, multiple of that infinitesimal), ordered as tuples are.
"""

from collections.abc import Hashable, Mapping
from fractions import Fraction
from typing import Any, Generic, TypeAlias, TypeVar

from relucid.core.budget import Budget

Name = TypeVar("Name", bound=Hashable)
_Value: TypeAlias = tuple[Fraction, Fraction]
_ZERO = Fraction(0)


def _moved(value: _Value, step: _Value, factor: Fraction) -> _Value:
    return value[0] + factor * step[0], value[1] + factor * step[1]


class Simplex(Generic[Name]):
    """Constraints may be added between calls of `solve`, which goes on from the last solution."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._ids: dict[Name, int] = {}
        self._values: list[_Value] = []
        self._lower: dict[int, _Value] = {}
        self._upper: dict[int, _Value] = {}
        self._rows: dict[int, dict[int, Fraction]] = {}  # each basic variable in terms of the others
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
        while True:
            self._budget.check()
            broken = ((basic, target) for basic in sorted(self._rows) if (target := self._violated(basic)))
            basic, target = next(broken, (None, None))
            if basic is None or target is None:
                return self._point()
            row, rise = self._rows[basic], target > self._values[basic]
            entering = min((v for v, weight in row.items() if self._can_move(v, rise == (weight > 0))), default=None)
            if entering is None:
                self._explain([(v, weight if rise else -weight) for v, weight in [*row.items(), (basic, Fraction(-1))]])
                return None
            shortfall = _moved(target, self._values[basic], Fraction(-1))
            self._assign(entering, _moved(self._values[entering], shortfall, 1 / row[entering]))
            self._pivot(basic, entering)

    def _explain(self, terms: list[tuple[int, Fraction]]) -> None:
        """These terms add up to zero, but their upper limits to less."""
        reasons = ((self._reasons[variable, weight > 0], abs(weight)) for variable, weight in terms)
        self.conflict = [(reason, weight / scale) for (reason, scale), weight in reasons]

    def _slack(self, weights: dict[int, Fraction]) -> int:
        row: dict[int, Fraction] = {}
        value = (_ZERO, _ZERO)
        for variable, weight in weights.items():
            _accumulate(row, self._rows.get(variable, {variable: Fraction(1)}), weight)
            value = _moved(value, self._values[variable], weight)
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
            if variable in row:
                self._values[basic] = _moved(self._values[basic], step, row[variable])

    def _pivot(self, leaving: int, entering: int) -> None:
        old = self._rows.pop(leaving)
        inverse = 1 / old.pop(entering)
        new = {variable: -weight * inverse for variable, weight in old.items()} | {leaving: inverse}
        for row in self._rows.values():
            if entering in row:
                self._budget.check()
                _accumulate(row, new, row.pop(entering))
        self._rows[entering] = new

    def _point(self) -> dict[Name, Fraction]:
        """Replace the infinitesimal by a power of two that is small enough."""
        ordered = [(low, self._values[v]) for v, low in self._lower.items()]
        ordered += [(self._values[v], high) for v, high in self._upper.items()]
        room = min(((b[0] - a[0]) / (a[1] - b[1]) for a, b in ordered if a[1] > b[1]), default=Fraction(1))
        small = Fraction(1, 2 ** int(1 / room).bit_length())
        return {name: self._values[v][0] + small * self._values[v][1] for name, v in self._ids.items()}


def _accumulate(row: dict[int, Fraction], other: Mapping[int, Fraction], factor: Fraction) -> None:
    for variable, weight in other.items():
        row[variable] = row.get(variable, _ZERO) + factor * weight
        if not row[variable]:
            del row[variable]
