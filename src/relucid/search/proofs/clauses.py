"""A refutation of Boolean nogoods that learns, so that it grows no faster than a SAT solver's own search.

CaDiCaL lists the clauses that it has learnt, each of which follows by unit propagation (DRUP). That is done again here,
to find the resolutions. A literal is as in a `COVER`, and a set of literals is the bits of an integer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from pysat.solvers import Cadical195

from relucid.core.budget import Budget
from relucid.search import heuristics

Derivation = TypeVar("Derivation")


def _as_bits(literals: Iterable[int]) -> int:
    return sum({1 << literal for literal in literals})


def _lessons(nogoods: Iterable[frozenset[int]], budget: Budget) -> Iterator[tuple[bool, list[int]]]:
    """Each nogood that CaDiCaL learns or forgets, after whether it forgets it. Its variable k + 1 is split k's side."""
    clauses = [[(literal // 2 + 1) * (-1 if literal % 2 else 1) for literal in each] for each in nogoods]
    with Cadical195(bootstrap_with=clauses, with_proof=True) as solver:
        has_model = None
        while has_model is None:
            budget.check()
            solver.conf_budget(heuristics.SAT_TURN_CONFLICTS)
            has_model = solver.solve_limited()
        lines = [] if has_model else solver.get_proof()
    for line in lines:
        numbers = map(int, line.removeprefix("d").split()[:-1])
        yield line.startswith("d"), [2 * abs(number) - 2 + (number < 0) for number in numbers]


class Learner(Generic[Derivation]):
    """`resolve` makes a derivation from that of a nogood with side 0 of some split, and that of one with side 1."""

    def __init__(self, resolve: Callable[[Derivation, Derivation], Derivation], budget: Budget) -> None:
        self._resolve, self._budget = resolve, budget
        self._known: dict[int, tuple[int, Derivation]] = {}  # for each nogood, a part of it and that part's derivation
        self._holders = defaultdict[int, set[int]](set)  # the nogoods that have each literal
        self._units: list[int] = []
        self._copies = Counter[int]()  # CaDiCaL may learn a nogood twice, and forget it once

    def refutation(self, given: dict[frozenset[int], Derivation]) -> Derivation | None:
        """The derivation of the empty nogood, if it is found."""
        if frozenset() in given:
            return given[frozenset()]
        for nogood, derivation in given.items():
            self._add(list(nogood), (_as_bits(nogood), derivation))
        for is_forgotten, literals in _lessons(given, self._budget):
            self._budget.check()
            if is_forgotten:
                self._forget(literals)
            elif derived := self._derived(literals):
                if not derived[0]:
                    return derived[1]
                self._add(literals, derived)
        return derived[1] if (derived := self._derived([])) else None

    def _add(self, literals: list[int], derived: tuple[int, Derivation]) -> None:
        self._known[bits := _as_bits(literals)] = derived
        self._copies[bits] += 1
        for literal in literals:
            self._holders[literal].add(bits)
        if len(literals) == 1:
            self._units.append(bits)

    def _forget(self, literals: list[int]) -> None:
        self._copies[bits := _as_bits(literals)] -= 1
        if self._copies[bits] <= 0:
            for literal in literals:
                self._holders[literal].discard(bits)

    def _derived(self, assumed: list[int]) -> tuple[int, Derivation] | None:
        """A part of these literals that cannot all hold, if unit propagation shows one."""
        unmet, reasons = ~_as_bits(assumed), list[tuple[int, int]]()
        waiting: list[Iterable[int]] = [self._units, *(self._holders[literal] for literal in assumed)]
        for nogoods in waiting:
            for nogood in nogoods:
                if (left := nogood & unmet).bit_count() > 1:
                    continue
                if not left:
                    return self._resolved(nogood, reasons)
                if unmet >> (implied := (left.bit_length() - 1) ^ 1) & 1:
                    unmet ^= 1 << implied
                    reasons.append((implied, nogood))
                    waiting.append(self._holders[implied])
        return None

    def _resolved(self, conflict: int, reasons: list[tuple[int, int]]) -> tuple[int, Derivation]:
        """Replace each implied literal of a conflict by its reason, the last one first."""
        bits, derivation = self._known[conflict]
        for literal, reason in reversed(reasons):
            if not bits >> literal & 1:
                continue
            own, because = self._known[reason]
            if own >> (literal ^ 1) & 1:
                bits = (bits ^ (1 << literal)) | (own ^ (1 << (literal ^ 1)))
                derivation = self._resolve(because, derivation) if literal % 2 else self._resolve(derivation, because)
            else:  # the part of the reason that was derived is a conflict by itself
                bits, derivation = own, because
        return bits, derivation
