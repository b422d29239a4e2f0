"""A model's local functions, written out where they are called."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy

import onnx

from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_INLINED_CALLS, MAX_SUBGRAPH_DEPTH
from relucid.formats.onnx.weights import all_nodes, names_made, names_read, subgraphs_of


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Change the names that a node uses, and those that its subgraphs take from outside.

    A subgraph's own name makes way for a new one that it would hide.
    """
    node.input[:], node.output[:] = ([names.get(name, name) for name in own] for own in (node.input, node.output))
    for graph in subgraphs_of(node):
        own = names_made(graph)
        within = {old: new for old, new in names.items() if old not in own}
        taken = {*own, *within.values(), *(name for inner in graph.node for name in names_read(inner))}
        for name in sorted(own.intersection(within.values())):
            within[name] = next(new for k in itertools.count() if (new := f"{name} (inner {k})") not in taken)
        for each in (*graph.input, *graph.initializer, *graph.output, *(s.values for s in graph.sparse_initializer)):
            each.name = within.get(each.name, each.name)
        for inner in graph.node:
            rename(inner, within)


def _body(call: onnx.NodeProto, function: onnx.FunctionProto, number: int) -> list[onnx.NodeProto]:
    """The function's nodes, with the names and the attributes of one call."""
    nodes = deepcopy(list(function.node))
    names = {name: f"{name} (call {number})" for node in nodes for name in node.output if name}
    names |= {inner: outer for inner, outer in zip(function.output, call.output, strict=False) if outer}
    names |= dict(zip(function.input, itertools.chain(call.input, itertools.repeat("")), strict=False))
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for node in nodes:
        rename(node, names)
    for node in list(all_nodes(nodes)):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if (value := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return nodes


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its local functions written out as onnxruntime does it, under the model's own opsets.

    ONNX's inliner leaves some calls, and sets no limit.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    numbers = itertools.count(1)

    def inlined(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            # An operator of the standard, or of onnxruntime's own, goes before a function of the same name.
            is_built_in = node.domain in ("ai.onnx", "com.microsoft") or onnx.defs.has(node.op_type, node.domain)
            if is_built_in or (function := functions.get((node.domain, node.op_type, node.overload))) is None:
                for graph in subgraphs_of(node):
                    inline_in(graph, depth + 1)
                yield node
            elif depth >= MAX_SUBGRAPH_DEPTH:
                raise InputError(f"its function {quoted(function.name)} is nested over {MAX_SUBGRAPH_DEPTH} deep")
            elif (number := next(numbers)) > MAX_INLINED_CALLS:
                raise InputError(f"its functions are called more often than the limit of {MAX_INLINED_CALLS}")
            else:
                yield from inlined(_body(node, function, number), depth + 1)

    def inline_in(graph: onnx.GraphProto, depth: int) -> None:
        nodes = deepcopy(list(inlined(graph.node, depth)))
        del graph.node[:]
        graph.node.extend(nodes)

    copy = deepcopy(model)
    inline_in(copy.graph, 0)
    del copy.functions[:]
    domains = {each.domain for each in model.opset_import}
    lacking = {each.domain: each for function in model.functions for each in function.opset_import}
    copy.opset_import.extend(each for domain, each in lacking.items() if domain not in domains)
    return copy
