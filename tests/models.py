"""Small ONNX models and queries, written compactly."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import relucid
from relucid.formats.onnx.runtime import onnxruntime  # loaded with its telemetry off
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate


@dataclass
class Step:
    """One node of a `chain`. The fields are the arguments of `node`."""

    op: str
    inputs: tuple
    attributes: dict
    source: object
    name: object
    position: int


def node(op, *inputs, source=..., name=None, position=0, **attributes):
    """A node that takes the last result (or `source`, or None for nothing) at `position`, among `inputs`.

    An input is a tensor's name or a constant. Integer arrays stay integers. `name` may list several outputs.
    """
    return Step(op, inputs, attributes, source, name, position)


def learnt(op, **attributes):
    """A node of `ai.onnx.ml`."""
    return node(op, domain="ai.onnx.ml", **attributes)


def shaped(*shape, **options):
    return node("Reshape", np.array(shape), **options)


def _as_tensor(constant, dtype, name):
    array = np.asarray(constant)
    if array.dtype.kind == "f":
        array = array.astype(dtype)
    return numpy_helper.from_array(array, name)


def chain(shape, *steps, opset=19, dtype=np.float32, weights_are_inputs=False):
    """A model whose input "X" has this shape, and whose output is the last step's result."""
    nodes, weights, last = [], [], "X"
    for number, step in enumerate(steps):
        names = []
        for given in step.inputs:
            if isinstance(given, str):
                names.append(given)
            else:
                weights.append(_as_tensor(given, dtype, f"w{len(weights)}"))
                names.append(weights[-1].name)
        if step.source is not None:
            names.insert(step.position, last if step.source is ... else step.source)
        outputs = step.name if isinstance(step.name, list) else [step.name or f"t{number}"]
        nodes.append(helper.make_node(step.op, names, outputs, name=f"n{number}", **step.attributes))
        last = outputs[0]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ports = [helper.make_tensor_value_info("X", kind, shape)]
    if weights_are_inputs:
        ports += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    graph = helper.make_graph(nodes, "test", ports, [helper.make_tensor_value_info(last, kind, None)], weights)
    opsets = [helper.make_opsetid("", opset)]
    if any(each.domain == "ai.onnx.ml" for each in nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def parsed(text, opset=19):
    """A model from ONNX's text form of a graph, and of any functions in the domain "own"."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')


def dense(weights, bias=None, **options):
    """A Gemm with weights as [output, input]. A single row or a single number will do."""
    weights = np.atleast_2d(np.array(weights, dtype=float))
    bias = np.zeros(len(weights)) if bias is None else np.array(bias, float)
    return node("Gemm", weights, bias, transB=1, **options)


RELU = node("Relu")
IDENTITY = chain([1, 1], dense(1))


def perceptron(seed, *widths):
    """Random dense layers with ReLUs between them. The first width is that of the input."""
    random, steps = np.random.default_rng(seed), []
    for before, after in itertools.pairwise(widths):
        weights = random.normal(0, (2 / before) ** 0.5, (after, before))
        steps += [dense(weights, random.normal(0, 0.1, after)), RELU]
    return chain([1, widths[0]], *steps[:-1])


def run(model, inputs):
    """onnxruntime's outputs, [input, output element], on each of these inputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # a pool's threads would spin between the calls
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    port = session.get_inputs()[0]
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    dtype = {"tensor(double)": np.float64, "tensor(float16)": np.float16}.get(port.type, np.float32)
    feeds = ({port.name: np.reshape(each, shape).astype(dtype)} for each in inputs)
    return np.array([session.run(None, feed)[0].ravel() for feed in feeds])


def assert_encloses_onnxruntime(model, points):
    """At each point, the intervals that allow for a runtime's rounding hold what onnxruntime gives."""
    executed = as_executed(relucid.load_network(model))
    for point, theirs in zip(points.astype(float), run(model, points), strict=True):
        with np.errstate(all="ignore"):
            enclosure = propagate(executed.graph, point, point)
        low, high = (executed.variables["Y"].read(end) for end in (enclosure.low, enclosure.high))
        assert (low <= theirs).all() and (theirs <= high).all()


def vnnlib(inputs, outputs, *assertions):
    """The text of a VNN-LIB 1.0 query with so many inputs and outputs."""
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    lines = [f"(declare-const {name} Real)\n" for name in names]
    lines += [f"(assert {assertion})\n" for assertion in assertions]
    return "".join(lines)


def unit_box(inputs):
    """Assertions for `vnnlib` that keep every input in [0, 1]."""
    return [bound for i in range(inputs) for bound in (f"(>= X_{i} 0)", f"(<= X_{i} 1)")]


def save(folder, model, text):
    """Write a model and a query's text, and give the two paths."""
    onnx.save(model, folder / "net.onnx")
    (folder / "query.vnnlib").write_text(text)
    return folder / "net.onnx", folder / "query.vnnlib"
