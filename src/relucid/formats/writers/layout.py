"""A graph as layers: each node is an image or a flat vector, and each map is dense, a convolution or a list of entries.

`laid_out` brings a graph to that form, which the ONNX writer works on. A node's shape there has no batch axis. It is
[channel, *image] if the node holds an image, and else its size alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from relucid.core.arrays import Array, Indices, Shape
from relucid.formats.onnx.values import checked_size
from relucid.graph.graph import Graph, GraphBuilder, Node
from relucid.graph.rewriting import rewrite_into
from relucid.graph.spelling import written_out
from relucid.ops import Operator
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse
from relucid.ops.maximum import MaxPool
from relucid.ops.views import AveragePool
from relucid.ops.windows import Windows

Outcome = TypeVar("Outcome")


@dataclass(frozen=True, eq=False)
class ListedPool(Sparse):
    """The entries of an average pool, which keep its windows so that it can be written as one."""

    windows: Windows


def by_map(
    linear: LinearMap,
    dense: Callable[[Dense], Outcome],
    convolution: Callable[[Convolution], Outcome],
    sparse: Callable[[Sparse], Outcome],
    pool: Callable[[ListedPool], Outcome] | None = None,
) -> Outcome:
    """Apply the rule for the kind of a map in a laid-out graph. Without a rule of its own, a pool is just sparse."""
    rules: dict[type, Callable[[Any], Outcome]]
    rules = {Dense: dense, Convolution: convolution, Sparse: sparse, ListedPool: pool or sparse}
    return rules[type(linear)](linear)


def listed(term: Term) -> Term:
    weights = term.weights.rearranged(lambda array: term.map.with_weights(array).entries()[2])
    return Term(term.map.as_sparse(), weights)


def _with_windows(term: Term, windows: Windows) -> Term:
    listed = term.map.as_sparse()
    return Term(ListedPool(listed.weights, listed.rows, listed.columns, *listed.shape, windows), term.weights)


def _listed_pool(term: Term) -> Term:
    pool: Any = term.map
    return _with_windows(listed(term), pool.windows) if pool.view.is_whole else listed(term)


# What becomes of a term, by the class of its map. Any other is listed.
_INTAKE: dict[type, Callable[[Term], Term]] = dict.fromkeys((Dense, Convolution, Sparse, ListedPool), lambda term: term)
_INTAKE[AveragePool] = _listed_pool


def _global_windows(reads: Indices, outputs: int, source: Shape) -> Windows | None:
    """The one window that covers a whole image, if each output reads all of one channel, in order."""
    channels, *image = source
    if not image or outputs != channels or not np.array_equal(reads.ravel(), np.arange(math.prod(source))):
        return None
    ones = (1,) * len(image)
    return Windows(tuple(image), tuple(image), ones, ones, (0,) * len(image), ones)


def _laid_out_term(term: Term, source: Shape) -> Term:
    term = _INTAKE.get(type(term.map), listed)(term)

    def sparse(linear: Sparse) -> Term:
        is_mean = linear.fan_in > 1 and (linear.weights == 1 / linear.fan_in).all()
        is_in_runs = is_mean and np.array_equal(linear.rows, np.arange(linear.inputs) // linear.fan_in)
        windows = _global_windows(linear.columns, linear.outputs, source) if is_in_runs else None
        return _with_windows(term, windows) if windows else term

    return by_map(term.map, lambda _: term, lambda _: term, sparse, lambda _: term)


def laid_out(graph: Graph) -> Graph:
    """The same function, with no coupled operator, with only the maps that `by_map` knows, and with layers' shapes."""

    def rule(builder: GraphBuilder, node: Node) -> int:
        op, sources = node.op, [builder.shapes[source] for source in node.sources]
        if affine := op.as_affine:
            op = replace(affine, terms=tuple(map(_laid_out_term, affine.terms, sources)))
        elif (maximum := op.as_maximum) and not maximum.windows:
            windows = _global_windows(maximum.groups, node.size, sources[0])
            op = MaxPool(windows, maximum.source_size) if windows else op
        return builder.add(op, *node.sources, shape=node.shape if op.as_coupled else _layer_shape(op, sources))

    def one_pass(graph: Graph) -> Graph:
        builder = GraphBuilder(input_shape)
        rewrite_into(builder, graph, rule)
        return builder.build()

    is_one_image = len(graph.input_shape) > 2 and graph.input_shape[0] == 1
    input_shape = graph.input_shape[1:] if is_one_image else (graph.input_size,)
    # Spelling lists every pool without its windows, and then makes maps of its own.
    return one_pass(written_out(one_pass(graph)))


def _layer_shape(op: Operator, sources: list[Shape]) -> Shape:
    """Convolutions and pools make images, and elementwise operators keep them."""
    if affine := op.as_affine:
        return max((_output_shape(term.map, each) for term, each in zip(affine.terms, sources, strict=True)), key=len)
    if maximum := op.as_maximum:
        return pool_shapes(maximum.windows, maximum.source_size)[0] if maximum.windows else (len(maximum.groups),)
    return sources[0]


def _output_shape(linear: LinearMap, source: Shape) -> Shape:
    return by_map(
        linear,
        dense=lambda matrix: matrix.shape[:1],
        convolution=lambda convolution: convolution_shapes(convolution)[0],
        sparse=lambda listed: source if listed.is_diagonal else listed.shape[:1],
        pool=lambda pool: pool_shapes(pool.windows, pool.inputs)[0],
    )


def convolution_shapes(convolution: Convolution) -> tuple[Shape, Shape]:
    """Of its output and of its input, each as [channel, *image]."""
    groups, outputs, inputs, _ = convolution.weights.shape
    shapes = (groups * outputs, *convolution.windows.positions), (groups * inputs, *convolution.windows.image)
    return shapes[::-1] if convolution.transposed else shapes


def pool_shapes(windows: Windows, source_size: int) -> tuple[Shape, Shape]:
    """Of its output and of its input, each as [channel, *image]."""
    channels = source_size // math.prod(windows.image)
    return (channels, *windows.positions), (channels, *windows.image)


def row_table(linear: Sparse) -> tuple[Indices, Array]:
    """[output, term] columns and weights. A short row is filled up with its first column and weights of zero."""
    order, counts = linear.rows.argsort(kind="stable"), np.bincount(linear.rows, minlength=linear.outputs)
    shape = linear.outputs, max(linear.fan_in, 1)
    checked_size(shape)
    is_entry = np.arange(shape[1]) < counts[:, None]
    columns, weights = np.zeros(shape, np.intp), np.zeros(shape)
    columns[is_entry], weights[is_entry] = linear.columns[order], linear.weights[order]
    return np.where(is_entry, columns, columns[:, :1]), weights


def stored_weights(linear: LinearMap) -> tuple[Array, int]:
    """The weights as a model holds them, and the axis that counts output channels."""

    def filters(convolution: Convolution) -> tuple[Array, int]:
        weights = convolution.weights.reshape(-1, convolution.weights.shape[2], *convolution.windows.kernel)
        return weights, 1 if convolution.transposed else 0

    return by_map(linear, lambda matrix: (matrix.weights, 0), filters, lambda listed: (row_table(listed)[1], 0))


def compact(values: Array, shape: Shape) -> Array:
    """Flat values in the smallest array that broadcasts to them in this shape."""
    values = values.reshape(shape)
    for axis in range(len(shape)):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values
