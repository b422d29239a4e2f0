"""The affine operator: a sum of linear maps, one for each source, plus a bias."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.rounding import TINY, Reals, Rounding, gamma, lower_or_unknown
from relucid.core.tensors import DeviceConstant, is_tensor, namespace
from relucid.ops.exact_maps import ExactMap
from relucid.ops.maps import LinearMap, Sparse
from relucid.ops.operator import Interval, LinearBounds, Operator, Outcome, Place, RulesByKind

if TYPE_CHECKING:
    from relucid.ops.product import Product

# Zero is on a dynamic quantizer's grid, so a value moves by at most its own size, times this for float32's division.
_ROUNDED_TO_ZERO = 1 + 2.0**-10
_MANY_TERMS = 32  # as in the margins of a claim about every step of a loop


@dataclass(frozen=True, eq=False)
class Term:
    """A linear map, and the real numbers of which its float64 weights are the rounding."""

    map: LinearMap
    weights: Reals

    @staticmethod
    def diagonal(weights: Reals) -> Term:
        """The term that multiplies each element by its own weight."""
        positions = np.arange(len(weights.value))
        return Term(Sparse(weights.value, positions, positions, len(positions), len(positions)), weights)

    def with_weights(self, weights: Reals) -> Term:
        return Term(self.map.with_weights(weights.value), weights)

    @cached_property
    def absolute(self) -> LinearMap:
        return self.map.with_weights(np.abs(self.weights.value))

    @cached_property
    def uncertainty(self) -> LinearMap | None:
        return None if self.weights.error is None else self.map.with_weights(self.weights.error)

    @cached_property
    def _exact(self) -> ExactMap | LinearMap:
        return ExactMap.of(self.map, self.weights.exact)

    @cached_property
    def _single(self) -> LinearMap:
        return self.map.with_weights(self.weights.value.astype(np.float32))

    def suited_to(self, vectors: Array) -> ExactMap | LinearMap:
        if vectors.dtype == object:
            return self._exact
        return self._single if vectors.dtype == np.float32 else self.map


@dataclass(frozen=True, eq=False)
class Affine(Operator):
    terms: tuple[Term, ...]
    bias: Reals
    only_moves: bool = False  # it copies elements, so a runtime executes it without rounding
    execution: Rounding = field(default_factory=Rounding)  # none, over the reals
    hidden_roundings: int = 0  # that a runtime makes in the operator which this node ends
    is_dynamic_quantizer: bool = False  # its step depends on the input, so it is known only by its error
    half_step: float = 0.0  # the part of `execution.underflow` that is the rounding of a DynamicQuantizeLinear

    @property
    def scaling_degree(self) -> int:
        return 1

    @property
    def has_one_result(self) -> bool:
        return self.execution == Rounding()

    @property
    def may_wrap(self) -> bool:
        """Whether it copies integers that must fit in their type. That limit holds over the reals too."""
        return self.only_moves and self.execution.largest < np.inf

    def over_the_reals(self) -> Affine:
        if self.may_wrap:
            return self
        terms = (
            term if term.weights.own_error is None else Term(term.map, term.weights.over_the_reals())
            for term in self.terms
        )
        return replace(self, terms=tuple(terms), bias=self.bias.over_the_reals(), execution=Rounding())

    @property
    def as_affine(self) -> Affine:
        return self

    @property
    def spelt_product(self) -> Product | None:
        """The product of its last two sources, if it is a difference of squares that equals that."""
        return None

    def by_kind(self, rules: RulesByKind[Place, Outcome], place: Place) -> Outcome:
        return rules.affine(place, self)

    def output_shape(self, *sources: Shape) -> Shape:
        return (self.size,)

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return self.transpose(on_output)

    @property
    def column_cost(self) -> int:
        return max(term.map.column_cost for term in self.terms)

    @property
    def size(self) -> int:
        return len(self.bias.value)

    @cached_property
    def longest_sum(self) -> int:
        return sum(term.map.longest_sum for term in self.terms)

    @cached_property
    def fan_in(self) -> int:
        return sum(term.map.fan_in for term in self.terms)

    @cached_property
    def is_plain_copy(self) -> bool:
        """Whether each output is some element of its only source, but for a runtime's error."""
        (term, *others), bias = self.terms, self.bias
        if others or bias.value.any() or bias.error is not None or term.weights.error is not None:
            return False
        rows, _, weights = term.map.entries()
        is_listed = term.weights.value.shape == rows.shape
        return is_listed and np.array_equal(rows, np.arange(self.size)) and bool((weights == 1).all())

    @property
    def copies_in_place(self) -> bool:
        """Whether each output is the same element of that source."""
        return self.is_plain_copy and self.terms[0].map.is_diagonal

    def only_term_of(self, element: int) -> tuple[int, int, float] | None:
        """If an element depends on one scalar alone, by a weight of a certain sign: its term, its place, the weight."""
        found = []
        for number, term in enumerate(self.terms):
            _, places, weights = term.map.entries_of(np.array([element]))
            is_used = weights != 0
            if term.uncertainty is not None:
                _, doubtful, errors = term.uncertainty.entries_of(np.array([element]))
                if not set(doubtful[errors > 0]) <= set(places[np.abs(weights) > errors.max(initial=0)]):
                    return None
            found += [(number, *each) for each in zip(places[is_used].tolist(), weights[is_used].tolist(), strict=True)]
        return found[0] if len(found) == 1 else None

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        """Rounding a sum of terms that are not negative cannot make it so. An absolute error can."""
        if not has_no_negative_source or self.execution.absolute:
            return False
        constants = [self.bias, *(term.weights for term in self.terms)]
        return all((each.value >= each.radius).all() for each in constants)

    @cached_property
    def _bias(self) -> DeviceConstant:
        return DeviceConstant(self.bias.value)

    def bias_like(self, vectors: Array) -> Array:
        if is_tensor(vectors):
            return self._bias.like(vectors)
        return self.bias.exact if vectors.dtype == object else self.bias.value.astype(vectors.dtype, copy=False)

    @cached_property
    def _merged(self) -> Term | None:
        """Many sparse terms as one, of the sources end to end. Apart, each would make an array of all the outputs."""
        maps = [term.map for term in self.terms if isinstance(term.map, Sparse)]
        if len(maps) < max(len(self.terms), _MANY_TERMS):
            return None
        starts, weights = (
            np.cumsum([0, *(each.inputs for each in maps)]),
            Reals.concatenate([term.weights for term in self.terms]),
        )
        columns = np.concatenate([start + each.columns for start, each in zip(starts, maps, strict=False)])
        rows = np.concatenate([each.rows for each in maps])
        return Term(Sparse(weights.value, rows, columns, self.size, int(starts[-1])), weights)

    def _terms_with(self, sources: Sequence[Array]) -> Iterable[tuple[Term, Array]]:
        if self._merged:
            return [(self._merged, namespace(sources[0]).concatenate(list(sources)))]
        return zip(self.terms, sources, strict=True)

    def linear(self, *sources: Array) -> Array:
        """The operator without its bias."""
        first, *others = (term.suited_to(x).apply(x) for term, x in self._terms_with(sources))
        return sum(others, first)

    def evaluate(self, *sources: Array) -> Array:
        return self.linear(*sources) + self.bias_like(sources[0])[:, None]

    def transpose(self, coefficients: Array) -> list[Array]:
        """Coefficients on the output, as coefficients on each source."""
        if self._merged:
            whole = self._merged.suited_to(coefficients).apply_transpose(coefficients)
            ends = itertools.accumulate((term.map.shape[1] for term in self.terms), initial=0)
            return [whole[start:end] for start, end in itertools.pairwise(ends)]
        return [term.suited_to(coefficients).apply_transpose(coefficients) for term in self.terms]

    def spread(self, radii: Sequence[Floats]) -> Floats:
        """|W| r: how far the output moves when the sources move by `radii`."""
        first, *others = (term.absolute.apply(radius) for term, radius in self._terms_with(radii))
        return sum(others, first)

    def weight_error(self, magnitudes: Sequence[Floats]) -> Floats | float:
        """How far the rounding of the weights can move the output, for sources of these magnitudes."""
        maps = ((term.uncertainty, size) for term, size in self._terms_with(magnitudes))
        return sum(errors.apply(size) for errors, size in maps if errors is not None)

    def noise(self, magnitudes: Sequence[Floats], own_rounding: float) -> Floats:
        """The error term: inexact constants, plus our rounding and the runtime's on all that is summed."""
        return self.noise_of_batch([magnitude[:, None] for magnitude in magnitudes], own_rounding)[:, 0]

    def noise_of_batch(self, columns: Sequence[Floats], own_rounding: float) -> Floats:
        """`noise` in each of several boxes, for magnitudes as [element, box]."""
        summed = self.spread(columns) + np.abs(self.bias.value)[:, None]
        inexact = self.weight_error(columns) + self.bias.radius[:, None]
        relative = own_rounding + self.execution.relative * (1 + own_rounding)
        noise = relative * summed + (1 + relative) * inexact + self.execution.absolute + TINY
        if self.execution.underflow:
            lost = self.execution.underflow * reduce(np.maximum, (column.max(axis=0) for column in columns))
            noise += np.minimum(lost, _ROUNDED_TO_ZERO * summed) if self.is_dynamic_quantizer else lost
        return np.where(summed + noise < self.execution.largest, noise, np.inf)

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        assert noise is not None
        return self.interval(sources, noise)

    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        assert noise is not None
        return LinearBounds(AffineStep(self, noise), noise)

    def interval(self, boxes: Sequence[tuple[Floats, Floats]], noise: Floats) -> tuple[Floats, Floats]:
        """For one box of each source, or for a batch of them."""
        shape = (self.size, *boxes[0][0].shape[1:])
        centre = self.evaluate(*((low / 2 + high / 2).reshape(len(low), -1) for low, high in boxes)).reshape(shape)
        radius = self.spread([(high / 2 - low / 2 + TINY).reshape(len(low), -1) for low, high in boxes])
        radius = ((radius + noise[:, None]) * (1 + gamma(0))).reshape(shape)
        return lower_or_unknown(centre - radius), -lower_or_unknown(-centre - radius)


@dataclass(eq=False)
class AffineStep:
    op: Affine
    noise: Floats

    @property
    def plain(self) -> AffineStep:
        """A step that its `op` and `noise` describe in full, for a pass that reads those and never calls `pull`."""
        return self

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        return self.op.transpose(coefficients), self.op.bias.value @ coefficients - self.noise @ abs(coefficients)


class Selection(Affine):
    """A copy of some elements of one node. Its intervals are just theirs, so a value that is at a jump stays there."""

    @cached_property
    def _picks(self) -> Indices | None:
        """The position that each element copies. None if a rewriting has made the operator more than a copy."""
        return self.terms[0].map.entries()[1] if self.has_one_result and self.is_plain_copy else None

    def interval(self, boxes: Sequence[tuple[Floats, Floats]], noise: Floats) -> tuple[Floats, Floats]:
        if self._picks is None:
            return super().interval(boxes, noise)
        return boxes[0][0][self._picks], boxes[0][1][self._picks]
