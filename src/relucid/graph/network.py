"""A loaded network."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.errors import InputError, quoted
from relucid.core.rounding import Reals
from relucid.graph.graph import Graph, GraphBuilder
from relucid.graph.whole_inputs import WholeInputs
from relucid.ops.affine import Affine, Selection, Term
from relucid.ops.maps import Sparse

SCORES_OF_CODES = "scores of codes"  # the name of one of a network's `variables`


@dataclass(frozen=True, eq=False)
class Elements:
    """A list of scalars in a graph, each given by its node and its position there."""

    nodes: Indices
    positions: Indices

    def __len__(self) -> int:
        return len(self.nodes)

    @staticmethod
    def of_node(node: int, size: int) -> Elements:
        return Elements(np.full(size, node), np.arange(size))

    @staticmethod
    def concatenate(parts: Sequence[Elements]) -> Elements:
        return Elements(
            np.concatenate([part.nodes for part in parts]), np.concatenate([part.positions for part in parts])
        )

    def take(self, chosen: Indices) -> Elements:
        return Elements(self.nodes[chosen], self.positions[chosen])

    def read(self, values: Mapping[int, Array]) -> Array:
        """These scalars, out of the values of all nodes."""
        any_value = next(iter(values.values()))
        result = np.empty((len(self), *any_value.shape[1:]), dtype=any_value.dtype)
        for node in set(self.nodes.tolist()):
            result[self.nodes == node] = values[node][self.positions[self.nodes == node]]
        return result

    def combine(
        self, rows: Indices, weights: Reals, bias: Reals, sizes: Mapping[int, int] | Sequence[int]
    ) -> tuple[Affine, tuple[int, ...]]:
        """The operator that adds `weights[k]` times scalar k to output `rows[k]`, and its sources."""
        sources = tuple(sorted(set(self.nodes.tolist()))) or (0,)

        def term(source: int) -> Term:
            own = self.nodes == source
            part = weights.rearranged(lambda array: array[own])
            return Term(Sparse(part.value, rows[own], self.positions[own], len(bias.value), sizes[source]), part)

        return Affine(tuple(map(term, sources)), bias), sources

    def gather(self, builder: GraphBuilder, rows: Indices, filler: Reals, shape: Shape | None = None) -> int:
        """Add a node that holds scalar k at `rows[k]`. Its other elements are `filler`, which is zero at `rows`."""
        affine, sources = self.combine(rows, Reals.of(np.ones(len(self))), filler, builder.sizes)
        return builder.add(replace(affine, only_moves=True), *sources, shape=shape)

    def select(self, builder: GraphBuilder) -> int:
        """Add a node of just these scalars. If all are of one node, one that is exactly at a jump stays there."""
        count = len(self)
        affine, sources = self.combine(
            np.arange(count), Reals.of(np.ones(count)), Reals.of(np.zeros(count)), builder.sizes
        )
        return builder.add(Selection(affine.terms, affine.bias, only_moves=True), *sources)

    def in_one_node(self, builder: GraphBuilder) -> tuple[int, Indices]:
        """A node that holds all these scalars, and their positions in it."""
        if (self.nodes == self.nodes[0]).all():
            return int(self.nodes[0]), self.positions
        rows = np.arange(len(self))
        return self.gather(builder, rows, Reals.of(np.zeros(len(self)))), rows


def _first_expression(given: Any) -> Any:
    """The first expression in any nesting of lists and arrays, or None."""
    if isinstance(given, np.ndarray):
        given = list(given.flat) if given.dtype == object else None
    if isinstance(given, list | tuple):
        return next((found for found in map(_first_expression, given) if found is not None), None)
    return given if hasattr(given, "given_to") else None


@dataclass(frozen=True, eq=False)
class Network:
    """A network that is loaded once and serves any number of queries. Make one with `relucid.load_network`."""

    graph: Graph = field(repr=False)
    # X and Y; N for the nodes of a .rlv file; "scores" for what a final Softmax turns into Y, or SCORES_OF_CODES if
    # its results are quantized on the way.
    # With "excess", this is an `optimised` graph that differs from the file's only where one of those is positive.
    variables: Mapping[str, Elements] = field(repr=False)
    input_shape: Shape
    output_shape: Shape
    element_type: str  # "real" for a network that no runtime executes
    replay: Callable[[Array], Array] | None = field(default=None, repr=False)  # the user's file on a flat input
    arithmetic: str = "real"  # what bounds on `graph` cover besides the reals, if anything
    computes_in: str | None = None  # the coarsest float type that it rounds to, where that may not be `element_type`
    output_type: str = "float64"  # the float type that holds each value of the first output
    after_scores: str = ""  # the operator that turns "scores" into Y: Softmax or LogSoftmax
    score_tie: float = 0.0  # of SCORES_OF_CODES, only one that is this close to the highest can get the highest output
    reduction: str | None = None  # how it was made from another network, if its file says so
    source: bytes | None = field(default=None, repr=False)  # the whole ONNX model, as its user has it
    classes: tuple[int | str, ...] | None = None  # the file's own name for each output, if it is a classifier's
    lowest_wins: bool = False  # the file has a label, and picks it by the lowest output
    second_from: int | None = None  # in a pair of networks, where the nodes of the one that follows the other begin
    replay_as_written: Callable[[Array], Array] | None = field(default=None, repr=False)  # if fusing can change it
    # A second graph that a proof must cover, if onnxruntime's optimiser makes one that computes something else.
    optimised: Network | None = field(default=None, repr=False)
    is_one_of_two: bool = False  # of the `executions` of a network, and so it does not answer for every runtime
    with_exact_sums: Network | None = field(default=None, repr=False)  # if the file's own kernels are not exact here
    uncovered: str = ""  # what onnxruntime does that no graph follows, so that nothing can be proved
    stands_for_reals: bool = True  # over the reals, `graph` is the file's function, and not just a model of a runtime
    is_declared: bool = True  # `arithmetic` was asked for, by an option or by a query's types
    whole_inputs: WholeInputs | None = field(default=None, repr=False)  # if some inputs have an integer type
    rounds_inputs: bool = False  # a proof covers the float that is nearest to an input, even outside the region
    has_indices: bool = False  # some index depends on the input, and the runtime stops if that is out of range
    keeps_its_form: bool = False  # a certificate speaks of this very graph, so no search may restate it
    remark: str = ""  # on how its file was read, where a user may expect otherwise
    # If `replay` only approximates some outputs: given the same input, a bound on the error of each.
    replay_error: Callable[[Array], Floats] | None = field(default=None, repr=False)

    def __call__(self, *arguments: Any) -> Any:
        """The outputs as a vector. The inputs are the elements of all the arguments, in row-major order.

        On expressions that is an expression, and on numbers it is what the model's file computes.
        """
        if (expression := _first_expression(arguments)) is not None:
            return expression.given_to(self, arguments)
        parts = [part for each in arguments for part in (each if isinstance(each, list | tuple) else [each])]
        point = np.concatenate(parts, axis=None, dtype=float)
        self.check_input_count(len(point))
        return self.run(point).astype(float)

    def check_input_count(self, count: int) -> None:
        if count != self.graph.input_size:
            raise InputError(f"the network takes {self.graph.input_size} inputs, and was given {count}")

    @property
    def executions(self) -> list[Network]:
        """The graphs that a proof must cover."""
        return [self] if self.optimised is None else [self, self.optimised]

    def changed(self, change: Callable[[Network], Network]) -> Network:
        """Make the same change to each of its graphs."""
        return replace(
            change(replace(self, optimised=None, with_exact_sums=None)),
            optimised=self.optimised and change(self.optimised),
            with_exact_sums=self.with_exact_sums and change(self.with_exact_sums),
        )

    def labelled(self, reason: str) -> str:
        """The closing sentence of any answer, so that one about a reduced network is never taken for the original's."""
        reason = f"{reason} {self.remark}" if self.remark else reason
        if self.reduction is None:
            return reason
        return f"{reason} This is about the reduced network ({quoted(self.reduction)}), not about the original."

    def run(self, point: Array) -> Array:
        """The outputs on a flat input: from the user's file if a runtime executes it, or else in float64."""
        if self.replay:
            return self.replay(self.as_given(point))
        return self.outputs_at(self.as_given(point)[:, None])[:, 0]

    def stops_at(self, point: Floats) -> bool:
        """Whether the runtime refuses a flat input, for an index out of range or a category that it does not know."""
        return bool(self.whole_inputs or self.has_indices) and not np.isfinite(self.run(point)).all()

    def as_given(self, point: Array) -> Array:
        """A flat input as `run` hands it on. It is in float64 if the inputs' own type would round an integer input."""
        typed = point.astype(self.element_type if self.replay else float)
        if self.whole_inputs:
            positions = self.whole_inputs.positions
            lost = positions[(point[positions] % 1 == 0) & (typed[positions] != point[positions])]
            if len(lost):
                typed = typed.astype(float)
                typed[lost] = point[lost]
        return typed

    def on_real_inputs(self) -> Network:
        """The same graph, with no input confined to integers. The graph stands in for a runtime that needs them."""
        return self if self.whole_inputs is None else self.run_by_graph()

    def run_by_graph(self) -> Network:
        """The graph stands in for the runtime, on inputs that the runtime may refuse. A quantized one cannot."""
        if self.runs_quantized:
            return self
        relaxed = replace(self, whole_inputs=None, replay=None)
        return replace(relaxed, replay=self.replay and relaxed.run)

    def outputs_at(self, points: Array) -> Array:
        """[output, point] by the graph, in the number type of `points`, which is [input, point]."""
        outputs = self.variables["Y"]
        return outputs.read(self.graph.part_for(set(outputs.nodes.tolist())).evaluate(points))

    @property
    def precision(self) -> str:
        """The arithmetic that a proof about its execution names."""
        return self.computes_in or self.element_type

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds activations to a grid."""
        return any(node.op.as_quantizer for node in self.graph.nodes) or self.graph.has_dynamic_steps

    @property
    def runs_quantized(self) -> bool:
        """Whether it does so in onnxruntime, whose optimiser can add quantizers to a model with quantized weights."""
        return bool(self.uncovered) or any(each.is_quantized for each in self.executions)

    def measuring(self, elements: Elements, rows: Indices, weights: Floats) -> Graph:
        """The part of the graph that these scalars need, then a node with `weights[k]` times scalar k in `rows[k]`."""
        zero = Reals.of(np.zeros(rows.max() + 1))
        return self.graph.ending_in(*elements.combine(rows, Reals.of(weights), zero, self.graph.sizes))

    def reading(self, elements: Elements) -> Graph:
        """The part of the graph that these scalars need, then a node that holds them."""
        return self.measuring(elements, np.arange(len(elements)), np.ones(len(elements)))

    def elements(self, variables: Sequence[tuple[str, int]]) -> Elements:
        nodes = [self.variables[name].nodes[index] for name, index in variables]
        positions = [self.variables[name].positions[index] for name, index in variables]
        return Elements(np.array(nodes, dtype=np.intp), np.array(positions, dtype=np.intp))
