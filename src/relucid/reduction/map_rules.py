"""What the reductions do with each kind of linear map. `rules_of` is the only place where they tell the kinds apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from relucid.core.arrays import Array, Floats, Mask
from relucid.formats.writers.layout import convolution_shapes
from relucid.ops.maps import Convolution, Dense, LinearMap


@dataclass(frozen=True)
class MatrixForm:
    """A map that applies one matrix, to its source or to each patch of it."""

    matrix: Floats  # [output channel, term]
    patches: Callable[[Array], Array]  # from the source's [element, batch] to [term, patch and batch]


@dataclass(frozen=True)
class MapRules:
    """As it stands, for a map that only moves, scales, adds up or averages elements."""

    linear: LinearMap
    is_learnt: ClassVar[bool] = False  # it holds a layer's weights
    is_dense: ClassVar[bool] = False

    @property
    def as_matrix(self) -> MatrixForm | None:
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


_RULES: dict[type, Callable[[Any], MapRules]] = {Dense: _DenseRules, Convolution: _ConvolutionRules}


def rules_of(linear: LinearMap) -> MapRules:
    return _RULES.get(type(linear), MapRules)(linear)
