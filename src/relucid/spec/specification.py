"""A VNN-LIB 2.0 query: networks with named tensors, and assertions on them as a property of one flat X and Y."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Array, Floats, Indices, Shape
from relucid.graph.network import Network
from relucid.spec.assertion_rounding import SLACK, Operation, errors_of, loosened
from relucid.spec.formula import (
    ONE,
    Comparison,
    Expression,
    Junction,
    ListedBounds,
    Property,
    Variable,
    join,
    leaves,
    mapped,
    pins,
)
from relucid.spec.regions import gaps
from relucid.spec.rounded_bounds import rounded_bounds_matter, with_either_bounds


@dataclass(frozen=True)
class Declared:
    """A tensor whose elements are `side[start]` onwards, where `side` is X or Y."""

    name: str
    kind: str  # "input", "hidden", "output", or "initialized" for an input that keeps the model's default
    element_type: str
    shape: Shape
    start: int
    onnx_name: str = ""  # of a hidden one

    @property
    def side(self) -> str:
        return "X" if self.kind == "input" else "Y"

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def element_name(self, position: int) -> str:
        indices = np.unravel_index(position, self.shape)
        return f"{self.name}[{','.join(map(str, indices))}]" if self.shape else self.name


@dataclass(frozen=True)
class DeclaredNetwork:
    name: str
    tensors: tuple[Declared, ...]
    equal_to: str | None = None

    @property
    def feeding(self) -> list[tuple[str, Shape]]:
        return [(tensor.kind, tensor.shape) for tensor in self.of_kind("input", "initialized")]

    def of_kind(self, *kinds: str) -> list[Declared]:
        return [tensor for tensor in self.tensors if tensor.kind in kinds]


@dataclass(frozen=True, eq=False)
class Specification:
    """A VNN-LIB 2.0 query, as `relucid.load_property` reads it. Pass it wherever a property goes."""

    networks: tuple[DeclaredNetwork, ...]
    # X is the declared inputs, and Y the other declared tensors and then `products`.
    formula: Property = field(repr=False)
    products: tuple[tuple[Expression, Expression], ...] = field(default=(), repr=False)
    ties: dict[int, int] = field(default_factory=dict, repr=False)  # from an input to an earlier one that it equals
    wires: dict[int, int] = field(default_factory=dict, repr=False)  # from an input to the element of Y that feeds it
    # If assertions compute with floats: the formula with slack variables, the operations whose errors those are, and
    # the file, by which a witness is judged.
    with_slack: Property | None = field(default=None, repr=False)
    operations: tuple[Operation, ...] = field(default=(), repr=False)
    text: str = field(default="", repr=False)

    @cached_property
    def tensors(self) -> list[Declared]:
        return [tensor for network in self.networks for tensor in network.tensors]

    @property
    def is_real(self) -> bool:
        return self.tensors[0].element_type == "real"

    @cached_property
    def input_type(self) -> str:
        """The coarsest of the inputs' float types, if they have one."""
        types = {tensor.element_type for tensor in self._sides["X"]}
        return min(types.intersection(FLOAT_TYPES) or types)

    @property
    def extends_the_model(self) -> bool:
        """Whether X and Y are more than the inputs and outputs of one model."""
        return bool(self.networks[1:] or self.products or self.networks[0].of_kind("hidden", "initialized"))

    def count(self, side: str) -> int:
        """The number of declared elements of X or of Y."""
        return sum(math.prod(tensor.shape) for tensor in self._sides[side])

    @property
    def input_size(self) -> int:
        return self.count("X") - len(self.ties) - len(self.wires)

    @cached_property
    def feeds(self) -> Indices:
        """For each declared input, its place in X followed by Y. Tied inputs share one."""
        first = np.arange(self.count("X"))
        first[list(self.ties)], first[list(self.wires)] = list(self.ties.values()), len(first)
        places = np.unique(first, return_inverse=True)[1]
        places[list(self.wires)] += np.array(list(self.wires.values()), np.intp)
        return places

    @cached_property
    def _first_fed(self) -> Indices:
        return np.unique(self.feeds, return_index=True)[1]

    @cached_property
    def _sides(self) -> dict[str, list[Declared]]:
        return {side: [tensor for tensor in self.tensors if tensor.side == side] for side in "XY"}

    def _declared(self, side: str, index: int) -> tuple[Declared, int]:
        """A variable's tensor and its position there. A product counts as beyond the end of the last."""
        index = int(self._first_fed[index]) if side == "X" else index
        tensor = self._sides[side][bisect_right(self._sides[side], index, key=lambda each: each.start) - 1]
        return tensor, index - tensor.start

    def input_name(self, index: int) -> str:
        return Declared.element_name(*self._declared("X", index))

    def output_names(self) -> Iterator[str]:
        for tensor in self._sides["Y"]:
            yield from map(tensor.element_name, range(math.prod(tensor.shape)))

    def with_shared_inputs(self) -> Specification:
        """Build equalities between networks into the graph, since no search could otherwise make use of them."""
        stated = gaps(self._as_stated)  # rounding may hide a difference
        ordered = {(a, b) for a, b, limit, is_strict in stated if not (limit or is_strict)}
        equal = sorted((a, b) for a, b in ordered if a < b and (b, a) in ordered and a[0] == "X")
        if len(self.networks) == 1 or not equal:
            return self
        ties = _ties((a[1], b[1]) for a, b in equal if b[0] == "X")
        tied = {*ties, *ties.values()}
        wires = {a[1]: b[1] for a, b in equal if b[0] == "Y" and a[1] not in tied and self._can_feed(b[1], a[1])}
        shared = replace(self, ties=ties, wires=wires)
        places, size = shared.feeds.tolist(), shared.input_size

        def source(variable: Variable) -> Variable:
            if variable[0] != "X":
                return variable
            place = places[variable[1]]
            return ("X", place) if place < size else ("Y", place - size)

        products = tuple((_moved(left, source), _moved(right, source)) for left, right in self.products)
        with_slack = None if self.with_slack is None else renamed(self.with_slack, source)
        return replace(shared, formula=renamed(self.formula, source), products=products, with_slack=with_slack)

    def loose_formula(self, input_sizes: Floats, output_sizes: Floats) -> Property:
        """`typed_formula`, with room for the rounding within assertions while X and Y are at most so large."""
        return loosened(self._with_either_bounds, self._errors(input_sizes, output_sizes))

    def tight_formula(self, input_sizes: Floats, output_sizes: Floats) -> Property:
        """The part of `typed_formula` that no such rounding can undo."""
        return loosened(self._typed(self._as_stated), [-error for error in self._errors(input_sizes, output_sizes)])

    def _errors(self, input_sizes: Floats, output_sizes: Floats) -> list[float]:
        sizes = np.append(input_sizes, output_sizes)

        def size_of(variable: Variable) -> float:
            side, index = variable
            return float(sizes[self.feeds[index]] if side == "X" else output_sizes[index])

        return errors_of(self.operations, size_of)

    @property
    def _as_stated(self) -> Property:
        return self.formula if self.with_slack is None else self.with_slack

    @property
    def needs_room(self) -> bool:
        """Whether rounding may make the assertions hold where `typed_formula` does not."""
        return self.with_slack is not None or self._feels_rounded_bounds

    @cached_property
    def _feels_rounded_bounds(self) -> bool:
        return self.rounds_inputs and rounded_bounds_matter(self._as_stated, self._input_types)

    @cached_property
    def _with_either_bounds(self) -> Property:
        typed = self._typed(self._as_stated)
        return with_either_bounds(typed, self._input_types) if self._feels_rounded_bounds else typed

    @cached_property
    def _input_types(self) -> Array:
        """[input]: the name of its element type."""
        sizes = [math.prod(tensor.shape) for tensor in self._sides["X"]]
        return np.repeat([tensor.element_type for tensor in self._sides["X"]], sizes)[self._first_fed]

    @property
    def largest_input(self) -> float:
        """No input's type has a greater finite number."""
        types = {tensor.element_type for tensor in self._sides["X"]}
        return max(float(np.finfo(each).max) if each in FLOAT_TYPES else 2.0**64 for each in types)

    def _can_feed(self, output: int, fed: int) -> bool:
        (source, position), (target, _) = self._declared("Y", output), self._declared("X", fed)
        is_earlier = position < math.prod(source.shape) and self._owners[source] < self._owners[target]
        return is_earlier and source.element_type == target.element_type

    @cached_property
    def _owners(self) -> dict[Declared, int]:
        return {tensor: number for number, network in enumerate(self.networks) for tensor in network.tensors}

    @cached_property
    def typed_formula(self) -> Property:
        """The standard reads a constant in the type of the variable that it is compared with.

        Loose bounds on inputs stay as they are written, so that a witness is within them in either reading. A proof
        covers both by allowing for the rounding of the inputs, and where that is not enough, by `loose_formula`.
        """
        return self._typed(self.formula)

    def _typed(self, formula: Property) -> Property:
        def typed(comparison: Property) -> Property:
            if isinstance(comparison, Junction):
                return join(comparison.needs_all, map(typed, comparison.members))
            if not isinstance(comparison, Comparison):
                return comparison
            variable, weight = comparison.terms[0]
            is_loose = variable[0] == SLACK or (variable[0] == "X" and not comparison.strict)
            if len(comparison.terms) > 1 or abs(weight) != ONE or is_loose:
                return comparison
            tensor, position = self._declared(*variable)
            if position >= math.prod(tensor.shape):  # a product
                return comparison
            limit = _nearest(comparison.limit, tensor.element_type)
            if variable[0] == "X":  # a pinned value that rounds to a strict limit must not pass for below it
                own = (weight * value for value in self._pinned_values.get(variable[1], ()))
                limit = min([limit, *(each for each in own if _nearest(each, tensor.element_type) == limit)])
            return replace(comparison, limit=limit)

        return typed(formula)

    @cached_property
    def _pinned_values(self) -> dict[int, list[Fraction]]:
        """By input. It may be pinned in several cases of a disjunction."""
        values = defaultdict(list)
        for index, value in pins(self.formula):
            values[index].append(value)
        return values

    @cached_property
    def rounds_inputs(self) -> bool:
        """Whether a condition on the inputs can end at a number that their type does not have."""
        formulas = {self.formula, self._as_stated}  # the first lacks those next to a comparison that is false if exact
        return any(self._is_rounded(leaf) for formula in formulas for leaf in leaves(formula))

    @np.errstate(over="ignore")
    def _is_rounded(self, leaf: Property) -> bool:
        if isinstance(leaf, ListedBounds):
            if self.input_type not in FLOAT_TYPES:
                return False
            down, up = leaf.table.numbers.down[leaf.rows], leaf.table.numbers.up[leaf.rows]
            nearest = down.astype(self.input_type)
            return bool((((down != up) | (nearest != down)) & np.isfinite(nearest)).any())
        return any(
            len(each.terms) > 1 or abs(each.terms[0][1]) != ONE or _nearest(each.limit, self.input_type) != each.limit
            for each in leaf.comparisons()
            if each.on_inputs
        )

    @property
    def has_curved_region(self) -> bool:
        """Whether some comparison among inputs alone has a product."""
        first, curved = self.count("Y"), set[Variable]()

        def is_on_inputs(variables: Iterable[Variable]) -> bool:
            return all(variable[0] == "X" or variable in curved for variable in variables)

        for number, (left, right) in enumerate(self.products):
            if is_on_inputs(left.terms | right.terms):
                curved.add(("Y", first + number))
        return bool(curved) and any(
            not each.on_inputs and is_on_inputs(variable for variable, _ in each.terms)
            for each in self.formula.comparisons()
        )


def _nearest(number: Fraction, element_type: str) -> Fraction:
    if element_type not in FLOAT_TYPES:
        return number
    with np.errstate(over="ignore"):
        nearest = float(np.dtype(element_type).type(float(number)))
    return Fraction(nearest) if math.isfinite(nearest) else number


def _moved(expression: Expression, new_name: Callable[[Variable], Variable]) -> Expression:
    terms = (Expression({new_name(variable): weight}) for variable, weight in expression.terms.items())
    return Expression.total([Expression({}, expression.constant), *terms])


def renamed(formula: Property, new_name: Callable[[Variable], Variable]) -> Property:
    return mapped(formula, lambda each: each.with_left(_moved(Expression(dict(each.terms)), new_name)))


def _ties(equal: Iterable[tuple[int, int]]) -> dict[int, int]:
    """For each input that equals an earlier one, the earliest."""
    parents: dict[int, int] = {}

    def earliest(index: int) -> int:
        path = []
        while index in parents:
            path.append(index)
            index = parents[index]
        parents.update(dict.fromkeys(path, index))
        return index

    for a, b in equal:
        if earliest(a) != earliest(b):
            first, second = sorted([earliest(a), earliest(b)])
            parents[second] = first
    return {index: earliest(index) for index in list(parents)}


@dataclass(frozen=True, eq=False)
class SpecifiedNetwork(Network):
    """The network whose X and Y a VNN-LIB 2.0 query names."""

    specification: Specification = field(kw_only=True, repr=False)


def specification_of(network: Network) -> Specification | None:
    return network.specification if isinstance(network, SpecifiedNetwork) else None
