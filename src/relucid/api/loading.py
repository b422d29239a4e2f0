"""Networks and properties out of whatever the caller has: paths, models in memory, or loaded objects."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeGuard

from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES
from relucid.formats.files import PathLike, read_bytes, reading, suffix
from relucid.formats.vnnlib2 import read_vnnlib
from relucid.graph.network import Network
from relucid.spec.formula import Property
from relucid.spec.specification import Specification

if TYPE_CHECKING:
    import onnx
    import torch

    from relucid.formats.rlv import RlvQuery

NetworkLike: TypeAlias = "Network | onnx.ModelProto | torch.nn.Module | PathLike"
NetworksLike: TypeAlias = "NetworkLike | Mapping[str, NetworkLike]"  # by the names that a query declares
PropertyLike: TypeAlias = Property | Specification | PathLike


def is_rlv(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and suffix(source) == ".rlv"


def is_nnet(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike) and suffix(source) == ".nnet"


def is_text_network(source: object) -> bool:
    """Whether it is a file whose network no runtime executes."""
    return is_nnet(source) or is_rlv(source)


def has_no_onnx(source: NetworkLike) -> bool:
    return is_text_network(source) or isinstance(source, Network)


def is_one_file(first: NetworkLike, second: NetworkLike) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        # Equal files in two folders can have different external weights.
        folders = {os.path.dirname(os.path.abspath(path)) for path in (first, second)}
        are_files = os.path.isfile(first) and os.path.isfile(second)
        return len(folders) == 1 and are_files and filecmp.cmp(first, second, shallow=False)
    return type(first) is type(second) and first == second


def whole_contents(path: Path) -> bytes:
    """All that a network's or a property's file stands for: unzipped, and with any external weights."""
    is_text = suffix(path) in (".vnnlib", ".rlv", ".nnet")
    with reading(path):
        contents = read_bytes(path, MAX_TEXT_BYTES if is_text else MAX_MODEL_BYTES)
        if is_text or b"\x08location" not in contents:  # the key of an external tensor, after its length
            return contents
        from relucid.formats.onnx.importer import whole_model

        return whole_model(contents, path.parent)[1]


def rlv_query(path: PathLike, budget: Budget) -> RlvQuery:
    from relucid.formats.rlv import read_rlv

    return read_rlv(path, budget)


def nnet_network(path: PathLike, budget: Budget, units: str | None = None, formula: Property | None = None) -> Network:
    from relucid.formats.nnet import read_nnet

    return read_nnet(path, budget, units, formula)


def as_network(
    source: NetworkLike, budget: Budget, change: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
) -> Network:
    """`change` is applied to an ONNX model before it is imported."""
    if isinstance(source, Network):
        return source
    if isinstance(source, str | os.PathLike) and is_rlv(source):
        return rlv_query(source, budget).network
    if is_nnet(source):
        return nnet_network(source, budget)
    import onnx  # slow to import, and a .rlv query does without

    from relucid.formats.onnx import exported, import_changed, is_module, read_onnx

    if is_module(source):
        source = exported(source)
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise InputError(f"a network is a path, an ONNX model, a Module or a Network, not {type(source).__name__}")
    try:
        if isinstance(source, onnx.ModelProto):
            return import_changed(source, change, budget)
        return read_onnx(source, budget, change)
    except InputError as error:
        from relucid.formats.onnx.advice import with_advice

        raise with_advice(error, source) from None


def as_property(source: PropertyLike, budget: Budget) -> Property | Specification:
    if isinstance(source, Property | Specification):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a property is a path or a Property, not {type(source).__name__}")
    if suffix(source) == ".toml":
        raise InputError(f"{source}: this is a features file, where a query is expected")
    if suffix(source) in (".onnx", ".nnet"):
        raise InputError(f"{source}: this is a network, where a property is expected")
    return rlv_query(source, budget).formula if is_rlv(source) else read_vnnlib(source, budget)


def network_for_data(source: NetworkLike, data: object, budget: Budget) -> Network:
    """The network, with any open dimensions as an array, a NumPy file or an image file has them."""

    def fitted(model: onnx.ModelProto) -> onnx.ModelProto:
        from relucid.formats.onnx.ports import has_open_dimensions, with_sample_shape
        from relucid.formats.samples import stored_shapes

        shapes = stored_shapes(data) if has_open_dimensions(model) else []
        changed = (with_sample_shape(model, shape) for shape in shapes)
        return next((each for each in changed if each is not model), model)

    return as_network(source, budget, fitted)


def origin(source: object) -> AbstractContextManager[None]:
    """Name the source in any InputError, if it is a file."""
    return located(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext()


def refuse_whole_inputs(network: Network, participle: str) -> None:
    if network.whole_inputs:
        raise InputError(f"a model that takes integers cannot be {participle}")


def load_network(
    source: NetworkLike,
    *,
    input_shape: Sequence[int] | None = None,
    example: object = None,
    units: Literal["raw", "normalised"] | None = None,
) -> Network:
    """Read and check a network once, for any number of queries.

    Args:
        source: An .onnx, .nnet or .rlv file, an `onnx.ModelProto` or a `torch.nn.Module`.
        input_shape: Of the input, batch included, for a module or for an ONNX model with open dimensions. A module
            that starts with a Linear layer needs none.
        example: In place of `input_shape`: an input that the module takes, or a tuple of them.
        units: Of X and Y, for a .nnet file: "raw" applies its header, and "normalised" takes the layers alone.
    """
    if units is not None:
        if not is_nnet(source) or input_shape is not None or example is not None:
            raise InputError("units go only with a .nnet file, which takes no input_shape and no example")
        return nnet_network(source, Budget(), units)
    if input_shape is None and example is None:
        return as_network(source, Budget())
    from relucid.formats.onnx import exported, is_module
    from relucid.formats.onnx.ports import with_input_shape

    if is_module(source):
        return as_network(exported(source, input_shape, example), Budget())
    if input_shape is None or example is not None or has_no_onnx(source):
        raise InputError("an example goes only with a torch.nn.Module, and an input_shape with that or an ONNX model")
    return as_network(source, Budget(), partial(with_input_shape, shape=tuple(input_shape)))


def load_property(path: PathLike) -> Property | Specification:
    """Read a VNN-LIB file of either version, or the assertions of a .rlv file."""
    return as_property(path, Budget())
