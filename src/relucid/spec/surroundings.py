"""What every kind of change to one input has: a set of inputs that grows with a size."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import InputError
from relucid.core.result import Witness
from relucid.graph.network import Network
from relucid.spec.formula import Property
from relucid.spec.regions import Region


def check_in_range(centre: Array, value_range: tuple[Fraction, Fraction]) -> None:
    """The range's ends are rounded to the type of `centre`, as its values were."""
    with np.errstate(over="ignore"):
        least, most = np.array(value_range, dtype=float).astype(centre.dtype)
    if not ((least <= centre) & (centre <= most)).all():
        low, high = map(float, value_range)
        spans = f"from {centre.min():g} to {centre.max():g}, outside the range {low:g} to {high:g}"
        raise InputError(f"the input runs {spans}; set --range (value_range in Python), or --divide-by to scale it")


@dataclass(frozen=True, eq=False)
class Surroundings(ABC):
    """The inputs that some changes can make of `centre`.

    A *point* is an input of the network that `in_front_of` gives. For most kinds, that is the network itself.
    """

    centre: Floats

    def at(self, centre: Floats) -> Self:
        return replace(self, centre=centre)

    def as_stated(self) -> Self:
        """The same inputs, in regions whose boxes no solver has narrowed."""
        return self

    @abstractmethod
    def check(self, centre: Array) -> None:
        """Refuse a centre, in the network's own type, that is no valid input."""

    @abstractmethod
    def size_for(self, epsilon: Fraction | None) -> Fraction:
        """The size that `robust` asks about."""

    @property
    @abstractmethod
    def free_count(self) -> int:
        """At most so many elements of a point can change together."""

    @property
    @abstractmethod
    def reach(self) -> float:
        """A size beyond which there is nothing new."""

    @abstractmethod
    def region(self, radius: Fraction, unwanted: Property) -> Region:
        """The points within this size that have the `unwanted` outputs."""

    @abstractmethod
    def distance(self, point: Sequence[Fraction | float]) -> float:
        """The least size that takes in a point, rounded up."""

    @abstractmethod
    def extent(self, size: str) -> str:
        """Which inputs a size takes in, as words that can follow "an input"."""

    def place(self, distance: str) -> str:
        """Where an input at some distance is, likewise."""
        return self.extent(distance)

    @property
    def everywhere(self) -> str:
        """The extent of the reach."""
        return "that the noise allows"

    @property
    def origin(self) -> Floats:
        """The point that changes nothing."""
        return self.centre

    def on_the_way(self, point: Floats, shares: Floats) -> Floats:
        """[input, share]: points that go these shares of the way from the origin to `point`."""
        return self.origin[:, None] + (point - self.origin)[:, None] * shares

    def in_front_of(self, network: Network) -> Network:
        return network

    def explained(self, witness: Witness) -> Witness:
        """A witness among the points, as an input of the user's network and with what has changed."""
        return witness
