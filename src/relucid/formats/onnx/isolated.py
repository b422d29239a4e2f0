"""One ONNX node as a graph of its own, with its first input as the variable."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relucid.core.arrays import Array, Shape
from relucid.core.rounding import EPSILON, Reals
from relucid.formats.onnx.values import Call, TensorBuilder, Value
from relucid.graph.graph import INPUT
from relucid.graph.intervals import propagate


class Isolated:
    def __init__(self, rule: Callable[[Call], Value | list[Value]], call: Call, shape: Shape, output: int = 0) -> None:
        builder = TensorBuilder(shape, call.builder.dtype)
        result = rule(replace(call, builder=builder, inputs=[builder.whole(INPUT, shape), *call.inputs[1:]]))
        self._result = builder.as_tensor(result[output] if isinstance(result, list) else result)
        self._graph = builder.build()

    def evaluate(self, operand: Array) -> Array:
        return np.asarray(self._graph.evaluate(operand.reshape(-1, 1))[self._result.node][:, 0][self._result.index])

    def on(self, operand: Reals) -> Reals:
        centre, radius, node = operand.value.ravel(), operand.radius.ravel(), self._result.node
        enclosure = propagate(
            self._graph, np.nextafter(centre - radius, -np.inf), np.nextafter(centre + radius, np.inf)
        )
        value, index = self.evaluate(operand.value), self._result.index
        error = np.maximum(enclosure.high[node][index] - value, value - enclosure.low[node][index]) * (1 + 2 * EPSILON)
        return Reals(value, np.asarray(error), lambda: self.evaluate(operand.exact))
