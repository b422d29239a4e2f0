"""Phases as Booleans: one variable for each phase that an open unit can have, and exactly one of them true."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from relucid.basics.arrays import Indices, Mask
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

    def clauses(self) -> Iterator[list[int]]:
        for group in self.groups:
            yield group.tolist()
            yield from ([-a, -b] for a, b in itertools.combinations(group.tolist(), 2))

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
