"""The normalisation (x - mean) / std that a model expects its caller to have applied."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import Reals
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Network
from relucid.graph.rewriting import rewritten, with_replays_between
from relucid.ops.affine import Affine, Term


@dataclass(frozen=True, eq=False)
class Normalisation:
    """`mean` and `std` are [input]. Each float stands for its shortest decimal, and every `std` is above 0."""

    mean: Floats
    std: Floats

    @staticmethod
    def none(size: int) -> Normalisation:
        return Normalisation(np.zeros(size), np.ones(size))

    @cached_property
    def changes_nothing(self) -> bool:
        return bool((self.mean == 0).all() and (self.std == 1).all())

    def __call__(self, inputs: Array) -> Array:
        """For inputs as [..., input], computed in their own float type."""
        if self.changes_nothing:
            return inputs
        with np.errstate(all="ignore"):
            return (inputs - self.mean.astype(inputs.dtype)) / self.std.astype(inputs.dtype)

    def widest(self, radius: float) -> float:
        """The largest that a radius around an input becomes."""
        return radius / float(self.std.min())

    def before(self, network: Network) -> Network:
        """The network on inputs that are not normalised yet.

        The subtraction and the division are nodes like any other, so a proof about an execution covers their rounding.
        A replay normalises in the input's type, and then runs the model as it is.
        """
        return network if self.changes_nothing else network.changed(self._before_graph)

    def _before_graph(self, network: Network) -> Network:
        shifts, factors = [-mean for mean in _decimals(self.mean)], [1 / std for std in _decimals(self.std)]

        def normalised(builder: GraphBuilder) -> int:
            centred = _elementwise(builder, INPUT, Reals.of(np.ones(len(shifts))), Reals.rounded(shifts))
            return _elementwise(builder, centred, Reals.rounded(factors), Reals.of(np.zeros(len(factors))))

        return with_replays_between(rewritten(network, prefix=normalised), before=self)


def _decimals(values: Floats) -> list[Fraction]:
    known = {value: Fraction(repr(value)) for value in set(values.tolist())}
    return [known[value] for value in values.tolist()]


def _elementwise(builder: GraphBuilder, source: int, weights: Reals, bias: Reals) -> int:
    return builder.add(Affine((Term.diagonal(weights),), bias), source, shape=builder.shapes[source])
