"""onnxruntime, the independent judge of what a model computes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx

from relucid.basics.arrays import Array, Shape
from relucid.basics.errors import InputError

# Official builds report usage to their maker, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_SILENT = 4


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise InputError(f"onnxruntime cannot run it: {str(error).rpartition(' : ')[2][:300]}") from None


class Session:
    """A model with default optimisations, as users run it. Calling it maps a flat input to a flat output."""

    def __init__(self, model: bytes, input_shapes: Mapping[str, Shape], outputs: Sequence[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _SILENT
        options.intra_op_num_threads = 1
        self._input_shapes, self._outputs = input_shapes, list(outputs)
        with _refusals():
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with _refusals():
            return self._session.run(self._outputs, feeds)

    def __call__(self, inputs: Array) -> Array:
        feeds = {}
        for name, shape in self._input_shapes.items():
            own, inputs = np.split(inputs, [int(np.prod(shape))])
            feeds[name] = own.reshape(shape)
        return np.concatenate([output.ravel() for output in self.run(feeds)])


def run_node(node: onnx.NodeProto, inputs: Mapping[str, Array], model: onnx.ModelProto) -> Sequence[Array]:
    """The outputs of one node of `model` on constant inputs."""
    helper = onnx.helper
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "fold", ports, results)
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    session = Session(single.SerializeToString(), {}, node.output)
    return session.run({name: value.copy() for name, value in inputs.items()})
