"""A model that is refused comes with a word on what to do."""

import gzip
import pickle
import re
from pathlib import Path

import onnx
import pytest
from commands import call
from models import RELU, chain, node, unit_box, vnnlib
from onnx import TensorProto, helper

import relucid

QUERY = vnnlib(1, 1, *unit_box(1), "(>= Y_0 2)")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("q.vnnlib").write_text(QUERY)


def refusal(name):
    status, out, err = call(f"verify q.vnnlib --network {name}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def refusal_of(model):
    onnx.save(model, "net.onnx")
    message = refusal("net.onnx")
    assert message.count("net.onnx") <= 1
    return message


def with_version(kind, version):
    model = chain([1, 1], RELU)
    if kind == "IR version":
        model.ir_version = version
    elif kind == "ONNX opset":
        model.opset_import[0].version = version
    else:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model


@pytest.mark.parametrize("version", [99, 2**31 - 1])
@pytest.mark.parametrize("kind", ["IR version", "ONNX opset", "ai.onnx.ml opset"])
def test_a_version_that_is_too_new_is_told_the_newest_that_works(kind, version):
    message = refusal_of(with_version(kind, version))
    said = re.search(rf"net.onnx: .*{kind} {version} .*onnxruntime \S+ takes at most (\d+); upgrade onnxr", message)
    newest = int(said[1])
    assert relucid.verify(with_version(kind, newest), "q.vnnlib").verdict == "unsat"
    with pytest.raises(relucid.InputError, match=f"^the model .* takes at most {newest};"):
        relucid.load_network(with_version(kind, newest + 1))


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("model.PT.gz", gzip.compress(b"2,1,1,3,\n", mtime=0), "torch.onnx.export"),
        ("m.tflite", b"\x1c\0\0\0TFL3\x14\0", "--tflite"),
        ("misnamed.onnx", b"\x1c\0\0\0TFL3\x14\0", "--tflite"),
        ("m.pt", b"PK\3\4", "torch.onnx.export"),
        ("m.pth", pickle.dumps(Trap()), "torch.onnx.export"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "model.export"),
        ("m.keras", b"PK\3\4", "model.export"),
        ("m.pkl", pickle.dumps(Trap()), "skl2onnx"),
        ("m.safetensors", b"\2\0\0\0\0\0\0\0{}", "without a graph"),
        ("frozen.pb", b"\n\x10\n\1x\x12\x0bPlaceholder", "--graphdef"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_with_the_way_to_onnx(name, content, advice):
    Path(name).write_bytes(content)
    message = refusal(name)
    assert f"{name}: not an ONNX model but" in message and advice in message
    assert not Path("unpickled").exists()


def test_a_saved_model_folder_is_recognised():
    Path("saved").mkdir()
    Path("saved/saved_model.pb").touch()
    assert "--saved-model" in refusal("saved")


def test_a_name_alone_brings_no_advice():
    assert "No such file" in refusal("missing.pt")
    Path("m.pb").write_bytes(chain([1, 1], RELU).SerializeToString())
    assert call("verify q.vnnlib --network m.pb")[:2] == (0, "unsat\n")
    Path("m.pb").write_bytes(chain([1, 1], node("Det")).SerializeToString())
    assert refusal("m.pb").endswith("(Det)\n")


@pytest.mark.parametrize(
    ("domain", "operator", "advice"),
    [
        ("qonnx.custom_op.general", "Quant", "export_onnx_qcdq"),
        ("onnx.brevitas", "BipolarQuant", "export_onnx_qcdq"),
        ("ai.onnx.ml", "TreeEnsembleRegressor", "a verifier of tree ensembles"),
        ("ai.onnx.ml", "SVMRegressor", "LinearSVR"),
        ("", "RandomNormalLike", "export it with their mean"),
        ("", "IsInf", "without nan_to_num"),
        ("com.microsoft", "DynamicQuantizeLSTM", "op_types_to_quantize"),
    ],
)
def test_another_kind_of_model_is_named(domain, operator, advice):
    model = chain([1, 1], node(operator, domain=domain))
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    message = refusal_of(model)
    assert operator in message and advice in message


def test_the_indices_of_a_pool_are_named():
    model = chain([1, 1, 2], node("MaxPool", kernel_shape=[2], name=["largest", "where"]))
    assert "its second output, the indices, is not supported" in refusal_of(model)


def test_a_query_for_a_smaller_network_is_named():
    assert "the query declares 1 inputs, and the network has 3" in refusal_of(chain([1, 3], RELU))


def test_a_model_in_the_place_of_the_query_is_named():
    status, _, message = call("verify net.onnx q.vnnlib")
    assert status == 2 and "the model goes after --network" in message


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(relucid.InputError, match="a property is a path or a Property, not ModelProto"):
        relucid.verify(relucid.box([0], 1) & (relucid.Y[0] >= 2), chain([1, 1], RELU))
    with pytest.raises(relucid.InputError, match="is two numbers"):
        relucid.robust(chain([1, 2], RELU), [0, 1], 0.1, value_range=None)


def test_an_unbounded_input_is_found_among_the_model_s_inputs():
    model = chain([1, 4], node("Concat", "state", "gain", axis=1), RELU)
    for name, shape in (("state", [1, 2]), ("gain", [1, 1])):
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    for bounded, place in ((4, "element [0,0] of 'state'"), (5, "element [0,1] of 'state'"), (6, "'gain'")):
        Path("q.vnnlib").write_text(vnnlib(bounded, 1, *unit_box(bounded), "(>= Y_0 2)"))
        message = refusal_of(model)
        assert f"input X_{bounded} has no lower bound; it is {place}. The model has 3 inputs" in message
        assert message.endswith("'X' is X_0 to X_3, 'state' is X_4 to X_5, 'gain' is X_6\n")
