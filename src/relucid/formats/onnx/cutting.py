"""A steered model, cut so that all its cases share one import. `steering.py` defines the terms.

The *front* only moves floats and computes with whole numbers, so a run of it in onnxruntime is exact. It makes the
*handed* tensors from the selectors. The *back* is the rest: an ordinary model with those tensors as further inputs.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto

from relucid.core.arrays import Array, Indices, Shape
from relucid.formats.onnx import movement, scatter
from relucid.formats.onnx.ports import input_ports, joint_type, shape_of, type_of
from relucid.formats.onnx.runtime import Session
from relucid.formats.onnx.steering import SteeredModel
from relucid.formats.onnx.tidying import model_between, needed_nodes
from relucid.formats.onnx.weights import names_read, port_for, subgraphs_of

_MOVES = {*movement.RULES, *scatter.RULES, "Constant", "ConstantOfShape"} - {"Cast", "CastLike", "Dropout"}
_WHOLE_TYPES = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64


@dataclass(frozen=True, eq=False)
class Handed:
    """The handed tensors of one case, from two runs of the front.

    Element i of X is given as i + 1 in the first run and as -(i + 1) in the second. So an element that is the same in
    both is a constant, and any other names the input that it copies.
    """

    first: Sequence[Array]
    second: Sequence[Array]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(each.shape for each in self.first)

    @property
    def fingerprint(self) -> bytes:
        """Cases that have the same one hand over the same tensors, whatever the inputs are."""
        digest = hashlib.sha256(repr(self.shapes).encode())
        for tensor in self.first if self.second is self.first else (*self.first, *self.second):
            digest.update(tensor.tobytes())
        return digest.digest()

    @cached_property
    def constants(self) -> Array:
        """All the elements in a row. Those that copy an input mean nothing."""
        return np.concatenate([each.ravel() for each in self.first], dtype=float)

    @cached_property
    def copied(self) -> Indices:
        """For each element, the input that it copies, or -1."""
        is_copy = self.constants > np.concatenate([each.ravel() for each in self.second], dtype=float)
        return np.where(is_copy, self.constants - 1, -1).astype(np.intp)

    def copies_any(self, inputs: Indices) -> bool:
        return self.second is not self.first and bool(np.isin(self.copied, inputs).any())

    def fits(self, dtype: str) -> bool:
        """Whether a point of this float type holds every constant exactly."""
        largest = 2 ** np.finfo(dtype).nmant
        whole = (each for each in self.first if each.dtype.kind != "f")
        is_small = all(((-largest <= each) & (each <= largest)).all() for each in whole)
        return is_small and bool(np.isfinite(self.constants).all())


class CutModel:
    """Make one with `cut`."""

    def __init__(self, steered: SteeredModel, opened: onnx.ModelProto, handed: list[onnx.ValueInfoProto]) -> None:
        self._steered = steered
        self._opened = opened
        self._names = [port.name for port in handed]
        self._ports = input_ports(steered.model)
        read = {name for node in needed_nodes(opened.graph.node, handed) for name in node.input}.union(self._names)
        front = model_between(opened, [port for port in input_ports(opened) if port.name in read], handed)
        self._front, self._read = Session(front.SerializeToString(), {}, self._names), read
        self._numbered, start = dict[str, Array](), 1
        for port in self._ports:
            shape = shape_of(port)
            if port.name in read:
                self._numbered[port.name] = (start + np.arange(math.prod(shape))).reshape(shape).astype(type_of(port))
            start += math.prod(shape)

    @cached_property
    def back_reads_own_inputs(self) -> bool:
        graph = self._opened.graph
        nodes = needed_nodes((node for node in graph.node if set(self._names).isdisjoint(node.output)), graph.output)
        read = {name for node in nodes for name in names_read(node)} | {port.name for port in graph.output}
        return any(port.name in read for port in self._ports)

    def handed(self, case: Sequence[int]) -> Handed:
        selectors = {name: value for name, value in self._steered.selectors_in(case).items() if name in self._read}
        first = self._front.run(selectors | self._numbered)
        if not self._numbered:
            return Handed(first, first)
        return Handed(first, self._front.run(selectors | {name: -each for name, each in self._numbered.items()}))

    def back(self, like: Handed) -> onnx.ModelProto:
        """The back as a model.

        It takes the whole model's inputs, and then handed tensors of the same shapes as `like`.
        """
        handed = map(port_for, self._names, like.first)
        return model_between(self._opened, [*self._ports, *handed], self._opened.graph.output)


def _is_exact(node: onnx.NodeProto, types: dict[str, int]) -> bool:
    names = [name for name in (*node.input, *node.output) if name]
    if node.domain not in ("", "ai.onnx") or subgraphs_of(node) or not all(map(types.get, names)):
        return False
    is_reduced = any(each.name == "reduction" and each.s != b"none" for each in node.attribute)
    return (node.op_type in _MOVES and not is_reduced) or all(types[name] in _WHOLE_TYPES for name in names)


def cut(steered: SteeredModel) -> CutModel | None:
    """The model as a front and a back, or None if its outputs do not depend on the selectors.

    The back may still be steered, and then does not load.
    """
    opened, own_ports = steered.with_selectors_as_inputs(), input_ports(steered.model)
    graph = onnx.shape_inference.infer_shapes(opened).graph
    types = {port.name: port.type.tensor_type.elem_type for port in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    varying = {port.name for port in input_ports(opened)} - {port.name for port in own_ports}
    in_front = varying | {tensor.name for tensor in graph.initializer}
    if sum(math.prod(shape_of(port)) for port in own_ports) <= 2 ** np.finfo(joint_type(own_ports)).nmant:
        in_front |= {port.name for port in own_ports if type_of(port).kind == "f"}  # their type can number them
    read_behind = {port.name for port in graph.output}
    for node in graph.node:
        if _is_exact(node, types) and in_front.issuperset(filter(None, node.input)):
            in_front.update(node.output)
            if not varying.isdisjoint(node.input):
                varying.update(filter(None, node.output))
        else:
            read_behind.update(names_read(node))
    handed = [onnx.helper.make_tensor_value_info(name, types[name], None) for name in sorted(varying & read_behind)]
    return CutModel(steered, opened, handed) if handed else None
