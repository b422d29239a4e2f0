"""Checking the patterns that onnxruntime's optimiser replaces by one float operator of its own.

It matches some of them loosely, and then computes another function. A dead unit can hide that from the model's outputs,
so each replacement is run alone, beside the nodes that it replaced.
"""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.core.errors import InputError, quoted
from relucid.formats.onnx.preparation import between
from relucid.formats.onnx.runtime import Session, optimised, run_node
from relucid.formats.onnx.weights import all_nodes, read_array, subgraphs_of

_IN_PATTERNS = {"Erf", "LayerNormalization", "Pow", "Sqrt"}  # every such pattern has one of these
_REPLACEMENTS = "Attention", "Gelu", "LayerNormalization"  # their names end in one of these
_TOLERANCE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-3}


def _replacements_in_subgraphs(model: onnx.ModelProto) -> int:
    inner = (each for node in model.graph.node for graph in subgraphs_of(node) for each in all_nodes(graph.node))
    return sum(node.op_type.endswith(_REPLACEMENTS) for node in inner)


def check_fusions(model: onnx.ModelProto, serialised: bytes, samples: Mapping[str, Array]) -> None:
    """Refuse a model in which a replacement differs. `samples` has the shape and type of each tensor that varies."""
    if _IN_PATTERNS.isdisjoint(node.op_type for node in all_nodes(model.graph.node)):
        return
    fused = optimised(serialised, is_plain=False)
    own_nodes = {node.SerializeToString() for node in model.graph.node}
    if fused is None:
        return
    if _replacements_in_subgraphs(fused) > _replacements_in_subgraphs(model):
        raise InputError("onnxruntime's optimiser replaces part of a subgraph in a way that relucid cannot check")
    weights = {tensor.name: tensor for tensor in fused.graph.initializer}
    random = np.random.default_rng(0)
    for node in fused.graph.node:
        varying = [name for name in node.input if name and name not in weights]
        is_replacement = node.op_type.endswith(_REPLACEMENTS) and node.SerializeToString() not in own_nodes
        if not is_replacement or not {*varying, node.output[0]} <= samples.keys():
            continue
        # Each row has a mean of its own, so that normalising along the wrong axes shows.
        feeds = {name: _uneven(samples[name], random) for name in varying}
        constants = {name: read_array(weights[name]) for name in node.input if name in weights}
        expected = None
        with suppress(InputError):  # the replaced nodes may read more than the replacement does
            replaced = between(model, feeds, node.output[0]).SerializeToString()
            (expected,) = Session(replaced, {}, node.output[:1], as_written=True).run(feeds)
        if expected is not None and _differ(run_node(node, feeds | constants, fused)[0], expected):
            raise InputError(
                f"onnxruntime's optimiser computes {quoted(node.output[0])} by a {node.op_type}, which gives other"
                " values than the file does; export that part as one operator, or along the last axis"
            )


def check_transposed_products(model: onnx.ModelProto, serialised: bytes, samples: Mapping[str, Array]) -> None:
    """Refuse a model in which the optimiser fuses a Transpose into a product of a matrix and a vector.

    The kernel then ignores the Transpose. `samples` is as for `check_fusions`.
    """
    has_transpose = any(node.op_type == "Transpose" for node in all_nodes(model.graph.node))
    if not has_transpose or (fused := optimised(serialised, is_plain=False)) is None:
        return
    ranks = {name: sample.ndim for name, sample in samples.items()}
    ranks |= {tensor.name: len(tensor.dims) for tensor in fused.graph.initializer}
    for node in all_nodes(fused.graph.node):
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        # A factor that the optimiser has renamed may be the vector too.
        if node.op_type == "FusedMatMul" and is_transposed and ranks.get(node.input[1], 1) == 1:
            raise InputError(
                "onnxruntime's optimiser miscomputes the product of a transposed matrix and a vector; export that"
                " vector as a matrix of one column"
            )


def _uneven(like: Array, random: np.random.Generator) -> Array:
    return (random.standard_normal(like.shape) + random.standard_normal((*like.shape[:-1], 1))).astype(like.dtype)


def _differ(found: Array, expected: Array) -> bool:
    tolerance = _TOLERANCE[expected.dtype.name] * np.abs(expected).max(where=np.isfinite(expected), initial=0)
    return found.size != expected.size or bool((np.abs(found.ravel() - expected.ravel()) > tolerance).any())
