"""onnxruntime, the independent judge of what a model computes."""

import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from relucid.core.arrays import Array, Shape
from relucid.core.errors import InputError
from relucid.formats.onnx.weights import port_for
from relucid.formats.outputs import writing

# Official builds report usage to their maker, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_SILENT = 4
_INDEX_OUT_OF_RANGE = re.compile("out of data bounds|Out of range value in index")
_OLDEST_OPSET = 7
# Older releases compute something else: they fuse a Pad into a MaxPool, and a float64 scale into a product as float32.
_OLDEST_RELEASE = (1, 32)
# These make float operators of onnxruntime's own, after its integer kernels have been chosen.
_FLOAT_FUSIONS = [
    "AttentionFusion",
    "BiasGeluFusion",
    "BiasSoftmaxFusion",
    "ConvActivationFusion",
    "DynamicQuantizeMatMulFusion",
    "FastGeluFusion",
    "GeluFusionL2",
    "GemmActivationFusion",
    "LayerNormFusionL2",
    "MatMulIntegerToFloatFusion",
    "MatMulScaleFusion",
    "MatmulTransposeFusion",
    "QuickGeluFusion",
    "SimplifiedLayerNormFusion",
    "SkipLayerNormFusion",
]


class NoKernel(InputError):
    """The model is valid, but onnxruntime lacks one of its operators, at least in that type."""


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base class
        kind = NoKernel if type(error).__name__ == "NotImplemented" else InputError
        raise kind(f"onnxruntime cannot run it: {str(error).rpartition(' : ')[2][:300]}") from None


def _options() -> onnxruntime.SessionOptions:
    # Another distribution, such as onnxruntime-gpu, can put an old release in place of the one that we require.
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST_RELEASE:
        least = ".".join(map(str, _OLDEST_RELEASE))
        raise InputError(f"onnxruntime {onnxruntime.__version__} miscomputes some models; install {least} or later")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    options.intra_op_num_threads = 1
    return options


def quick_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    """For one of many small models that run in turn. Between its runs it holds no working memory, and no core."""
    options = _options()
    options.intra_op_num_threads, options.enable_cpu_mem_arena, options.enable_mem_pattern = threads, False, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def optimised(model: bytes, is_plain: bool = True) -> onnx.ModelProto | None:
    """The graph that onnxruntime runs by default, if it can show that.

    With `is_plain`, it is taken before changes of layout and float fusions, so that the importer can read it.
    """
    options = _options()
    disabled = _FLOAT_FUSIONS if is_plain else []
    if is_plain:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with writing("a temporary file"), tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "model.onnx")
        try:
            with _refusals():
                onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
        except InputError:
            with open(options.optimized_model_filepath, "ab") as file:  # onnxruntime does not say if the disk is full
                file.write(model)
            return None
        return onnx.load_model(options.optimized_model_filepath)


def opset_range() -> tuple[int, int]:
    """The oldest opset that onnxruntime promises to run, and the newest that this one accepts."""
    newest, node = onnx.defs.onnx_opset_version(), onnx.helper.make_node("Relu", ["x"], ["y"])
    while newest > _OLDEST_OPSET:
        with suppress(InputError):
            host = onnx.ModelProto(ir_version=7, opset_import=[onnx.helper.make_opsetid("", newest)])
            run_node(node, {"x": np.zeros(1, np.float32)}, host)
            break
        newest -= 1
    return _OLDEST_OPSET, newest


class Session:
    """A model with default optimisations, as users run it, or with none. It maps a flat input to a flat output."""

    def __init__(
        self, model: bytes, input_shapes: Mapping[str, Shape], outputs: Sequence[str], as_written: bool = False
    ) -> None:
        options = _options()
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.input_shapes, self.outputs = input_shapes, list(outputs)
        self._arguments = model, input_shapes, outputs, as_written
        with _refusals():
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __reduce__(self) -> tuple[object, ...]:
        return Session, self._arguments

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs are NaN where a OneHotEncoder stops the runtime at a category that it does not know."""
        try:
            with _refusals():
                return self._session.run(self.outputs, feeds)
        except InputError as error:
            if "Unknown Category" not in str(error) or not self.input_shapes:
                raise
        return [np.full(output.shape, np.nan, np.float32) for output in self._with_any_category.run(feeds)]

    @cached_property
    def _with_any_category(self) -> "Session":
        model = onnx.load_from_string(self._arguments[0])
        for node in (each for each in model.graph.node if each.op_type == "OneHotEncoder"):
            for attribute in (each for each in node.attribute if each.name == "zeros"):
                attribute.i = 1
        return Session(model.SerializeToString(), {}, self.outputs)

    @cached_property
    def _types(self) -> dict[str, np.dtype[Any]]:
        kinds = {port.name: port.type.removeprefix("tensor(")[:-1].upper() for port in self._session.get_inputs()}
        numbers = {name: onnx.TensorProto.DataType.Value(kind) for name, kind in kinds.items()}
        return {name: onnx.helper.tensor_dtype_to_np_dtype(number) for name, number in numbers.items()}

    def sample(self) -> tuple[list[Array], list[Array]]:
        """An array of the shape and type of each input, and of each output."""
        feeds = {name: np.zeros(shape, self._types[name]) for name, shape in self.input_shapes.items()}
        return list(feeds.values()), self.run(feeds)

    def latency_of(self, point: Array) -> Callable[[], float]:
        """A function that runs the model on this flat input, and gives the seconds that it took."""
        parts = np.split(point, np.cumsum(list(map(math.prod, self.input_shapes.values())))[:-1])
        ports = zip(self.input_shapes.items(), parts, strict=True)
        feeds = {name: part.reshape(shape).astype(self._types[name]) for (name, shape), part in ports}

        def seconds() -> float:
            start = time.perf_counter()
            self._session.run(self.outputs, feeds)
            return time.perf_counter() - start

        with _refusals():
            seconds()  # the first run is slower
        return seconds

    def __call__(self, inputs: Array) -> Array:
        """The outputs are NaN if an integer input gets a value that its type lacks, or an index is out of range."""
        feeds = {}
        for name, shape in self.input_shapes.items():
            size, dtype = math.prod(shape), self._types[name]
            feeds[name], inputs = inputs[:size].reshape(shape), inputs[size:]
            if dtype.kind == "f":
                feeds[name] = feeds[name].astype(dtype, copy=False)
            else:
                with np.errstate(invalid="ignore"):
                    given, feeds[name] = feeds[name], feeds[name].astype(dtype)
                if not np.array_equal(given, feeds[name]):
                    return self._no_outputs.copy()
        try:
            return np.concatenate([output.ravel() for output in self.run(feeds)])
        except InputError as error:
            if not _INDEX_OUT_OF_RANGE.search(str(error)):
                raise
            return self._no_outputs.copy()

    @cached_property
    def _no_outputs(self) -> Array:
        return np.full(sum(output.size for output in self.sample()[1]), np.nan)


def _alone(
    node: onnx.NodeProto, constants: Mapping[str, Array], inputs: Mapping[str, Array], model: onnx.ModelProto
) -> Session:
    """One node of `model`. `inputs` has a sample of each input that is no constant."""
    helper = onnx.helper
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    ports = [port_for(name, value) for name, value in inputs.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "alone", ports, results, weights)
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return Session(single.SerializeToString(), {}, list(filter(None, node.output)))


def run_node(node: onnx.NodeProto, inputs: Mapping[str, Array], model: onnx.ModelProto) -> Sequence[Array]:
    """The outputs of one node of `model` on constant inputs."""
    # An empty tensor stands for an input that is left out, but only as an initializer.
    empty = {name: value for name, value in inputs.items() if not value.size}
    feeds = {name: value.copy() for name, value in inputs.items() if value.size}
    return _alone(node, empty, feeds, model).run(feeds)


def kernel_of(
    node: onnx.NodeProto, model: onnx.ModelProto, inputs: Sequence[Array | None], varying: Sequence[int]
) -> Callable[[Array], Array]:
    """One node of `model` with other inputs, as a function of the first that is `varying`.

    The rest are constants, as in the model, since onnxruntime has special kernels for constant weights.
    """
    names = ["" if value is None else f"input {position}" for position, value in enumerate(inputs)]
    renamed = onnx.helper.make_node(node.op_type, names, ["output"], domain=node.domain)
    renamed.attribute.extend(node.attribute)
    constants = {name: value for name, value in zip(names, inputs, strict=True) if value is not None}
    feeds = {names[position]: constants.pop(names[position]) for position in varying}
    session = _alone(renamed, constants, feeds, model)
    return lambda value: session.run(feeds | {names[varying[0]]: value})[0]
