"""Models in which a few whole values decide a slice, a shape or a branch, so that no one graph stands for them.

Such a value is a *selector*: an integer input, or an input that is cast to an integer. A *case* gives each selector
a value, and the model of one case is an ordinary one.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
import onnx

from relucid.core.arrays import Array, Indices
from relucid.core.budget import Budget
from relucid.formats.onnx.functions import rename
from relucid.formats.onnx.ports import input_ports, type_of
from relucid.formats.onnx.tidying import model_between, needed_nodes, tidied, without_unused
from relucid.formats.onnx.translation import translate
from relucid.formats.onnx.weights import names_read, port_for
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

    @cached_property
    def positions(self) -> Indices:
        """The elements of X whose whole parts make a case."""
        return np.unique(np.concatenate([each.positions.ravel() for each in self.selectors]))

    def selectors_in(self, case: Sequence[int]) -> dict[str, Array]:
        """Each selector's tensor in a case, under the name that it has in `with_selectors_as_inputs`."""
        values = np.array(case)
        return {
            _given_name(name): np.asarray(values[self.positions.searchsorted(positions)], dtype)
            for name, dtype, positions in self.selectors
        }

    def in_case(self, case: Sequence[int]) -> onnx.ModelProto:
        """The model with these values at `positions`. It has the same inputs."""
        tensors = {name: onnx.numpy_helper.from_array(value) for name, value in self.selectors_in(case).items()}
        return self._given(
            [onnx.helper.make_node("Constant", [], [name], value=each) for name, each in tensors.items()]
        )

    def with_selectors_as_inputs(self) -> onnx.ModelProto:
        """The model with the selectors as further inputs, after its own."""
        model = self._given([])
        model.graph.input.extend(starmap(port_for, self.selectors_in([0] * len(self.positions)).items()))
        return model

    def _given(self, makers: list[onnx.NodeProto]) -> onnx.ModelProto:
        """A copy that reads each selector under a new name, and begins with the nodes that make those."""
        copy = deepcopy(self.model)
        names = {each.name: _given_name(each.name) for each in self.selectors}
        nodes = [deepcopy(node) for node in copy.graph.node]
        for node in nodes:
            outputs = list(node.output)
            rename(node, names)
            node.output[:] = outputs
        del copy.graph.node[:], copy.graph.value_info[:]
        copy.graph.node.extend(needed_nodes([*makers, *nodes], copy.graph.output))
        return copy


def _given_name(selector: str) -> str:
    return f"{selector} in one case"


def _positions_of(model: onnx.ModelProto, name: str, budget: Budget) -> Indices:
    """For a view of the inputs, the element of X that each of its elements is."""
    part = model_between(model, input_ports(model), [onnx.helper.make_empty_tensor_value_info(name)])
    network = translate(part, budget).network
    assert (network.variables["Y"].nodes == INPUT).all()
    return network.variables["Y"].positions.reshape(network.output_shape)


def steered(own: onnx.ModelProto, budget: Budget) -> SteeredModel | None:
    """The model with its selectors. None if nothing steers it, or if something other than selectors does."""
    model = without_unused(tidied(own))
    ports = {port.name: type_of(port) for port in input_ports(model)}
    views = set(ports)  # the tensors that only hold elements of the inputs
    sources = {name: {name} for name in ports}  # for each tensor that varies, the inputs and candidates behind it
    # The tensors that could be selectors, each with the view that it is made from and its type.
    candidates = {name: (name, dtype) for name, dtype in ports.items() if dtype.kind != "f"}
    steering = set[str]()  # the sources of whatever the importer needs as a constant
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
        sources |= dict.fromkeys(filter(None, node.output), behind)
    if not steering or not steering <= candidates.keys():
        return None
    selectors = [
        _Selector(name, dtype, _positions_of(model, view, budget))
        for name, (view, dtype) in candidates.items()
        if name in steering
    ]
    return SteeredModel(model, selectors)
