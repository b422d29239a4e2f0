"""The plain bounds on inputs in one query file, held as arrays."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from relucid.core.arrays import Indices
from relucid.spec.ends import Ends

MISSING = -1  # in place of a row


@dataclass(eq=False)
class BoundTable:
    """Each row bounds one input by a decimal. Side 2i is the lower end of input i, and side 2i + 1 is its upper end.

    A reader fills the lists. The arrays are made once, at their first use, and no row may be added after that.
    """

    listed_sides: list[int] = field(default_factory=list)  # [row]
    decimals: list[str] = field(default_factory=list)  # [row]

    @property
    def is_in_use(self) -> bool:
        return "sides" in vars(self) or "numbers" in vars(self)

    @cached_property
    def sides(self) -> Indices:
        return np.array(self.listed_sides, np.intp)

    @cached_property
    def input_count(self) -> int:
        """One more than the greatest input that has a row."""
        return int(self.sides.max()) // 2 + 1

    @cached_property
    def numbers(self) -> Ends:
        """[row]. An image has few different ones, and each is converted once."""
        places = dict(zip(dict.fromkeys(self.decimals), itertools.count()))
        return Ends.of_decimals(list(places)).take(np.fromiter(map(places.__getitem__, self.decimals), np.intp))

    @cached_property
    def _looseness(self) -> Indices:
        """[row]: of two rows on one side, the tighter has the smaller value."""
        ranks = self.numbers.offsets.argsort().argsort()
        return np.where(self.sides % 2, ranks, -ranks)

    def tightest(self, rows: Indices, input_size: int) -> Indices:
        """[side]: the one among `rows` that bounds each side most tightly, or MISSING."""
        chosen, sides = np.full(2 * input_size, MISSING), self.sides[rows]
        chosen[sides] = rows
        if (chosen[sides] != rows).any():
            rows = rows[self._looseness[rows].argsort()]
            sides, firsts = np.unique(self.sides[rows], return_index=True)
            chosen[sides] = rows[firsts]
        return chosen
