"""Models in which a few whole values decide a slice, a shape or a branch, so that no one graph stands for them.

Such a value is a *selector*: an integer input, or an input that is cast to an integer. A *case* gives each selector
a value, and the model of one case is an ordinary one.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import Array, Indices
from relucid.core.budget import Budget
from relucid.formats.onnx.constants import RANDOM
from relucid.formats.onnx.functions import rename
from relucid.formats.onnx.ports import input_ports, type_of
from relucid.formats.onnx.tidying import needed_nodes, tidied, without_unused
from relucid.formats.onnx.translation import translate
from relucid.formats.onnx.weights import all_nodes, names_read
from relucid.graph.graph import INPUT

# The inputs of each operator that the importer needs as constants, and that are whole numbers or truths.
_STEERING = {
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    **dict.fromkeys(("Expand", "GatherND", "Pad", "Reshape", "ScatterElements", "ScatterND", "Split", "Tile"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
_VIEWS = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_INDEX_TYPES = onnx.TensorProto.INT32, onnx.TensorProto.INT64


class _Selector(NamedTuple):
    name: str  # of an integer tensor
    dtype: np.dtype[np.generic]
    positions: Indices  # in the tensor's shape: the element of X that each is, but for its fraction


@dataclass(frozen=True, eq=False)
class SteeredModel:
    model: onnx.ModelProto
    selectors: Sequence[_Selector]
    read_otherwise: Indices  # the elements of X that count with more than their whole part

    @property
    def positions(self) -> Indices:
        """The elements of X whose whole parts make a case."""
        return np.unique(np.concatenate([each.positions.ravel() for each in self.selectors]))

    @property
    def may_be_random(self) -> bool:
        """If so, one run does not settle a case. A Dropout's third input can put it in training mode."""
        nodes = all_nodes(self.model.graph.node)
        return any(each.op_type.startswith(RANDOM) or (each.op_type == "Dropout" and each.input[2:]) for each in nodes)

    def in_case(self, values: Sequence[int]) -> onnx.ModelProto:
        """The model with these values at `positions`. It has the same inputs."""
        copy, constants = deepcopy(self.model), list[onnx.NodeProto]()
        names = {each.name: f"{each.name} in one case" for each in self.selectors}
        for name, dtype, positions in self.selectors:
            value: Array = np.array(values)[self.positions.searchsorted(positions)]
            tensor = onnx.numpy_helper.from_array(np.asarray(value).astype(dtype))
            constants.append(onnx.helper.make_node("Constant", [], [names[name]], value=tensor))
        nodes = [deepcopy(node) for node in copy.graph.node]
        for node in nodes:
            outputs = list(node.output)
            rename(node, names)
            node.output[:] = outputs
        del copy.graph.node[:], copy.graph.value_info[:]
        copy.graph.node.extend(needed_nodes([*constants, *nodes], copy.graph.output))
        return copy


def _positions_of(model: onnx.ModelProto, name: str, budget: Budget) -> Indices:
    """For a view of the inputs, the element of X that each of its elements is."""
    outputs = [onnx.helper.make_empty_tensor_value_info(name)]
    nodes = needed_nodes(model.graph.node, outputs)
    read = {each for node in nodes for each in node.input}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(nodes, "view", input_ports(model), outputs, weights)
    part = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    network = translate(part, budget).network
    assert (network.variables["Y"].nodes == INPUT).all()
    return network.variables["Y"].positions.reshape(network.output_shape)


def steered(own: onnx.ModelProto, budget: Budget) -> SteeredModel | None:
    """None if nothing steers the model, or if something other than selectors does."""
    model = without_unused(tidied(own))
    ports = {port.name: type_of(port) for port in input_ports(model)}
    views, sources = set(ports), {name: {name} for name in ports}  # for what varies, the views and selectors behind it
    candidates = {name: (name, dtype) for name, dtype in ports.items() if dtype.kind != "f"}  # each with its view
    steering, readers = set[str](), list[tuple[str, str]]()  # a view, and the selector that it makes, if any
    for node in model.graph.node:
        varying = [name for name in names_read(node) if name in sources]
        if not varying or node.op_type in ("Shape", "Size"):
            continue
        steerers = (name for k in _STEERING.get(node.op_type, ()) for name in node.input[k : k + 1])
        steering.update(*(sources.get(name, ()) for name in steerers))
        behind = set().union(*(sources[name] for name in varying))
        is_of_a_view = varying == node.input[:1] and varying[0] in views
        target = next((each.i for each in node.attribute if each.name == "to"), 0)
        if is_of_a_view and node.op_type in _VIEWS:
            views.update(node.output)
            if behind <= candidates.keys():  # part of an integer input steers, and the rest need not
                dtype = candidates[next(iter(behind))][1]
                candidates |= {name: (name, dtype) for name in node.output}
                sources |= {name: {name} for name in node.output}
                continue
        elif is_of_a_view and node.op_type == "Cast" and target in _INDEX_TYPES and not behind <= candidates.keys():
            candidates[node.output[0]] = varying[0], onnx.helper.tensor_dtype_to_np_dtype(target)
            behind = {node.output[0]}
            readers.append((varying[0], node.output[0]))
        else:
            readers += [(name, "") for name in varying if name in views]
        sources |= dict.fromkeys(filter(None, node.output), behind)
    if not steering or not steering <= candidates.keys():
        return None
    selectors = [
        _Selector(name, dtype, _positions_of(model, view, budget))
        for name, (view, dtype) in candidates.items()
        if name in steering
    ]
    others = {view for view, made in readers if made not in steering} | {each.name for each in model.graph.output}
    read = [_positions_of(model, view, budget).ravel() for view in sorted((others & views) - candidates.keys())]
    return SteeredModel(model, selectors, np.concatenate([np.zeros(0, np.intp), *read]))
