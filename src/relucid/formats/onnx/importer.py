"""Read an ONNX model, give it a runtime, and check the one against the other."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx

from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.limits import MAX_MODEL_BYTES
from relucid.formats.files import PathLike, read_bytes, reading
from relucid.formats.onnx.agreement import MISMATCH, agrees
from relucid.formats.onnx.classes import class_names, lowest_wins
from relucid.formats.onnx.fusions import check_fusions, check_transposed_products
from relucid.formats.onnx.preparation import as_read, in_float32, without_labels
from relucid.formats.onnx.runtime import NoKernel, Session
from relucid.formats.onnx.tidying import tidied, without_unused
from relucid.formats.onnx.translation import Translation, translate
from relucid.formats.onnx.weights import load_external, parse_model
from relucid.graph.network import Network


def whole_model(serialised: bytes, folder: Path) -> tuple[onnx.ModelProto, bytes]:
    """A file's model with any external weights brought in, both parsed and serialised."""
    model = parse_model(serialised)
    return model, model.SerializeToString() if load_external(model, folder) else serialised


def read_onnx(
    path: PathLike, budget: Budget, change: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
) -> Network:
    with reading(path):
        model, serialised = whole_model(read_bytes(path, MAX_MODEL_BYTES), Path(path).parent)
        return import_changed(model, change, budget, serialised)


def import_changed(
    model: onnx.ModelProto,
    change: Callable[[onnx.ModelProto], onnx.ModelProto] | None,
    budget: Budget,
    serialised: bytes | None = None,
) -> Network:
    """The network's `source` is the model as it was before the change."""
    changed = change(model) if change else model
    if changed is model:
        return import_model(model, budget, serialised)
    return replace(import_model(changed, budget), source=serialised or model.SerializeToString())


def _translated(model: onnx.ModelProto, budget: Budget) -> tuple[onnx.ModelProto, Translation]:
    """Unused parts go only if they are in the way, since certificates count on the numbers of the nodes after them."""
    try:
        return model, translate(as_read(model), budget)
    except InputError:
        if (used := without_unused(model)) is model:
            raise
    return used, translate(as_read(used), budget)


def import_model(own: onnx.ModelProto, budget: Budget, serialised: bytes | None = None) -> Network:
    source = serialised = serialised or own.SerializeToString()
    plain = tidied(own)
    classes = class_names(plain)
    if (numbers := without_labels(plain)) is not plain:
        serialised = numbers.SerializeToString()
    model, translation = _translated(numbers, budget)
    shapes, outputs = translation.input_shapes, translation.outputs
    reduction = {each.key: each.value for each in model.metadata_props}.get("relucid.reduced")
    network = replace(
        translation.network, reduction=reduction, source=source, classes=classes, lowest_wins=lowest_wins(plain)
    )
    try:
        network = replace(network, replay=Session(serialised, shapes, outputs))
    except NoKernel:
        if network.element_type != "float64":
            raise
        # onnxruntime has no float64 Conv, for one. A float32 copy checks the reading, and nothing replays witnesses.
        narrow = Session(in_float32(model).SerializeToString(), shapes, outputs)
        if not agrees(replace(network, element_type="float32", computes_in="float32"), narrow):
            raise InputError(MISMATCH) from None
        return replace(network, element_type="real", computes_in=None)
    check_fusions(model, serialised, translation.samples)
    if translation.has_vector_factor:
        check_transposed_products(model, serialised, translation.samples)
    if network.is_quantized or any("quantizelinear" in node.op_type.lower() for node in model.graph.node):
        from relucid.formats.onnx.executions import with_every_execution

        return with_every_execution(translation._replace(network=network), model, serialised, budget)
    if not agrees(network, network.replay):
        raise InputError(MISMATCH)
    return network
