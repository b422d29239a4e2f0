"""Phases as Booleans: one variable for each phase that an open unit can have, and exactly one of them true."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from relucid.core.arrays import Indices, Mask
from relucid.encoding.network import Encoding


class Literals:
    """A set of variables is a mask. Variable 0 stands for no phase, and is never used."""

    def __init__(self, encoding: Encoding) -> None:
        self._root = encoding.bounds.phases
        self.units = {node: rows.units for node, rows in encoding.nonlinear.items()}
        self.tables: dict[int, Indices] = {}  # [unit of the node's rows, phase]
        self.count = 1
        for node, units in self.units.items():
            possible = self._root[node][units]
            possible &= possible.sum(axis=1, keepdims=True) > 1
            self.tables[node] = np.where(possible, self.count - 1 + np.cumsum(possible).reshape(possible.shape), 0)
            self.count += int(possible.sum())
        self.groups = [row[row > 0] for table in self.tables.values() for row in table if row.any()]

    def at_least(self, variable: int) -> int:
        """A further variable: the unit has this phase or a later one. Deciding it halves a quantizer's range."""
        return self.count - 1 + variable

    @property
    def end(self) -> int:
        return self.at_least(self.count)

    def clauses(self) -> Iterator[list[int]]:
        for group in map(np.ndarray.tolist, self.groups):
            yield from (group, [self.at_least(group[0])], [group[-1], -self.at_least(group[-1])])
            yield from ([-phase, self.at_least(phase)] for phase in group)
            for phase, following in itertools.pairwise(group):
                reached, passed = self.at_least(phase), self.at_least(following)
                yield from ([reached, -passed], [-phase, -passed], [phase, -reached, passed])

    def choosing(self, node: int, unit: int, halves: list[Indices]) -> int:
        """A literal that keeps the second half, or as much of it as one can."""
        others, wanted = (self.tables[node][self.units[node] == unit][0][half] for half in halves)
        if wanted.min() > others.max():
            return self.at_least(int(wanted.min()))
        return -self.at_least(int(others.min())) if wanted.max() < others.min() else int(wanted[0])

    def phases(self, excluded: Mask) -> dict[int, Mask]:
        phases = dict(self._root)
        for node, table in self.tables.items():
            phases[node] = phases[node].copy()
            phases[node][self.units[node]] &= ~excluded[table]
        return phases

    def marked(self, masks: Mapping[int, Mask]) -> Mask:
        """The variables of the marked [unit, phase] cells. A single column marks whole units."""
        variables = np.zeros(self.count, bool)
        for node, mask in masks.items():
            variables[self.tables[node][np.broadcast_to(mask, self.tables[node].shape)]] = True
        variables[0] = False
        return variables
