"""What to do about a model that was refused. This runs only after a failure, so a good model pays nothing."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from relucid.core.errors import InputError
from relucid.core.limits import MAX_MODEL_BYTES
from relucid.formats.files import PathLike, read_bytes, reading, suffix
from relucid.formats.onnx.runtime import onnxruntime, run_node  # type: ignore[attr-defined]
from relucid.formats.onnx.weights import parse_model


class _Format(NamedTuple):
    name: str
    way_out: str
    suffixes: tuple[str, ...]
    marks: tuple[bytes, ...] = ()  # one of them is among the first bytes, whatever the file is called


_TENSORFLOW = _Format(
    "a TensorFlow model",
    "convert it with `python -m tf2onnx.convert` and its option --saved-model or --graphdef",
    (".pb", ".pbtxt"),
)
_FORMATS = (
    _Format(
        "a Git LFS pointer", "fetch the file itself with `git lfs pull`", (), (b"version https://git-lfs.github.com",)
    ),
    _Format(
        "a TensorFlow Lite model",
        "convert it with `python -m tf2onnx.convert --tflite FILE --output model.onnx`",
        (".tflite",),
        (b"\0TFL3",),
    ),
    _Format(
        "a PyTorch file",
        "load the module yourself, and export it with torch.onnx.export or pass it to relucid.load_network",
        (".pt", ".pth", ".pt2", ".ckpt"),
    ),
    _Format(
        "a Keras model",
        "load it in Keras, and call model.export('model.onnx', format='onnx')",
        (".h5", ".hdf5", ".keras"),
        (b"\x89HDF\r\n",),
    ),
    _Format(
        "a pickle, which relucid never opens because that can run code",
        "load it yourself, and export the model with skl2onnx.to_onnx or torch.onnx.export",
        (".pkl", ".pickle", ".joblib"),
    ),
    _Format(
        "weights without a graph",
        "load them into their model, and export that with torch.onnx.export or the like",
        (".safetensors",),
    ),
    _Format("onnxruntime's own format", "give the .onnx file that it was made from", (".ort",), (b"\0ORTM",)),
    _TENSORFLOW,
)
_MARKED_BYTES = 40

# By how an operator's name begins.
_FOR_OPERATORS = {
    "TreeEnsemble": "relucid verifies neural networks, so for decision trees use a verifier of tree ensembles, such as"
    " Veritas",
    "SVM": "of support vector machines, only scikit-learn's LinearSVC and LinearSVR load",
    "Random": "the model draws random numbers, so export it with their mean, or with them as an input",
    "IsInf": "export the model without nan_to_num, which changes no finite value",
    "DynamicQuantizeLSTM": "leave the LSTM in floats, by giving quantize_dynamic op_types_to_quantize=['MatMul']",
}
_QONNX_DOMAINS = ("qonnx.", "finn.", "onnx.brevitas")
_FOR_QONNX = "this is a QONNX model, so export it in standard operators instead, as Brevitas's export_onnx_qcdq does"

_OLD_IR_VERSION, _OLD_OPSET = 7, 13  # every onnxruntime that we allow takes these
_MOST_VERSIONS = 100  # to try, so that a damaged number costs no time


def with_advice(error: InputError, source: onnx.ModelProto | PathLike) -> InputError:
    """The refusal of `source`, with what to do about it where that is known."""
    if isinstance(source, onnx.ModelProto):
        return _about_model(error, source, "")
    place, content = f"{os.fspath(source)}: ", None
    if os.path.isfile(Path(source, "saved_model.pb")):
        return _about_format(_TENSORFLOW, place)
    if os.path.isfile(source):  # a pipe cannot be read twice
        with suppress(InputError), reading(source):
            content = read_bytes(source, MAX_MODEL_BYTES)
    if content is None:
        return error
    with suppress(InputError, MemoryError):
        if (model := parse_model(content)).graph.output:  # other protocol buffers can parse as an empty model
            return _about_model(error, model, place)
    marked = [each for each in _FORMATS if any(mark in content[:_MARKED_BYTES] for mark in each.marks)]
    candidates = marked or [each for each in _FORMATS if suffix(source) in each.suffixes]
    return _about_format(candidates[0], place) if candidates else error


def _about_format(format: _Format, place: str) -> InputError:
    return InputError(f"{place}not an ONNX model but {format.name}; {format.way_out}")


def _about_model(error: InputError, model: onnx.ModelProto, place: str) -> InputError:
    for beginning, way_out in _FOR_OPERATORS.items():
        if any(node.op_type.startswith(beginning) for node in model.graph.node):
            return InputError(f"{error}; {way_out}")
    if any(node.domain.startswith(_QONNX_DOMAINS) for node in model.graph.node):
        return InputError(f"{error}; {_FOR_QONNX}")
    excess = _too_new(model)
    return InputError(place + excess) if excess else error


def _too_new(model: onnx.ModelProto) -> str | None:
    """Opsets go first, since a lower IR version is no help while one of them is too new."""
    limit = f"the installed onnxruntime {onnxruntime.__version__} takes at most"
    for opset in model.opset_import:
        if newest := _newest_below(opset.version, partial(_runs, _OLD_IR_VERSION, opset.domain)):
            name = f"{opset.domain or 'ONNX'} opset"
            return (
                f"the model uses {name} {opset.version} (the version of its operators), and {limit} {newest}; upgrade"
                f" onnxruntime, or export the model again with {name} {newest} or lower"
            )
    if newest := _newest_below(model.ir_version, lambda version: _runs(version, "", _OLD_OPSET)):
        return (
            f"the model has IR version {model.ir_version} (the version of ONNX's file format), and {limit} {newest};"
            f" upgrade onnxruntime, or set model.ir_version = {newest} before saving it"
        )
    return None


def _newest_below(version: int, is_taken: Callable[[int], bool]) -> int | None:
    """The newest version that is taken, if `version` is newer than that. onnxruntime has no call that tells."""
    if is_taken(version):
        return None
    older = range(min(version, _MOST_VERSIONS) - 1, 0, -1)
    return next(filter(is_taken, older), None)


def _runs(ir_version: int, domain: str, opset: int) -> bool:
    """Whether onnxruntime runs a trivial model that states these versions."""
    versions = {"": _OLD_OPSET} | {"" if domain == "ai.onnx" else domain: opset}
    imports = [onnx.helper.make_opsetid(*each) for each in versions.items()]
    host = onnx.ModelProto(ir_version=ir_version, opset_import=imports)
    try:
        run_node(onnx.helper.make_node("Identity", ["x"], ["y"]), {"x": np.zeros(1, np.float32)}, host)
    except InputError:
        return False
    return True
