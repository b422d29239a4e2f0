"""What every operator can do, and the four kinds that the engines tell apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask, Shape
from relucid.core.rounding import Rounding

if TYPE_CHECKING:
    from relucid.ops.activation import Activation
    from relucid.ops.affine import Affine
    from relucid.ops.coupled import Coupled
    from relucid.ops.dynamic_quantizer import DynamicQuantizer
    from relucid.ops.jumps import Indicator
    from relucid.ops.lookup import Lookup
    from relucid.ops.maximum import Maximum
    from relucid.ops.piecewise import Piecewise
    from relucid.ops.product import Product
    from relucid.ops.staircase import Staircase

Interval: TypeAlias = tuple[Floats, Floats]  # the least and the greatest value of each element
Place = TypeVar("Place", contravariant=True)
Outcome = TypeVar("Outcome", covariant=True)


def magnitude(interval: Interval) -> Floats:
    return np.maximum(np.abs(interval[0]), np.abs(interval[1]))


class BackwardStep(Protocol):
    """One operator's part in back-substitution (CROWN)."""

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        """Coefficients on the sources and a constant, whose sum is a lower bound on `coefficients` times the output.

        Coefficients are [element, batch].
        """


class LinearBounds(NamedTuple):
    """An operator between linear bounds, on some intervals of its sources."""

    step: BackwardStep
    noise: Floats  # the error term that the step allows for, in each element
    phases: Mask | None = None  # [unit, phase]: those that are possible, if the operator has phases


def open_units(phases: Mask) -> Indices:
    """The units that have more than one phase left."""
    return np.flatnonzero(phases.sum(axis=1) > 1)


class RulesByKind(Protocol[Place, Outcome]):
    """One method's rule for each kind of operator. A new operator is of one of these kinds, and needs no new rule."""

    def affine(self, place: Place, op: Affine, /) -> Outcome: ...

    def activation(self, place: Place, op: Activation, /) -> Outcome: ...

    def maximum(self, place: Place, op: Maximum, /) -> Outcome: ...

    def coupled(self, place: Place, op: Coupled, /) -> Outcome: ...


class Operator(ABC):
    """A function of one or more tensors. It takes each as [element, batch], with the elements in row-major order.

    It evaluates in the number type of its arguments: float32, float64, or Fractions where its values are rational.
    """

    is_piecewise_linear: ClassVar[bool] = True
    is_continuous: ClassVar[bool] = True
    gives_integers: ClassVar[bool] = False  # on any sources, and in any arithmetic
    runtime_leak: ClassVar[float] = 0.0  # beyond `runtime_error`, a runtime may be off by this share of the argument

    @abstractmethod
    def evaluate(self, *sources: Any, **_: Any) -> Array: ...

    @abstractmethod
    def output_shape(self, *sources: Shape) -> Shape:
        """For a node that is not given another shape of the same size."""

    @abstractmethod
    def by_kind(self, rules: RulesByKind[Place, Outcome], place: Place) -> Outcome:
        """Apply the rule for this operator's kind."""

    def noise(self, magnitudes: Sequence[Floats], own_rounding: float) -> Floats | None:
        """The error term that `enclose` needs, for sources of at most these sizes, or None if it needs none."""
        return None

    @abstractmethod
    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        """Interval arithmetic, rounded outwards, for sources as [element] or as [element, batch]."""

    @abstractmethod
    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        """`noise` is what `enclose` was given, and `own_rounding` the relative error of a pass over the graph."""

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        """For each source, the elements whose intervals decide how tight the linear bounds are."""
        return [np.zeros(0, np.intp) for _ in sources]

    @abstractmethod
    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        """A gradient on the output as gradients on the sources, all [element, batch].

        It guides a search, and need not be the true one: with `warmth` above 0, it may look past a corner.
        """

    @property
    def scaling_degree(self) -> int:
        """k, if a runtime may move a factor c past this operator as c^k; otherwise 0."""
        return 0

    @property
    def longest_sum(self) -> int:
        """The most terms that a pass through this operator adds up, in either direction."""
        return 1

    @property
    def column_cost(self) -> int:
        """The elements of working memory that each column of a batch takes, beyond its sources and its output."""
        return 0

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        """Whether no runtime gives a negative value, on any sources or else on those that are not negative."""
        return False

    def executed(self, rounding: Callable[[int], Rounding]) -> Operator:
        """The operator with a runtime's error on its sums, if it has any. `rounding` is as for `runtime_error`."""
        return self

    @property
    def has_one_result(self) -> bool:
        """Whether two models that have this operator get the same values from the same sources."""
        return self.is_continuous

    def over_the_reals(self) -> Operator:
        """The operator without that error."""
        return self

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding | None:
        """How far a runtime's result can be from the true one, relative to that result, or None if it is exact.

        `rounding` gives the error of so many roundings in the runtime's type.
        """
        return None

    # A pass that looks for one pattern in a graph asks through these. Each is the operator itself, or else None.

    @property
    def as_affine(self) -> Affine | None:
        return None

    @property
    def as_activation(self) -> Activation | None:
        return None

    @property
    def as_pieces(self) -> Piecewise | None:
        """An activation that is linear in each of its phases."""
        return None

    @property
    def as_lookup(self) -> Lookup | None:
        return None

    @property
    def as_quantizer(self) -> Staircase | None:
        return None

    @property
    def as_dynamic_quantizer(self) -> DynamicQuantizer | None:
        return None

    @property
    def as_indicator(self) -> Indicator | None:
        return None

    @property
    def as_maximum(self) -> Maximum | None:
        return None

    @property
    def as_product(self) -> Product | None:
        return None

    @property
    def as_coupled(self) -> Coupled | None:
        return None
