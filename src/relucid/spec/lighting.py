"""Changes of brightness and contrast, as two inputs in front of a network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from relucid.core.arrays import Array, Floats, Mask, Shape
from relucid.core.result import Witness
from relucid.core.rounding import Reals, round_up
from relucid.graph.graph import INPUT, Graph, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.graph.rewriting import renamed, rewrite_into
from relucid.ops.piecewise import PiecewiseLinear
from relucid.spec.box import Box
from relucid.spec.classifier import Neighbourhood
from relucid.spec.ends import Ends
from relucid.spec.formula import ONE, ZERO, Property
from relucid.spec.regions import Region
from relucid.spec.surroundings import Surroundings, check_in_range


@dataclass(frozen=True, eq=False)
class Lighting(Surroundings):
    """The pictures `clip(clip(x + b (high - low) + c (x - mean)) + noise)`, where x is the centre.

    A point is the noise on each pixel, if there is any, and then b and c. At the size s, `|b| <= s brightness` and
    `|c| <= s contrast`, but c is never below -1, which leaves a flat grey.
    """

    value_range: tuple[Fraction, Fraction]
    may_change: Mask
    brightness: Fraction
    contrast: Fraction
    noise: Neighbourhood | None  # around zero
    epsilon: Fraction | None  # the noise's radius at the size 1; with None it has all its reach at every size
    shape: Shape  # of the network's input
    dtype: str  # to which a picture is rounded

    def as_stated(self) -> Self:
        return replace(self, noise=self.noise and self.noise.as_stated())

    def check(self, centre: Array) -> None:
        check_in_range(centre, self.value_range)

    def size_for(self, epsilon: Fraction | None) -> Fraction:
        return ONE

    @property
    def _noise_size(self) -> int:
        return len(self.centre) if self.noise else 0

    @property
    def free_count(self) -> int:
        return 2 + (self.noise.free_count if self.noise else 0)

    @property
    def origin(self) -> Floats:
        return np.zeros(self._noise_size + 2)

    @property
    def reach(self) -> float:
        """Until each amount is 100%. More contrast than that still changes the picture, but is not searched."""
        sizes = [1 / amount for amount in (self.brightness, self.contrast) if amount]
        if self.noise and self.epsilon:
            sizes.append(Fraction(self.noise.reach) / self.epsilon)
        return round_up(max(sizes, default=ONE))

    def region(self, radius: Fraction, unwanted: Property) -> Region:
        brightness, contrast = radius * self.brightness, radius * self.contrast
        low, high = Ends.of_fractions([-brightness, max(-contrast, -ONE)]), Ends.of_fractions([brightness, contrast])
        if self.noise is None:
            return Region(Box(low, high), unwanted, asks_for_the_winner=True)

        def lit(region: Region) -> Region:
            region = replace(region, box=Box(region.box.low.followed_by(low), region.box.high.followed_by(high)))
            return replace(region, cover=region.cover and replace(region.cover.changed(lit), anchor=self.origin))

        noise_radius = Fraction(self.noise.reach) if self.epsilon is None else radius * self.epsilon
        return lit(self.noise.region(noise_radius, unwanted))

    def distance(self, point: Sequence[Fraction | float]) -> float:
        amounts = zip(point[-2:], (self.brightness, self.contrast), strict=True)
        sizes = [abs(Fraction(change)) / amount for change, amount in amounts if amount]
        if self.noise and self.epsilon:
            sizes.append(Fraction(self.noise.distance(point[:-2])) / self.epsilon)
        return round_up(max(sizes, default=ZERO))

    def extent(self, size: str) -> str:
        amounts = {"brightness": self.brightness, "contrast": self.contrast}
        parts = [f"{float(size) * 100 * amount:.12g}% in {name}" for name, amount in amounts.items() if amount]
        words = f"within {' and '.join(parts or ['0% in brightness'])}"
        if self.noise is None:
            return words
        radius = self.noise.reach if self.epsilon is None else float(size) * self.epsilon
        return f"{words}, and then {self.noise.extent(f'{radius:g}')},"

    @property
    def everywhere(self) -> str:
        return self.extent(f"{self.reach:g}")

    @cached_property
    def _pictures(self) -> Graph:
        """From a point to its picture.

        Pixels of one value share a unit. The relaxation of its clip then errs alike in all, and most of that cancels.
        """
        (least, most), noise_size = self.value_range, self._noise_size
        clip = PiecewiseLinear.clip(*np.array([least, most], dtype=float).astype(self.dtype).tolist())
        builder, lit = GraphBuilder((noise_size + 2,)), np.flatnonzero(self.may_change)
        values, value_of_pixel = np.unique(self.centre[lit], return_inverse=True)
        count = len(values)
        shifts = Reals.rounded([most - least]).rearranged(lambda width: width.repeat(count))
        slopes = Reals.of(values) + Reals.of(np.full(count, -self.centre.mean()))
        changes = Elements(np.full(2 * count, INPUT), noise_size + np.arange(2).repeat(count))
        weights = Reals.concatenate([shifts, slopes])
        op, sources = changes.combine(np.tile(np.arange(count), 2), weights, Reals.of(values), builder.sizes)
        levels = builder.add(clip, builder.add(op, *sources))
        pixels, unlit = Elements(np.full(len(lit), levels), value_of_pixel), np.where(self.may_change, 0, self.centre)
        if self.noise is None:
            pixels.gather(builder, lit, Reals.of(unlit), self.shape)
            return builder.build()
        both = Elements.concatenate([pixels, Elements.of_node(INPUT, noise_size)])
        rows = np.append(lit, np.arange(noise_size))
        op, sources = both.combine(rows, Reals.of(np.ones(len(rows))), Reals.of(unlit), builder.sizes)
        builder.add(clip, builder.add(op, *sources, shape=self.shape))
        return builder.build()

    def _picture(self, point: Array) -> Array:
        """In the number type of `point`."""
        return self._pictures.evaluate(point[:, None])[self._pictures.last][:, 0]

    def _as_fed(self, point: Array) -> Array:
        return self._picture(point.astype(float)).astype(self.dtype)

    def in_front_of(self, network: Network) -> Network:
        """`network` must allow for the rounding of its inputs, if its bounds are to cover a runtime."""
        return network.changed(self._in_front_of_graph)

    def _in_front_of_graph(self, network: Network) -> Network:
        def on_points(replay: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda point: replay(self._as_fed(point))

        builder = GraphBuilder(self._pictures.input_shape)
        picture = rewrite_into(builder, self._pictures)[self._pictures.last]
        new_ids = rewrite_into(builder, network.graph, new_input=int(picture))
        variables = {name: renamed(each, new_ids) for name, each in network.variables.items()}
        return replace(
            network,
            graph=builder.build(),
            variables=variables | {"X": Elements.of_node(INPUT, len(self.origin))},
            input_shape=self._pictures.input_shape,
            replay=network.replay and on_points(network.replay),
            replay_as_written=network.replay_as_written and on_points(network.replay_as_written),
        )

    def explained(self, witness: Witness) -> Witness:
        point = witness.inputs.ravel()
        changes = {"brightness": float(str(point[-2] + 0)), "contrast": float(str(point[-1] + 0))}
        if self.noise:
            changes |= self.noise.explained(replace(witness, inputs=point[:-2])).changes
        if witness.exact_inputs:
            exact = self._picture(np.array(witness.exact_inputs, dtype=object))
            witness = replace(witness, inputs=exact.astype(float), exact_inputs=tuple(map(Fraction, exact)))
        else:
            witness = replace(witness, inputs=self._as_fed(point))
        return replace(witness, inputs=witness.inputs.reshape(self.shape), changes=changes)
