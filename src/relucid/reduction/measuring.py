"""What a model costs: its parameters, and the time that onnxruntime takes on it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from relucid.core.arrays import Array
from relucid.formats.onnx.preparation import in_float32, without_labels
from relucid.formats.onnx.runtime import NoKernel, Session
from relucid.formats.onnx.values import Constant, Tensor
from relucid.formats.writers.editing import attribute_of
from relucid.reduction.draft import Draft

_LEAST_RUNS, _MOST_RUNS = 7, 60
_TIMING_SECONDS = 0.3
# The positions of inputs that hold parameters, beside layers' weights and biases.
_PARAMETERS = {
    "BatchNormalization": (1, 2),
    "ConvInteger": (1,),
    "GRU": (3,),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "LSTM": (3, 7),
    "MatMulInteger": (1,),
    "MatMulIntegerToFloat": (1, 6),
    "PRelu": (1,),
    "QGemm": (3, 6),
    "QLinearConv": (3, 8),
    "QLinearMatMul": (3,),
    "RMSNormalization": (1,),
    "RNN": (3,),
}
_ARITHMETIC = "Add", "Concat", "Mul"
_ALIASES = "Identity", "Transpose"  # by which exporters write a further use of one parameter


def parameters_of(draft: Draft, rounded: Mapping[str, Array]) -> list[Array]:
    """The arrays that training sets, each once: weights, biases, normalisations' scales and shifts, and embeddings.

    `rounded` has the weights that take the place of the draft's own, by their layers' `weights_name`.
    """
    nodes, values = draft.model.graph.node, draft.values
    found: dict[str, Array] = {}
    aliased: dict[str, str] = {}  # the name that an alias stands for
    places = {(index, position) for index, node in enumerate(nodes) for position in _PARAMETERS.get(node.op_type, ())}
    for layer in draft.layers:
        if layer.position is None:
            weights = rounded.get(layer.weights_name, layer.weights)
            found[layer.weights_name] = np.append(weights, attribute_of(layer.node, "intercepts", []))
            continue
        places.add((layer.index, layer.position))
        if layer.bias and nodes[layer.bias.index].op_type != "BatchNormalization":
            places.add((layer.bias.index, layer.bias.position))
    after_layers = {layer.result for layer in draft.layers} | {nodes[index].output[0] for index, _ in places}
    for index, node in enumerate(nodes):
        if node.op_type in _ALIASES:
            aliased[node.output[0]] = aliased.get(node.input[0], node.input[0])
        is_hidden = not after_layers.isdisjoint(node.input) and isinstance(values.get(node.output[0]), Tensor)
        after_layers.update(node.output if is_hidden else ())
        for position, name in enumerate(node.input):
            if isinstance(value := values.get(name), Constant):
                is_embedding = is_hidden and node.op_type in _ARITHMETIC and _looks_learnt(value.stored)
                if is_embedding or (index, position) in places:
                    found[aliased.get(name, name)] = rounded.get(name, value.stored)
    return list(found.values())


def _looks_learnt(array: Array) -> bool:
    """Whether a constant is no shape, no single number and no mask."""
    return array.dtype.kind == "f" and len(np.unique(array)) > 2


def session_of(model: onnx.ModelProto, draft: Draft, with_labels: bool = False) -> Session:
    """A model with the ports of a draft, in onnxruntime. Without its labels, it gives the network's outputs."""
    model = model if with_labels else without_labels(model)
    outputs = [port.name for port in model.graph.output] if with_labels else draft.outputs
    try:
        return Session(model.SerializeToString(), draft.input_shapes, outputs)
    except NoKernel:
        if draft.network.element_type != "float64":
            raise
        # onnxruntime has no float64 Conv, for one.
        return Session(in_float32(model).SerializeToString(), draft.input_shapes, outputs)


def latencies(sessions: Sequence[Session], point: Array) -> list[float]:
    """The median seconds of one run on a flat input, on one thread. The models take turns, to be fair."""
    timers = [session.latency_of(point) for session in sessions]
    times = [list[float]() for _ in sessions]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for run in range(_MOST_RUNS):
        if run >= _LEAST_RUNS and time.perf_counter() > deadline:
            break
        for timer, own in zip(timers, times, strict=True):
            own.append(timer())
    return list(map(statistics.median, times))
