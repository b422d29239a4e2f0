"""What the reductions do with each kind of linear map. `rules_of` is the only place where they tell the kinds apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.formats.writers.layout import convolution_shapes
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse

NO_ORIGIN = -1


@dataclass(frozen=True, eq=False)
class Scattered(Sparse):
    """Entries that are copies of the weights of `ScatteredLayers`."""

    origins: Indices  # the number of the weight that each entry is, or `NO_ORIGIN`


@dataclass(frozen=True)
class MatrixForm:
    """A map that applies one matrix, to its source or to each patch of it."""

    matrix: Floats  # [output channel, term]
    patches: Callable[[Array], Array]  # from the source's [element, batch] to [term, patch and batch]


@dataclass(frozen=True)
class MapRules:
    """The rules for a map that only moves, scales, adds up or averages elements. Subclasses have those for layers."""

    linear: LinearMap
    is_learnt: ClassVar[bool] = False  # it holds a layer's weights
    is_dense: ClassVar[bool] = False

    @property
    def as_matrix(self) -> MatrixForm | None:
        return None

    @property
    def origins(self) -> Indices | None:
        """For a `Scattered` map, the number of the model's weight that each entry is."""
        return None

    @property
    def output_channels(self) -> int:
        return self.linear.shape[0]

    def weights_on(self, elements: Mask) -> Mask:
        """For a learnt map, the weights that read nothing but these elements. It broadcasts against the weights."""
        return elements[None]


@dataclass(frozen=True)
class _DenseRules(MapRules):
    is_learnt = is_dense = True

    @property
    def as_matrix(self) -> MatrixForm:
        return MatrixForm(self.linear.weights, lambda x: x)


@dataclass(frozen=True)
class _ConvolutionRules(MapRules):
    linear: Convolution

    is_learnt = True

    @property
    def as_matrix(self) -> MatrixForm | None:
        if len(self.linear.weights) > 1 or self.linear.transposed:
            return None
        return MatrixForm(self.linear.weights.reshape(self.output_channels, -1), self._patches)

    def _patches(self, x: Array) -> Array:
        windows = self.linear.windows
        return windows.unfold(x.reshape(-1, *windows.image, x.shape[1])).reshape(self.linear.weights[0, 0].size, -1)

    @property
    def output_channels(self) -> int:
        return convolution_shapes(self.linear)[0][0]

    def weights_on(self, elements: Mask) -> Mask:
        groups, channels = len(self.linear.weights), convolution_shapes(self.linear)[1][0]
        shape = (groups, -1, 1, 1) if self.linear.transposed else (groups, 1, -1, 1)
        return elements.reshape(channels, -1).min(axis=1).reshape(shape)


@dataclass(frozen=True)
class _ScatteredRules(MapRules):
    linear: Scattered

    @property
    def origins(self) -> Indices:
        return self.linear.origins


_RULES: dict[type, Callable[[Any], MapRules]] = {
    Dense: _DenseRules,
    Convolution: _ConvolutionRules,
    Scattered: _ScatteredRules,
}


def rules_of(linear: LinearMap) -> MapRules:
    return _RULES.get(type(linear), MapRules)(linear)
