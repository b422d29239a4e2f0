"""Batches of subproblems, and what bounding one gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from relucid.bounding.device import Batch
from relucid.core.arrays import Array, Floats, Indices, Mask


@dataclass(frozen=True, eq=False)
class Subproblems:
    """Parts of a search, one in each row of every array."""

    states: Array  # which phases are left
    parameters: Array  # the slopes and multipliers to start from
    weights: Array  # on the elements of the last layer
    share: Floats  # of the whole search
    bound: Floats  # proved, on the weighted sum of the last layer
    choices: Indices  # the units most worth splitting, best first; -1 where there are no more
    hints: Array  # for each choice, the argument near which to cut an activation, or a maximum's leading candidate

    def __len__(self) -> int:
        return len(self.share)

    @property
    def arrays(self) -> list[Array]:
        return [getattr(self, each.name) for each in fields(self)]

    def take(self, rows: Indices | Mask | slice) -> Subproblems:
        return Subproblems(*(array[rows] for array in self.arrays))

    @staticmethod
    def concatenate(parts: Sequence[Subproblems]) -> Subproblems:
        return Subproblems(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))


class Pull(NamedTuple):
    """One layer's part in a proof. Each is [unit or argument, subproblem], and may have further columns."""

    on_outputs: Batch  # coefficients
    on_arguments: Batch
    constants: Batch


class Evidence(NamedTuple):
    """Why some subproblems have their bounds, for a certificate. Each array has a row for each."""

    states: Array
    needed: Array  # each state, without the splits that its bound can do without
    multipliers: Floats | None  # None where a conflict has cut it off: `needed` is then that conflict


class Improved(NamedTuple):
    subproblems: Subproblems
    point: Floats  # an input at which the worst one's relaxation is least
    proved: Floats  # by these very parameters, without what each had from its parent
    pulls: dict[int, Pull]  # of that proof, by the layer's number

    @staticmethod
    def concatenate(parts: Sequence[Improved]) -> Improved:
        """For parts whose `pulls` are NumPy arrays with no further columns."""
        pulls = {
            number: Pull(*map(np.hstack, zip(*(part.pulls[number] for part in parts), strict=True)))
            for number in parts[0].pulls
        }
        worst = min(parts, key=lambda part: part.subproblems.bound.min())
        subproblems = Subproblems.concatenate([part.subproblems for part in parts])
        return Improved(subproblems, worst.point, np.concatenate([part.proved for part in parts]), pulls)
