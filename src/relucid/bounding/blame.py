"""Which splits would shrink each generator of a zonotope. It guides a search, and no bound rests on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relucid.bounding.dense_zonotope import DenseZonotope
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY


class Suspect(NamedTuple):
    """An element whose interval can be split."""

    node: int
    element: int


@dataclass(frozen=True, eq=False)
class Blame:
    """For each generator and each ball, the share of its size that goes if a suspect's interval shrinks to a point.

    A relaxation's gap grows with the width of its argument, so blame passes from early generators to later ones.
    `generators` is [generator, suspect], and `balls` is [ball, suspect].
    """

    suspects: tuple[Suspect, ...]
    generators: Floats
    balls: Floats

    @staticmethod
    def none() -> Blame:
        return Blame((), np.zeros((0, 0)), np.zeros((0, 0)))

    def of_radii(self, zonotope: DenseZonotope) -> Floats:
        """[element, suspect]: how much of each element's radius is due to each suspect."""
        by_generators, by_balls = zonotope.reaches
        return by_generators @ self.generators[: by_generators.shape[1]] + by_balls @ self.balls[: by_balls.shape[1]]

    def shares(self, zonotope: DenseZonotope) -> Floats:
        """The same, as shares of those radii."""
        return self.of_radii(zonotope) / (zonotope.radius[:, None] + TINY)

    def with_suspects(self, node: int, elements: Indices) -> Blame:
        more = (0, 0), (0, len(elements))
        suspects = (*self.suspects, *(Suspect(node, element) for element in elements.tolist()))
        return Blame(suspects, np.pad(self.generators, more), np.pad(self.balls, more))

    def with_generators(self, shares: Floats) -> Blame:
        return Blame(self.suspects, np.vstack([self.generators, shares]), self.balls)

    def with_balls(self, shares: Floats) -> Blame:
        return Blame(self.suspects, self.generators, np.vstack([self.balls, shares]))
