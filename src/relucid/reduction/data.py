"""The inputs that a reduction learns from and is judged on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.errors import InputError
from relucid.formats.samples import Samples
from relucid.graph.graph import INPUT, Graph
from relucid.graph.normalisation import Normalisation
from relucid.reduction.draft import Draft
from relucid.reduction.methods import Settings

Boxes: TypeAlias = Sequence[tuple[Floats, Floats]]

_HELD_OUT = 5  # one sample in so many
_SAMPLED = 2**16, 10_000  # from a region, for training and for testing
_MOST_SAMPLED_VALUES = 2**23
_STATISTICS_SAMPLES = 32, 4096
_STATISTICS_VALUES = 2**24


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
        """With `hold_out` and no test set, a fifth of the samples becomes one. It is the same fifth for every seed."""
        count = len(training.values)
        if test is not None or not hold_out or count < _HELD_OUT:
            return Data(training, test or training)
        order = np.random.default_rng(0).permutation(count)
        return Data(
            training.take(np.sort(order[count // _HELD_OUT :])), training.take(np.sort(order[: count // _HELD_OUT]))
        )

    def normalised(self, normalisation: Normalisation) -> Data:
        """The samples as the model itself takes them."""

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


@dataclass
class Stability:
    """How `stabilize` has trained so far, which `quantize` then goes on with."""

    weight: float = 0.0  # of the worst case
    size: float = 0.0  # of the boxes, as a share of the full one


@dataclass(frozen=True, eq=False)
class ReductionInputs:
    """What a method may draw on."""

    source: Draft  # the original
    training: Samples | None
    boxes: Boxes
    settings: Settings
    generator: np.random.Generator
    on_progress: Callable[[float], None]
    lowest_wins: bool
    test: Samples | None  # only to keep `least_accuracy`
    stability: Stability

    @property
    def input_range(self) -> tuple[float, float]:
        """The least and the greatest value in the training inputs."""
        assert self.training is not None
        values = self.training.values
        low, high = replace(self.training, values=np.array([[values.min(), values.max()]])).input(0)
        return float(low), float(high)

    def sample(self, graph: Graph) -> Array:
        """[input, sample]: as many training inputs as a graph's size allows. With no data, noise from 0 to 1."""
        count = int(np.clip(2 * _columns_in_memory(graph), *_STATISTICS_SAMPLES))
        if self.training is None:
            noise = np.random.default_rng(0).random((graph.input_size + 1, count), np.float32)
            return noise[1:] * noise[0]
        chosen = self.generator.permutation(len(self.training.values))[:count]
        return np.ascontiguousarray(rows_of(self.training, chosen).T)

    def batches(self, graph: Graph) -> Iterator[dict[int, Array]]:
        """Every node's values on a `sample`, in parts that fit in a modest memory."""
        inputs, step = self.sample(graph), _columns_in_memory(graph)
        for start in range(0, inputs.shape[1], step):
            yield graph.evaluate(np.ascontiguousarray(inputs[:, start : start + step]))

    def means(self, graph: Graph) -> dict[int, Floats]:
        """The mean of every node's values on a `sample`. With no data, its values at the zero input."""
        batches = self.batches(graph)
        if self.training is None:
            batches = iter([graph.evaluate(np.zeros((graph.input_size, 1), np.float32))])
        sums = {node: np.zeros(size) for node, size in graph.sizes.items()}
        count = 0
        for values in batches:
            count += values[INPUT].shape[1]
            for node, total in sums.items():
                total += values[node].sum(axis=1, dtype=float)
        return {node: total / count for node, total in sums.items()}


def _columns_in_memory(graph: Graph) -> int:
    return max(_STATISTICS_VALUES // (sum(graph.sizes.values()) + graph.column_cost), 1)
