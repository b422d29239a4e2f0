"""What the ascent of `branch` has found, in the terms of a certificate: its units, its slots and its nogoods."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import pairwise
from operator import or_

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.dual import Dual
from relucid.bounding.open_products import OpenProducts
from relucid.bounding.open_units import OpenMaxima, OpenRuns, OpenUnits
from relucid.bounding.subproblems import Evidence
from relucid.checker.claim import Claim
from relucid.core.arrays import Array, Floats, Indices
from relucid.search.proofs.products import slots_of_spelt_products
from relucid.search.proofs.refutation import Nogood, Refuter, Use
from relucid.search.proofs.steps import Unit, as_bits

_VALUES = 256  # that an entry of a state can have


def _slots_of(claim: Claim, units: OpenUnits) -> Indices:
    """The slots of one layer's `Dual.multipliers`."""
    first = claim.arguments[units.node].start
    if isinstance(units, OpenProducts):
        return first + np.arange(2 * units.choice_count)
    size = units.possible.shape[1] if isinstance(units, OpenMaxima) else 1
    return first + (units.positions[:, None] * size + np.arange(size)).ravel()


def _restriction(units: OpenUnits, entry: int, value: int) -> dict[Unit, int]:
    """The phases that a unit is kept to when one entry of the state has this value, which is not the root's."""
    if isinstance(units, OpenMaxima):
        unit, candidate = divmod(entry, units.possible.shape[1])
        return {Unit(units.node, int(units.positions[unit]), as_bits(units.possible[unit])): ~(1 << candidate)}
    assert isinstance(units, OpenRuns)
    is_last, unit = divmod(entry, units.choice_count)
    first, last = units.root[0].reshape(2, -1)[:, unit].tolist()
    ends = float(units.low[unit]), float(units.high[unit])
    position = unit if isinstance(units, OpenProducts) else int(units.positions[unit])
    name = Unit(units.node, position, (2 << last) - (1 << first), *ends)
    return {name: (2 << value) - 1 if is_last else -1 << value}


class AscentReader:
    """Reads the evidence of one dual, on a network that is folded on `bounds`. Its weights are on `margins`."""

    def __init__(self, refuter: Refuter, dual: Dual, bounds: Bounds, margins: Sequence[int] | Indices = ()) -> None:
        self._root, self._parts, self._refuter = dual.root_state, dual.open_units, refuter
        self._spelt = slots_of_spelt_products(refuter.claim, bounds)
        own = (_slots_of(refuter.claim, units) for units, _ in self._parts)
        self._slots = np.concatenate([margins, *own, self._spelt]).astype(np.int32)
        self._excluded_by = cache(self._excluded_by_change)

    def _excluded_by_change(self, change: int) -> int:
        entry, value = divmod(change, _VALUES)
        units, entries = next(part for part in self._parts if entry < part[1].stop)
        return self._refuter.excluded(_restriction(units, entry - entries.start, value))

    def _excluded(self, states: Array) -> list[int]:
        """The phases that each state excludes."""
        rows, entries = np.divmod(np.flatnonzero(states != self._root), max(len(self._root), 1))
        bits = list(map(self._excluded_by, (entries * _VALUES + states[rows, entries]).tolist()))
        ends = np.searchsorted(rows, np.arange(len(states) + 1)).tolist()
        return [reduce(or_, bits[start:end], 0) for start, end in pairwise(ends)]

    def nogoods(self, states: Array, multipliers: Floats) -> list[Nogood]:
        if len(self._spelt):
            multipliers = np.hstack([multipliers, np.ones((len(states), len(self._spelt)))])
        return [Nogood(bits, self._slots, row) for bits, row in zip(self._excluded(states), multipliers, strict=True)]

    def uses(self, evidence: Iterable[Evidence]) -> list[Use]:
        """Each closed subproblem with its nogood. One that a conflict cut off gets that of the conflict."""
        closed, cut = list[Use](), list[tuple[int, int]]()
        for states, needed, multipliers in evidence:
            if multipliers is None:
                cut += zip(self._excluded(states), self._excluded(needed), strict=True)
            else:
                closed += zip(self._excluded(states), self.nogoods(needed, multipliers), strict=True)
        conflicts = {nogood.excluded: nogood for _, nogood in closed}
        return closed + [(whole, conflicts[bits]) for whole, bits in cut if bits in conflicts]
