"""Damaged copies of our own sample files: each gets an answer, or one line and exit status 2.

RELUCID_TEST_SEEDS=2000 makes this a long run.
"""

import gzip
import io
import os
import re
from copy import deepcopy
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, call
from formats import test_onnx
from models import chain, perceptron, unit_box, vnnlib
from onnx import helper, numpy_helper
from ops import test_logic
from PIL import Image
from search import test_quantized

SEEDS = int(os.environ.get("RELUCID_TEST_SEEDS", 40))
LIMITS = "--timeout 5 --threads 1"
WORDS = [
    *"( ) () [ ] [] [0] [0,9] [999999999999] , ,, ; \" ' | # - . * / + = == <= > and or not => distinct true".split(),  # noqa: SIM905
    *"0 1 -1 -0 2.5 1e308 -1e308 1e309 1e-400 1e39 4294967296 nan inf -inf 1e 0x10 1_0 \u0663 \xb2 \xe9".split(),  # noqa: SIM905
    *("", " ", "\n", "\r", "\t", "\0", "\ufeff", "9" * 400, "9" * 5000, "x" * 300),
]
INTEGERS = [0, 0, 1, 1, 2, 3, 4, 7, -1, -1, -2, -5, 100, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-45, 1e9, 3e38, -3e38, np.nan, np.inf, -np.inf]
TYPES = [np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64, np.uint64, bool, np.complex64]
RLV = """Input a
Input b
ReLU r 0.5 1.0 a -1.0 b
Linear l -1 2 a 0.25 r
MaxPool m r l
Assert <= 0 1 a
Assert >= 1 1 a
Assert <= 0 1 b
Assert >= 1 1 b
Assert <= 1.25 1 m -1 a
"""


def damaged_bytes(random, content):
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = int(len(content) * random.random() ** 2)  # headers come first
        content[at : at + random.choice([0, 1, 1, 1, 1, 4, len(content)])] = random.randbytes(random.choice([0, 1, 1]))
    return bytes(content)


def damaged_text(random, text):
    if random.random() < 0.1:
        return damaged_bytes(random, text.encode())
    pieces = re.findall(r"[\w.-]+|\W", text) if random.random() < 0.85 else text.splitlines(keepends=True)
    for _ in range(random.choice([1, 1, 2, 3])):
        at = random.choice([at for at, piece in enumerate(pieces) if piece != " "])
        pieces[at] = random.choice([random.choice(WORDS), random.choice(pieces), pieces[at] * 2, random.choice(WORDS)])
    return "".join(pieces).encode()


def damaged_array(random, array):
    array, change = array.copy(), random.randrange(6)
    with np.errstate(all="ignore"):
        if change < 3 and array.size:
            value = np.array(random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
            place = ... if change == 0 else random.randrange(array.size)  # every element, or one
            array.flat[place] = value.astype(array.dtype)
            return array
        if change == 3:
            return array.real.astype(random.choice(TYPES))
    return random.choice([array.T, array[None], array.ravel(), np.resize(array, random_shape(random))])


def random_shape(random):
    return [random.choice([0, 1, 1, 2, 3]) for _ in range(random.randrange(5))]


def damage_attribute(random, node):
    schema = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    name = random.choice([*sorted(schema), *(each.name for each in node.attribute)] or ["axis"])
    values = {
        "INT": random.choice(INTEGERS),
        "INTS": random.choices(INTEGERS, k=random.choice([1, 2, 2, 2, 4, 4])),
        "FLOAT": random.choice(FLOATS),
        "FLOATS": random.choices(FLOATS, k=random.choice([1, 4])),
        "STRING": random.choice([b"", b"\xff", "SAME_LOWER", "VALID", "linear", "edge", "wrap", "tanh", "ii->", "..."]),
    }
    kind = schema[name].type.name if name in schema and random.random() < 0.9 else None
    kept = [deepcopy(each) for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend(kept)
    if kind not in values:
        kind = random.choice(list(values))
    if random.random() < 0.9:  # or else the attribute is only taken away
        node.attribute.append(helper.make_attribute(name, values[kind]))


def damage_graph(random, model):
    graph, change = model.graph, random.randrange(12)
    node = random.choice(graph.node)
    port = random.choice([graph.input[0], graph.output[0]]).type.tensor_type
    names = ["", "X"]
    names += [each.name for each in graph.initializer]
    names += [output for each in graph.node for output in each.output]
    if change < 3 and graph.initializer:
        tensor = random.choice(graph.initializer)
        tensor.CopyFrom(numpy_helper.from_array(damaged_array(random, numpy_helper.to_array(tensor)), tensor.name))
    elif change < 7:
        damage_attribute(random, node)
    elif change == 7:
        node.op_type = random.choice(random.choice(models()).graph.node).op_type
    elif change == 8:
        ends = random.choice([node.input, node.input, node.output])
        at = random.randrange(len(ends) + 1)
        ends[at : at + 1] = random.choices(names, k=random.randrange(3))
    elif change == 9:
        sizes = random.choice([random_shape(random), [1, random.choice(INTEGERS)]])
        port.CopyFrom(helper.make_tensor_type_proto(random.choice([1, 1, 1, 10, 11, 0, 99]), sizes).tensor_type)
    elif change == 10:
        model.opset_import[0].version = random.choice([0, 1, 6, 7, 10, 11, 13, 18, 21, 23, 999])
    else:
        graph.output.add(name=random.choice(names))


@cache
def models():
    jumps = [chain([1, 2], test_logic.MIXED, *steps) for steps in test_logic.MODELS.values()]
    return [*test_onnx.MODELS.values(), *jumps]


@cache
def quantized_models():
    written = [{"per_channel": True}, {"quant_format": "QOperator", "activation_type": "QUInt8"}, {"dynamic": True}]
    return [
        *(test_quantized.random_network(seed)[0] for seed in range(3)),
        *(test_quantized.quantized_by_onnxruntime(Path(), test_quantized.convolutional(), **each) for each in written),
    ]


def graph(random, samples=models):
    model = deepcopy(random.choice(samples()))
    if random.random() < 0.15:
        content = damaged_bytes(random, model.SerializeToString())
    else:
        for _ in range(random.choice([1, 1, 2])):
            damage_graph(random, model)
        content = model.SerializeToString()
    size = np.prod([max(each.dim_value, 1) for each in model.graph.input[0].type.tensor_type.shape.dim], dtype=float)
    size = int(min(size, 200))
    Path("net.onnx").write_bytes(content)
    Path("box.vnnlib").write_text(vnnlib(size, 1, *unit_box(size), "(>= Y_0 -1000)"))
    return f"{random.choice(['verify', 'bounds'])} box.vnnlib --network net.onnx {LIMITS}"


def quantized_graph(random):
    return graph(random, quantized_models)


def vnnlib_1(random, sample="brakes_in_time.vnnlib"):
    Path("query.vnnlib").write_bytes(damaged_text(random, re.sub(";.*", "", (EXAMPLES / sample).read_text())))
    return f"{random.choice(['verify', 'verify', 'bounds'])} query.vnnlib --network braking.onnx {LIMITS}"


def vnnlib_2(random):
    return vnnlib_1(random, "brakes_smoothly.vnnlib")


def rlv(random):
    Path("query.rlv").write_bytes(damaged_text(random, RLV))
    return random.choice([f"verify query.rlv {LIMITS}", "export query.rlv --to lp --out query.lp"])


def instances(random):
    named = "\"[('f', 'braking.onnx')]\",never_brakes_early.vnnlib,1\n"
    Path("rows.csv").write_bytes(damaged_text(random, (EXAMPLES / "instances.csv").read_text() + named))
    return f"batch rows.csv --out out.csv {LIMITS}"


def samples(random):
    pixels, labels = np.arange(32, dtype=np.uint8).reshape(2, 4, 4) * 7, np.array([1, 0])
    kind, buffer = random.choice(["csv", "npy", "npz", "png", "jpeg", "bmp", "idx", "npy.gz"]), io.BytesIO()
    is_odd = kind in ("npy", "npz") and random.random() < 0.5
    inputs = damaged_array(random, pixels / 255) if is_odd else pixels
    if kind == "csv":
        rows = [["label", *"abcdefghijklmnop"], *np.column_stack([labels, pixels.reshape(2, -1) / 256])]
        content = damaged_text(random, "\n".join(",".join(map(str, row)) for row in rows[random.randrange(2) :]))
    elif kind == "idx":
        content = b"\0\0\x08\x03" + np.array(pixels.shape, ">u4").tobytes() + pixels.tobytes()
    elif kind == "npz":
        np.savez_compressed(buffer, x=inputs, y=damaged_array(random, labels) if random.random() < 0.3 else labels)
    elif "npy" in kind:
        np.save(buffer, inputs)
    else:
        Image.fromarray(pixels[0]).save(buffer, kind)
    content = buffer.getvalue() or content
    content = gzip.compress(content, mtime=0) if kind == "npy.gz" else content
    Path(f"data.{kind}").write_bytes(content if is_odd or kind == "csv" else damaged_bytes(random, content))
    ask = f"robust image.onnx --epsilon 0.001 {LIMITS}"
    reduce = "reduce image.onnx --method prune-units --amount 0.5 --refit --out small.onnx"
    return random.choice([f"{ask} --index 0 --input", f"{ask} --data", f"{reduce} --data"]) + f" data.{kind}"


@cache
def finished_study(line):
    assert call(line)[0] == 0
    return Path("study/results.csv").read_text()


def study_results(random):
    line = f"study image.onnx --methods prune-weights --amounts 0.5 --class 1 --deltas 0 99 --out study {LIMITS}"
    content = damaged_text(random, finished_study(line))
    Path("study/results.csv").write_bytes(content)
    return line


def lay_out_samples():
    for path in EXAMPLES.glob("*.*"):
        Path(path.name).write_bytes(path.read_bytes())
    model = perceptron(0, 16, 4, 2)
    model.graph.node.insert(0, helper.make_node("Flatten", ["image"], ["X"]))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 4, 4]))
    onnx.save(model, "image.onnx")


def fault(line):
    status, _, message = call(line)
    is_answer = status == 0 and "while the input was being read" not in message
    return None if is_answer or (status == 2 and len(message.splitlines()) == 1) else message


KINDS = [vnnlib_1, vnnlib_2, rlv, instances, samples, graph, quantized_graph, study_results]


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_or_one_line(kind, tmp_path, monkeypatch, few_samples):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("relucid.api.studies.study_page", lambda *_: b"")  # drawing takes longer than all the rest
    lay_out_samples()
    seeds = range(SEEDS // 4 if kind is study_results else SEEDS)
    assert {seed: message for seed in seeds if (message := fault(kind(Random(seed))))} == {}
