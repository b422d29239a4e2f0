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


def chain(shape, *steps, opset=19, dtype=np.float32, weights_are_inputs=False):
    nodes, weights, last = [], [], "X"
    for number, step in enumerate(steps):
        names = []
        for given in step.inputs:
            if not isinstance(given, str):
                array = np.asarray(given)
                array = array.astype(dtype) if array.dtype.kind == "f" else array
                weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
            names.append(given if isinstance(given, str) else weights[-1].name)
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
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def dense(weights, bias=None, **options):
    weights = np.atleast_2d(np.array(weights, dtype=float))
    return node("Gemm", weights, np.zeros(len(weights)) if bias is None else np.array(bias, float), transB=1, **options)


RELU = node("Relu")
IDENTITY = chain([1, 1], dense(1))


def perceptron(seed, *widths):
    random, steps = np.random.default_rng(seed), []
    for before, after in itertools.pairwise(widths):
        steps += [dense(random.normal(0, (2 / before) ** 0.5, (after, before)), random.normal(0, 0.1, after)), RELU]
    return chain([1, widths[0]], *steps[:-1])


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    port = session.get_inputs()[0]
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    dtype = {"tensor(double)": np.float64, "tensor(float16)": np.float16}.get(port.type, np.float32)
    return np.array([session.run(None, {port.name: np.reshape(x, shape).astype(dtype)})[0].ravel() for x in inputs])


def assert_encloses_onnxruntime(model, points):
    executed = as_executed(relucid.load_network(model))
    for point, theirs in zip(points.astype(float), run(model, points), strict=True):
        with np.errstate(all="ignore"):
            enclosure = propagate(executed.graph, point, point)
        low, high = (executed.variables["Y"].read(end) for end in (enclosure.low, enclosure.high))
        assert (low <= theirs).all() and (theirs <= high).all()


def vnnlib(inputs, outputs, *assertions):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    return "".join([*(f"(declare-const {name} Real)\n" for name in names), *(f"(assert {a})\n" for a in assertions)])


def unit_box(inputs):
    return [bound for i in range(inputs) for bound in (f"(>= X_{i} 0)", f"(<= X_{i} 1)")]


def save(folder, model, text):
    onnx.save(model, folder / "net.onnx")
    (folder / "query.vnnlib").write_text(text)
    return folder / "net.onnx", folder / "query.vnnlib"
