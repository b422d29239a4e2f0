"""Import rules for ScatterND and ScatterElements, with constant indices."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError, quoted
from relucid.formats.onnx import layers
from relucid.formats.onnx.values import Call, Value

_REDUCTIONS = {"add": "Add", "max": "Max", "min": "Min", "mul": "Mul"}


def _assigned(call: Call, data: Value, targets: Indices, updates: Value) -> Value:
    def assign(old: Array, new: Array) -> Array:
        result = old.flatten()
        result[targets] = new.ravel()
        return result.reshape(old.shape)

    return call.builder.move([data, updates], assign)


def _taken(call: Call, value: Value, places: Indices) -> Value:
    return call.builder.move([value], lambda array: array.ravel()[places])


def _scattered(call: Call, targets: Indices) -> Value:
    """`targets` has the shape of the updates, and the position of each in the flat data."""
    data, updates, reduction = call.value(0), call.value(2), call.attributes.get("reduction", "none")
    if targets.shape != updates.shape:
        raise InputError(f"its updates have the shape {list(updates.shape)}, and need {list(targets.shape)}")
    targets, left = targets.ravel(), np.arange(targets.size)
    if reduction == "none":
        if len(np.unique(targets)) < len(targets):
            raise InputError("it assigns to one element twice, and runtimes differ on which value stays")
        return _assigned(call, data, targets, updates)
    if reduction not in _REDUCTIONS:
        raise InputError(f"its reduction {quoted(reduction)} is not supported")
    while len(left):  # each round takes the first update that is left for each element
        places, firsts = np.unique(targets[left], return_index=True)
        operands = [call.builder.as_tensor(_taken(call, data, places)), _taken(call, updates, left[firsts])]
        combined = layers.RULES[_REDUCTIONS[reduction]](replace(call, inputs=operands, attributes={}))
        assert not isinstance(combined, list)
        data, left = _assigned(call, data, places, combined), np.delete(left, firsts)
    return data


def _positions(call: Call) -> Indices:
    shape = call.value(0).shape
    return np.arange(math.prod(shape)).reshape(shape)


def _scatter_nd(call: Call) -> Value:
    return _scattered(call, np.asarray(_positions(call)[tuple(np.moveaxis(call.constant(1).stored, -1, 0))]))


def _scatter_elements(call: Call) -> Value:
    indices = call.constant(1).stored
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[call.attributes.get("axis", 0)] = indices
    return _scattered(call, _positions(call)[tuple(places)])


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
