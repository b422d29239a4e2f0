"""Import rules for RNN, GRU and LSTM, which are unrolled.

Each gate is one sum over the input and the state, so its error term covers any order in which a kernel adds them up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from relucid.core.arrays import Array, Mask
from relucid.core.errors import InputError, quoted
from relucid.core.limits import MAX_UNROLLED_WEIGHTS
from relucid.core.rounding import Reals, Rounding
from relucid.formats.onnx import activations, layers, steps
from relucid.formats.onnx.values import Call, Constant, Tensor, TensorBuilder, Value

_X, _W, _R, _B, _LENGTHS, _FIRST_STATE, _FIRST_CELL, _PEEPHOLES = range(8)  # the positions of the inputs
# The activations by name, each with the defaults of its alpha and beta, as far as it has them.
# NaN is for those that must be given, since onnxruntime takes 0 for them.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    "Affine": (math.nan, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Relu": (),
    "ScaledTanh": (math.nan, math.nan),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": (math.nan,),
}
_SOFTPLUS_OVERFLOW = Rounding(largest=80.0)  # the recurrent kernels take the exponential of its argument as it is

Function = Callable[[Tensor], Tensor]
State = tuple[Tensor | None, ...]  # each is [sample, unit], and None is zero


def _activated(call: Call, name: str, parameters: dict[str, float], x: Tensor) -> Tensor:
    builder = call.builder
    alpha, beta = (Reals.of(parameters.get(key, 0.0)) for key in ("alpha", "beta"))
    if name == "Affine":
        return builder.shifted(builder.scaled_sum([(x, alpha)]), beta)
    if name == "ScaledTanh":
        return builder.scaled_sum([(_activated(call, "Tanh", {}, builder.scaled_sum([(x, beta)])), alpha)])
    if name == "Softplus":
        x = builder.changed(builder.scaled_sum([(x, Reals.of(1.0))]), execution=_SOFTPLUS_OVERFLOW)
    result = (activations.RULES | steps.RULES)[name](replace(call, inputs=[x], attributes=parameters))
    assert isinstance(result, Tensor)
    return result


def _functions(call: Call, defaults: list[str]) -> list[Function]:
    """The activations of all directions. Each takes the next alpha and beta, if it has any use for them."""
    known = {name.lower(): name for name in _ACTIVATIONS}
    given = {key: iter(call.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions: list[Function] = []
    for word in [each.decode() for each in call.attributes.get("activations", ())] or defaults:
        if (name := known.get(word.lower())) is None:
            raise InputError(f"it has the unknown activation {quoted(word)}")
        pairs = zip(given, _ACTIVATIONS[name], strict=False)
        parameters = {key: float(np.float32(next(given[key], default))) for key, default in pairs}
        if any(map(math.isnan, parameters.values())):
            raise InputError(f"runtimes differ on the defaults of {name}; give its activation_alpha, and any beta")
        functions.append(partial(_activated, call, name, parameters))
    return functions


@dataclass(eq=False)
class _Direction:
    """One direction of a layer: its weights, and a step of each kind of cell."""

    call: Call
    number: int
    functions: Sequence[Function]

    @property
    def builder(self) -> TensorBuilder:
        return self.call.builder

    @cached_property
    def units(self) -> int:
        return self.call.value(_R).shape[-1]

    def _block(self, position: int, block: int) -> Value:
        """One gate's share of the weights, the biases or the peepholes."""
        rows = slice(block * self.units, (block + 1) * self.units)
        return self.builder.move([self.call.value(position)], lambda array: array[self.number, rows])

    def _sum(self, gate: int, x: Tensor | None, state: Tensor | None, biased: Sequence[int] = (_W, _R)) -> Tensor:
        """x W' + state R', plus the biases that go with those of the two matrices that are `biased`."""
        builder = self.builder
        parts = {position: each for position, each in ((_W, x), (_R, state)) if each}
        joined = builder.move(list(parts.values()), lambda *arrays: np.concatenate(arrays, 1))
        weights = builder.move([self._block(each, gate) for each in parts], lambda *arrays: np.hstack(arrays).T)
        terms = [layers.matrix_product(builder, joined, weights), *self._biases(gate, biased)]
        return layers.signed_sum(builder, terms, [1] * len(terms))

    def _biases(self, gate: int, biased: Sequence[int]) -> list[Value]:
        if not self.call.has(_B):
            return []
        gates = self.call.value(_R).shape[1] // self.units
        first, *others = (self._block(_B, gates + gate if position == _R else gate) for position in biased)
        if others and isinstance(first, Constant) and isinstance(second := others[0], Constant):
            return [Constant(first.stored + second.stored, first.reals + second.reals)]  # as runtimes do, once
        return [first, *others]

    def _gate(self, function: int, total: Tensor) -> Tensor:
        limit = self.call.attributes.get("clip", math.inf)
        return self.functions[function](layers.clipped(self.builder, total, -limit, limit))

    def _plus_product(self, total: Tensor, first: Value, second: Value | None) -> Tensor:
        if second is None:
            return total
        return layers.signed_sum(self.builder, [total, layers.multiplied(self.builder, first, second)], [1, 1])

    def rnn(self, x: Tensor, state: State) -> State:
        return (self._gate(0, self._sum(0, x, state[0])),)

    def gru(self, x: Tensor, state: State) -> State:
        builder, (hidden,) = self.builder, state
        update, reset = (self._gate(0, self._sum(gate, x, hidden)) for gate in (0, 1))
        if self.call.attributes.get("linear_before_reset"):
            recurrent = self._sum(2, None, hidden, [_R]) if hidden else next(iter(self._biases(2, [_R])), None)
            total = self._plus_product(self._sum(2, x, None, [_W]), reset, recurrent)
        else:
            total = self._sum(2, x, hidden and builder.products(reset, hidden))
        candidate = self._gate(1, total)
        # (1 - z) c + z h, with one product.
        change = layers.signed_sum(builder, *(([hidden, candidate], [1, -1]) if hidden else ([candidate], [-1])))
        return (self._plus_product(candidate, update, change),)

    def lstm(self, x: Tensor, state: State) -> State:
        builder, (hidden, cell) = self.builder, state

        def gate(number: int, seen: Tensor | None) -> Tensor:
            total = self._sum(number, x, hidden)
            if self.call.has(_PEEPHOLES):
                total = self._plus_product(total, self._block(_PEEPHOLES, number), seen)
            return self._gate(0, total)

        admitted = gate(0, cell)
        new_cell = builder.products(admitted, self._gate(1, self._sum(3, x, hidden)))
        if cell:
            is_coupled = self.call.attributes.get("input_forget")
            kept = (
                layers.signed_sum(builder, [admitted, Constant(np.ones(()))], [-1, 1]) if is_coupled else gate(2, cell)
            )
            new_cell = self._plus_product(new_cell, kept, cell)
        return builder.products(gate(1, new_cell), self.functions[2](new_cell)), new_cell


def _running(call: Call, steps: int, samples: int) -> Mask:
    """[step, sample, 1]: whether each sample's sequence has that step."""
    lengths = call.constant(_LENGTHS).stored if call.has(_LENGTHS) else np.full(samples, steps)
    if lengths.shape != (samples,) or not ((lengths >= 1) & (lengths <= steps)).all():
        raise InputError(f"each sequence needs a length from 1 to {steps}")
    return np.arange(steps)[:, None, None] < lengths[:, None]


def _first_state(call: Call, position: int, direction: int) -> Tensor | None:
    if not call.has(position):
        return None
    value = call.builder.move([call.value(position)], lambda array: array[direction])
    is_zero = isinstance(value, Constant) and value.computed is None and not value.stored.any()
    return None if is_zero else call.builder.as_tensor(value)


def _unrolled(cell: Callable[[_Direction, Tensor, State], State], defaults: list[str], call: Call) -> list[Value]:
    if call.attributes.get("layout"):
        raise InputError("onnxruntime cannot run it with layout=1; transpose its input instead")
    builder, x = call.builder, call.builder.as_tensor(call.value(_X))
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[call.attributes.get("direction", "forward")]
    steps, samples, _ = x.shape
    builder.count_steps(steps * len(ways))
    if steps * sum(math.prod(call.value(position).shape) for position in (_W, _R)) > MAX_UNROLLED_WEIGHTS:
        raise InputError(
            f"unrolled for its {steps} steps, it has more weights than the limit of {MAX_UNROLLED_WEIGHTS}"
        )
    running = _running(call, steps, samples)
    functions = _functions(call, defaults * len(ways))
    zero = Constant(np.zeros(()))
    positions = (_FIRST_STATE, _FIRST_CELL) if cell is _Direction.lstm else (_FIRST_STATE,)
    outputs: list[list[Value]] = []  # for each direction and step
    last_states: list[list[Value]] = []
    for number, way in enumerate(ways):
        direction = _Direction(call, number, functions[number * len(defaults) :])
        state: State = tuple(_first_state(call, position, number) for position in positions)
        own: list[Value] = []
        for step in range(steps)[::way]:
            new = [each or zero for each in cell(direction, Tensor(x.node, x.index[step]), state)]
            own.append(new[0] if running[step].all() else builder.chosen(running[step], new[0], zero))
            if not running[step].all():
                new = [builder.chosen(running[step], now, old or zero) for now, old in zip(new, state, strict=True)]
            state = tuple(map(builder.as_tensor, new))
        outputs.append(own[::way])
        last_states.append([each or zero for each in state])

    def as_sequence(*arrays: Array) -> Array:
        return np.reshape(arrays, (len(ways), steps, samples, -1)).swapaxes(0, 1)

    sequence = builder.move([each for own in outputs for each in own], as_sequence)
    ends = (builder.move(each, lambda *arrays: np.stack(arrays)) for each in zip(*last_states, strict=True))
    return [sequence, *ends]


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "GRU": partial(_unrolled, _Direction.gru, ["Sigmoid", "Tanh"]),
    "LSTM": partial(_unrolled, _Direction.lstm, ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": partial(_unrolled, _Direction.rnn, ["Tanh"]),
}
