"""The ways in which a quantized model is run, each as a graph that bounds can follow.

onnxruntime's optimiser rewrites such a model, so its result is imported too. The file's own integer operators can
depend on the processor, so a user can also ask for them with exact sums.
"""

from __future__ import annotations

from collections import Counter
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx

from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.formats.onnx.agreement import MISMATCH, agrees
from relucid.formats.onnx.covering import covering
from relucid.formats.onnx.integer_operators import PRODUCTS
from relucid.formats.onnx.preparation import as_read
from relucid.formats.onnx.runtime import Session, optimised, run_node
from relucid.formats.onnx.translation import Translation, translate
from relucid.formats.onnx.values import Uncovered
from relucid.graph.network import Network

_SAME_KERNEL = {"DynamicQuantizeMatMul": "MatMulInteger", "MatMulIntegerToFloat": "MatMulInteger"}


def with_every_execution(own: Translation, model: onnx.ModelProto, serialised: bytes, budget: Budget) -> Network:
    """The network of `own`, which is the translation of `model`, with its other runtimes and graphs."""
    unoptimised = Session(serialised, own.input_shapes, own.outputs, as_written=True)
    network = replace(own.network, replay_as_written=unoptimised)
    if not network.uncovered and not agrees(network, unoptimised):
        raise InputError(MISMATCH)
    exact = _with_exact_sums(own, model, budget) if own.excess or network.uncovered else None
    try:
        network = network if network.uncovered else _with_optimised(network, serialised, budget)
    except Uncovered as departure:
        network = replace(network, uncovered=str(departure))
    return replace(network, with_exact_sums=exact)


def _with_optimised(network: Network, serialised: bytes, budget: Budget) -> Network:
    plain, actual = optimised(serialised), optimised(serialised, is_plain=False)
    if plain is None or actual is None or _integer_kernels(plain) != _integer_kernels(actual):
        raise Uncovered("onnxruntime does not show which integer kernels it runs")
    _fold_bias_quotients(plain)
    try:
        fused = translate(plain, budget)
    except InputError as error:
        raise Uncovered(f"onnxruntime's optimiser makes a graph that relucid cannot read ({error})") from None
    if fused.network.uncovered:
        raise Uncovered(fused.network.uncovered)
    variant = _with_graph_of(network, fused.network)
    if not agrees(variant, network.replay):
        raise Uncovered("onnxruntime's optimiser changes what the model computes in a way that is not modelled")
    if graph := covering(network, variant):
        return replace(network, graph=graph)
    if fused.excess and (graph := covering(network, translate(plain, budget, follows_kernels=False).network)):
        network = replace(network, graph=graph)
        variant = replace(variant, variables={**variant.variables, "excess": fused.excess})
    return replace(network, optimised=replace(variant, stands_for_reals=False))


def _fold_bias_quotients(model: onnx.ModelProto) -> None:
    """The optimiser may leave a bias to be divided by its scale and rounded. Only the runtime's own quotient counts."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    rounded = {node.input[0] for node in graph.node if node.op_type == "Round"}
    for node in list(graph.node):
        if node.op_type == "Div" and node.output[0] in rounded and constants.keys() >= set(node.input):
            operands = {name: onnx.numpy_helper.to_array(constants[name]) for name in node.input}
            graph.initializer.append(onnx.numpy_helper.from_array(run_node(node, operands, model)[0], node.output[0]))
            graph.node.remove(node)


def _with_graph_of(network: Network, other: Network) -> Network:
    """`other`, with the runtimes and the names that `network` has from its file."""
    fields = "replay", "replay_as_written", "reduction", "classes", "lowest_wins"
    return replace(other, **{name: getattr(network, name) for name in fields})


def _integer_kernels(model: onnx.ModelProto) -> Counter[str]:
    kinds = (_SAME_KERNEL.get(node.op_type, node.op_type) for node in model.graph.node)
    return Counter(kind for kind in kinds if kind in PRODUCTS or kind.startswith("QLinear") or kind == "MatMulNBits")


def _with_exact_sums(own: Translation, model: onnx.ModelProto, budget: Budget) -> Network:
    """The file as ONNX defines it. Its runtime has each signed factor made unsigned, for which kernels are exact."""
    unsigned, nodes = deepcopy(model), list[onnx.NodeProto]()
    for node in unsigned.graph.node:
        product, types = PRODUCTS.get(node.op_type), own.code_types.get(node.output[0], {})
        if product and len({types.get(ports.codes) for ports in product.factors}) == 2:
            ports = next(ports for ports in product.factors if types[ports.codes] == np.int8)
            node.input.extend([""] * (ports.zero + 1 - len(node.input)))
            for position in (ports.codes, ports.zero):
                name = f"{node.output[0]}: unsigned input {position}"
                nodes += _made_unsigned(node.input[position], name)
                node.input[position] = name
        nodes.append(deepcopy(node))
    del unsigned.graph.node[:]
    unsigned.graph.node.extend(nodes)
    runtime = Session(unsigned.SerializeToString(), own.input_shapes, own.outputs, as_written=True)
    exact = translate(as_read(model), budget, follows_kernels=False).network
    exact = replace(_with_graph_of(own.network, exact), replay=runtime, replay_as_written=runtime)
    return exact if agrees(exact, runtime) else replace(exact, uncovered=own.network.uncovered or MISMATCH)


def _made_unsigned(source: str, name: str) -> list[onnx.NodeProto]:
    """Nodes that give `name` the value of a signed tensor plus 128. A zero point that is left out is 0."""
    make_node, types = onnx.helper.make_node, onnx.TensorProto
    shift, wide, shifted = (f"{name} {part}" for part in ("shift", "wide", "shifted"))
    nodes = [make_node("Constant", [], [shift], value=onnx.numpy_helper.from_array(np.array(128, np.int32)))]
    if source:
        nodes += [make_node("Cast", [source], [wide], to=types.INT32), make_node("Add", [wide, shift], [shifted])]
    return [*nodes, make_node("Cast", [shifted if source else shift], [name], to=types.UINT8)]
