"""The inputs that a reduction learns from and is judged on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.errors import InputError
from relucid.formats.samples import Samples
from relucid.graph.graph import Graph
from relucid.graph.normalisation import Normalisation
from relucid.reduction.methods import Settings

Boxes: TypeAlias = Sequence[tuple[Floats, Floats]]

_HELD_OUT = 5  # one sample in so many
_SAMPLED = 2**16, 10_000  # from a region, for training and for testing
_MOST_SAMPLED_VALUES = 2**23
_STATISTICS_SAMPLES = 64, 4096
_STATISTICS_VALUES = 2**25


def rows_of(samples: Samples, chosen: Indices) -> Array:
    """Inputs as a float32 network takes them, one a row."""
    return samples.input(chosen).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Data:
    training: Samples
    test: Samples

    def __post_init__(self) -> None:
        for part in (self.training, self.test):
            largest = np.abs([float(part.values.min()), float(part.values.max())]).max()
            if not float(largest) / part.divisor < float(np.finfo(np.float32).max):
                raise InputError("an input is NaN, infinite or beyond the range of float32")

    @staticmethod
    def of(training: Samples, test: Samples | None, hold_out: bool = True) -> Data:
        """With no test set, a fifth of the samples is set aside as one. Which, does not depend on a seed."""
        count = len(training.values)
        if test is not None or not hold_out or count < _HELD_OUT:
            return Data(training, test or training)
        order = np.random.default_rng(0).permutation(count)
        return Data(
            training.take(np.sort(order[count // _HELD_OUT :])), training.take(np.sort(order[: count // _HELD_OUT]))
        )

    def normalised(self, normalisation: Normalisation) -> Data:
        """As the model itself takes them."""

        def converted(part: Samples) -> Samples:
            return Samples(normalisation(rows_of(part, np.arange(len(part.values)))), part.labels)

        if normalisation.changes_nothing:
            return self
        test = converted(self.test)
        return Data(test if self.training is self.test else converted(self.training), test)

    @staticmethod
    def sampled(boxes: Boxes) -> Data:
        generator, (lows, highs) = np.random.default_rng(0), np.array(boxes).transpose(1, 0, 2)

        def draw(count: int) -> Samples:
            chosen = generator.integers(len(boxes), size=min(count, _MOST_SAMPLED_VALUES // lows.shape[1] + 1))
            shares = generator.random((len(chosen), lows.shape[1]))
            return Samples((1 - shares) * lows[chosen] + shares * highs[chosen], None)

        return Data(*map(draw, _SAMPLED))


@dataclass(frozen=True, eq=False)
class ReductionInputs:
    """What a method may draw on."""

    original: Graph
    training: Samples | None
    boxes: Boxes
    settings: Settings
    generator: np.random.Generator
    on_progress: Callable[[float], None]
    lowest_wins: bool

    @property
    def input_range(self) -> tuple[float, float]:
        """The least and the greatest value in the training inputs."""
        assert self.training is not None
        values = self.training.values
        low, high = replace(self.training, values=np.array([[values.min(), values.max()]])).input(0)
        return float(low), float(high)

    def observe(self, graph: Graph) -> dict[int, Array]:
        """Every node's values on as many training inputs as fit in a modest memory. With no data, on zeros."""
        if self.training is None:
            return graph.evaluate(np.zeros((graph.input_size, 1), np.float32))
        count = np.clip(_STATISTICS_VALUES // (sum(graph.sizes.values()) + graph.column_cost), *_STATISTICS_SAMPLES)
        chosen = self.generator.permutation(len(self.training.values))[:count]
        return graph.evaluate(np.ascontiguousarray(rows_of(self.training, chosen).T))
