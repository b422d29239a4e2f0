"""Noise in one small rectangle of a picture, wherever that is."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.result import Witness
from relucid.spec.classifier import Neighbourhood
from relucid.spec.formula import Property
from relucid.spec.regions import Cover, Region


def _halves(starts: range) -> list[range]:
    middle = len(starts) // 2
    return [starts[:middle], starts[middle:]] if middle else [starts]


@dataclass(frozen=True, eq=False)
class Patch(Neighbourhood):
    """The neighbourhood's inputs that differ from its centre only within some `height` x `width` pixels."""

    layout: Indices  # [row, column, channel]: the position of each value in the input
    height: int
    width: int

    def size_for(self, epsilon: Fraction | None) -> Fraction:
        return Fraction(self.reach) if epsilon is None else epsilon

    @property
    def free_count(self) -> int:
        return self.height * self.width * self.layout.shape[2]

    def extent(self, size: str) -> str:
        patch = f"with a {self.height} x {self.width} patch"
        return patch if float(size) >= float(f"{self.reach:g}") else f"{patch} of noise within {size}"

    def place(self, distance: str) -> str:
        return f"with a patch at distance {distance}"

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        box = self.box(radius)

        def placed(tops: range, lefts: range) -> Region:
            """The patches whose top left pixel is in these rows and columns."""
            is_under = np.zeros(len(self.centre), bool)
            is_under[self.layout[tops[0] : tops[-1] + self.height, lefts[0] : lefts[-1] + self.width]] = True
            region = self.region_of(is_under & self.may_change, box, radius, unwanted)
            if len(tops) == len(lefts) == 1 or not region.box.is_free.any():
                return region

            def quarters() -> list[Region]:
                return [placed(*each) for each in itertools.product(_halves(tops), _halves(lefts))]

            return replace(region, cover=Cover(quarters, len(tops) * len(lefts), self.centre))

        rows, columns, _ = self.layout.shape
        return placed(range(rows - self.height + 1), range(columns - self.width + 1))

    def explained(self, witness: Witness) -> Witness:
        rows, columns, _ = np.nonzero((witness.inputs.ravel() != self.centre)[self.layout])
        if not len(rows):
            return witness
        top = min(int(rows.min()), self.layout.shape[0] - self.height)
        left = min(int(columns.min()), self.layout.shape[1] - self.width)
        return replace(witness, changes={"patch_row": top, "patch_column": left})
