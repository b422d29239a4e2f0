"""Each limit of docs/inputs.md, from just below and just above, under a cap on memory and time."""

import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest
from commands import call, linux_only, memory_cap
from models import IDENTITY, RELU, chain, node, perceptron, save, unit_box, vnnlib

from relucid import InputError, load_network
from relucid.formats.files import read_bytes
from relucid.formats.writers.onnx_model import as_onnx

pytestmark = linux_only
VERIFY = "verify query.vnnlib --network net.onnx --threads 1 --timeout 20"


@pytest.fixture(autouse=True)
def capped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asking("true")
    with memory_cap(2**30):
        yield


def asking(condition, model=IDENTITY, inputs=1):
    save(Path(), model, vnnlib(inputs, 1, *unit_box(inputs), condition))


def computing(*steps, shape=(1, 1)):
    asking("(>= Y_0 -1)", chain(shape, *steps))


def refusal(line=VERIFY):
    status, out, message = call(line)
    assert (status, out, message.count("\n")) == (2, "", 1)
    return message


def alternating(levels):
    """A formula in which `or` and `and` take turns, nested so deep."""
    junctions = itertools.islice(itertools.cycle(["or", "and"]), levels)
    openings = "".join(f"({junction} (>= Y_0 0.5) " for junction in junctions)
    return openings + "(> Y_0 0)" + ")" * levels


def declaring(networks, degree=1):
    """Write a query on so many copies of one network, which asserts a product of this degree."""
    parts = []
    for i in range(networks):
        relation = "(equal-to f0)" if i > 0 else ""
        ports = f"(declare-input X{i} real [1]) (declare-output Y{i} real [1])"
        parts.append(f"(declare-network f{i} {relation} {ports})")
    parts += [f"(assert (<= 0 X{i}[0] 1))" for i in range(networks)]
    Path("query.vnnlib").write_text("".join(parts) + f"(assert (> (* {'Y0[0] ' * degree}) 0))")


LIMITS = {  # by what the refusal says: the limit, and how to make an input of a given size
    "5000 levels deep": (5000, lambda n: asking(f"(>= Y_0 {'(- ' * (n - 2)}0.5{')' * (n - 1)}")),
    "100 levels deep": (100, lambda n: asking(f"(not {alternating(n)})")),
    "200 arguments": (200, lambda n: asking(f"(distinct Y_0 {' '.join(map(str, range(n - 1)))})")),
    "1100 digits": (1100, lambda n: asking(f"(>= Y_0 0.{'3' * (n - 2)})")),
    "range of float64": (308, lambda n: asking(f"(<= Y_0 1e{n})")),
    "100 networks": (100, declaring),
    "degree over 32": (32, lambda n: declaring(1, n)),
    "limit of 64": (64, lambda n: computing(node("Pow", float(n)))),
}


@pytest.mark.parametrize("said", LIMITS)
def test_below_and_above(said):
    limit, make = LIMITS[said]
    make(limit)
    assert call(VERIFY)[1].startswith("sat\n")
    make(limit + 1)
    assert said in refusal()


def constant(op, *operands):
    return [node(op, *operands, source=None), node("Add", "X")]


LONG = 2**13 + 1
ROW, COLUMN = node("Expand", np.array([1, LONG])), np.ones((LONG, 1))
OVERSIZED = {
    "Expand": [node("Expand", np.array([1, 2**26 + 1]))],
    "Tile": [node("Tile", np.array([LONG, LONG]))],
    "Pad": [node("Pad", np.array([0, 0, LONG, LONG]))],
    "Gather": [ROW, node("Gather", np.zeros(LONG, int))],
    "Add": [ROW, node("Add", COLUMN)],
    "CumSum": [ROW, node("CumSum", np.array(1))],
    "ConstantOfShape": constant("ConstantOfShape", np.array([LONG, LONG])),
    "Range": constant("Range", 0.0, 1e30, 1.0),
    "OneHot": constant("OneHot", np.array([0]), np.array([2**30]), [0.0, 1.0]),
    **{op: constant(op, COLUMN, COLUMN.T) for op in ("Mul", "MatMul", "Max", "Pow")},
}


@pytest.mark.parametrize("op", OVERSIZED)
def test_an_oversized_tensor_is_refused_before_it_is_made(op):
    computing(*OVERSIZED[op])
    assert f"({op}): a tensor of" in refusal()


def test_a_tensor_within_the_limit_that_memory_cannot_hold():
    computing(RELU, shape=(1, 2**26))
    with memory_cap(2**28):
        assert "not enough memory" in refusal()


def test_too_many_products_to_write_out():
    model = chain([1, 1], node("Expand", np.array([129, 129]), name="square"), node("MatMul", "square"))
    with pytest.raises(InputError, match=f"the limit is {2**21}"):
        as_onnx(load_network(model).graph)


def test_too_many_correlated_units():
    asking("true", perceptron(0, 1, 4097, 1))
    assert "4096" in refusal(
        "reduce net.onnx --query query.vnnlib --method prune-correlation --amount 0.5 --out a.onnx"
    )


def test_too_many_weights_to_export():
    layers = [node("Conv", np.ones((64, channels, 3, 3)), pads=[1] * 4) for channels in (1, 64)]
    asking("(>= Y_0 0)", chain([1, 1, 22, 22], *layers), 22 * 22)
    assert f"limit of {2**24}" in refusal("export query.vnnlib --network net.onnx --to smt2 --out query.smt2")


@pytest.mark.parametrize(
    ("name", "size", "line"),
    [
        ("query.vnnlib", 2**28, VERIFY),
        ("net.onnx", 2**31, VERIFY),
        ("data.npy", 2**31, "radius good.onnx --input data.npy"),
    ],
)
def test_an_oversized_file_is_refused_unread(name, size, line):
    Path("good.onnx").write_bytes(perceptron(0, 1, 2).SerializeToString())
    with open(name, "ab") as file:
        file.truncate(size + 1)  # sparse, so it takes no room
    with memory_cap(2**28):
        assert f"{name}: larger than the limit of {size // 2**20} MiB" in refusal(line)


@pytest.mark.parametrize(("name", "pack"), [("plain", bytes), ("packed.gz", gzip.compress)])
def test_the_limit_on_a_file_counts_unpacked_bytes(name, pack):
    Path(name).write_bytes(pack(content := bytes(5 * 2**20)))
    assert read_bytes(name, len(content)) == content
    with pytest.raises(InputError, match="larger than the limit"):
        read_bytes(name, len(content) - 1)
