"""Networks and properties out of whatever the caller has: paths, models in memory, or loaded objects."""

from __future__ import annotations

import filecmp
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeGuard, cast

import numpy as np

from relucid.core.arrays import Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Unbounded, located, quoted
from relucid.core.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES
from relucid.formats.files import PathLike, read_bytes, reading, suffix
from relucid.formats.vnnlib2 import read_vnnlib
from relucid.graph.execution import in_arithmetic
from relucid.graph.network import Network
from relucid.spec.formula import Junction, Property, without_integers
from relucid.spec.problem import check_variables
from relucid.spec.regions import Region, regions, without_outputs
from relucid.spec.specification import DeclaredNetwork, Specification, specification_of

if TYPE_CHECKING:
    import onnx
    import torch

    from relucid.api.features import FeaturesLike
    from relucid.formats.rlv import RlvQuery
    from relucid.spec.features import Features

NetworkLike: TypeAlias = "Network | onnx.ModelProto | torch.nn.Module | PathLike"
NetworksLike: TypeAlias = "NetworkLike | Mapping[str, NetworkLike]"  # by the names that a query declares
PropertyLike: TypeAlias = Property | Specification | PathLike
RegionLike: TypeAlias = "PropertyLike | FeaturesLike"  # a file of features ends in .toml


def is_rlv(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and suffix(source) == ".rlv"


def _is_nnet(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike) and suffix(source) == ".nnet"


def is_text_network(source: object) -> bool:
    """Whether it is a file whose network no runtime executes."""
    return _is_nnet(source) or is_rlv(source)


def _has_no_onnx(source: NetworkLike) -> bool:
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


def _read_rlv(path: PathLike, budget: Budget) -> RlvQuery:
    from relucid.formats.rlv import read_rlv

    return read_rlv(path, budget)


def _read_nnet(path: PathLike, budget: Budget, units: str | None = None, formula: Property | None = None) -> Network:
    from relucid.formats.nnet import read_nnet

    return read_nnet(path, budget, units, formula)


def as_network(
    source: NetworkLike, budget: Budget, change: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
) -> Network:
    """`change` is applied to an ONNX model before it is imported."""
    if isinstance(source, Network):
        return source
    if isinstance(source, str | os.PathLike) and is_rlv(source):
        return _read_rlv(source, budget).network
    if _is_nnet(source):
        return _read_nnet(source, budget)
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
    return _read_rlv(source, budget).formula if is_rlv(source) else read_vnnlib(source, budget)


def input_region(formula: Property, specification: Specification | None) -> Property:
    """The conditions on inputs alone."""
    if specification and specification.has_curved_region:
        raise InputError("an input region that needs products of variables can only be verified")
    return without_outputs(formula)


def features_in(source: RegionLike, network: Network) -> Features | None:
    """The network's features, if a region is given by them."""
    is_file = isinstance(source, str | os.PathLike) and suffix(source) == ".toml"
    if not is_file and isinstance(source, Property | Specification | str | os.PathLike):
        return None
    from relucid.api.features import features_for

    return features_for(cast("FeaturesLike", source), network)


def with_whole_inputs(integers: Sequence[int], network: Network) -> tuple[int, ...]:
    """These inputs, and those of an integer type. A quantized network's bytes are left to the search on its codes."""
    if (whole := network.whole_inputs) is None:
        return tuple(sorted(set(integers)))
    is_byte = whole.greatest - whole.least == 255
    typed = whole.positions[~is_byte] if network.runs_quantized else whole.positions
    return tuple(sorted({*integers, *typed.tolist()}))


def region_and_integers(source: RegionLike, network: Network, budget: Budget) -> tuple[Property, tuple[int, ...]]:
    """The valid rows of some features, or a query's input region: over the reals, and the inputs that are integers."""
    features = features_in(source, network)
    return without_integers(features.region if features else as_region(cast(PropertyLike, source), network, budget)[0])


def as_region(source: PropertyLike, network: Network, budget: Budget) -> tuple[Property, Specification | None]:
    """The input region of a query, for a network that need not be one of those that it declares."""
    parsed = as_property(source, budget)
    if isinstance(parsed, Property):
        return input_region(parsed, None), None
    with origin(source):
        if parsed.input_size != network.graph.input_size:
            raise InputError(f"it declares {parsed.input_size} inputs, but the network has {network.graph.input_size}")
        return input_region(parsed.formula, parsed), parsed


def in_declared_arithmetic(network: Network, specification: Specification, arithmetic: str | None) -> Network:
    """The network in the arithmetic that a query declares, unless the caller has chosen `arithmetic`."""
    declared = "real" if specification.is_real else network.element_type
    return in_arithmetic(network, arithmetic or declared, "real", specification.rounds_inputs)


def _is_same_model(first: NetworkLike, second: NetworkLike) -> bool:
    if is_one_file(first, second):
        return True
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return whole_contents(Path(first)) == whole_contents(Path(second))
    return False


def _sources(networks: NetworksLike, specification: Specification) -> dict[str, NetworkLike]:
    """The model of each network that is not `equal-to` another. VNN-COMP names that model again for those that are."""
    originals = {each.name: each.equal_to for each in specification.networks}
    needed = [name for name, original in originals.items() if original is None]
    if not isinstance(networks, Mapping):
        if len(needed) > 1:
            raise InputError(f"it declares the networks {', '.join(needed)}; give each a model by its name")
        return {needed[0]: networks}
    if unknown := networks.keys() - originals.keys():
        name = unknown.pop()
        raise InputError(f"a model is given for {quoted(str(name))}, but it declares only {', '.join(originals)}")
    for name in needed:
        if name not in networks:
            raise InputError(f"no model is given for the network {name}")
    for name, source in networks.items():
        if (original := originals[name]) and not _is_same_model(source, networks[original]):
            raise InputError(
                f"{name} is equal-to {original}, but is given another model; leave that out, or declare {name} as"
                f" isomorphic-to {original}"
            )
    return {name: networks[name] for name in needed}


def _as_declared(
    sources: Mapping[str, NetworkLike], specification: Specification, arithmetic: str | None, budget: Budget
) -> tuple[Network, Property]:
    """Load the models of a VNN-LIB 2.0 query, and join them into the one network that its formula is about."""
    from relucid.spec.binding import LoadedModel, bound

    def source_of(declared: DeclaredNetwork) -> NetworkLike:
        return sources[declared.equal_to or declared.name]

    def load(first: DeclaredNetwork, group: list[DeclaredNetwork]) -> LoadedModel:
        from relucid.formats.onnx import exported, is_module
        from relucid.formats.onnx.declared import as_declared

        hidden = list(dict.fromkeys(tensor.onnx_name for each in group for tensor in each.of_kind("hidden")))
        source = source_of(first)
        if (hidden or first.of_kind("initialized")) and _has_no_onnx(source):
            raise InputError("hidden nodes and defaults need the ONNX model itself: a path or an onnx.ModelProto")
        if is_module(source) and len(first.feeding) == 1:
            source = exported(source, first.feeding[0][1])
        network = as_network(source, budget, lambda model: as_declared(model, first, hidden))
        return LoadedModel(in_declared_arithmetic(network, specification, arithmetic), hidden)

    # Declarations of one file with the same inputs share one loaded network.
    groups: dict[DeclaredNetwork, list[DeclaredNetwork]] = {}
    for declared in specification.networks:
        alike = (
            each
            for each in groups
            if each.feeding == declared.feeding and is_one_file(*map(source_of, (each, declared)))
        )
        groups.setdefault(next(alike, declared), []).append(declared)
    models = {}
    for first, group in groups.items():
        with located(f"network {first.name}"):
            model = load(first, group)
        for declared in group:
            with located(f"network {declared.name}"), origin(source_of(first)):
                models[declared.name] = model.network, model.places(declared)
    is_typed = not specification.is_real and arithmetic != "real"
    formula = specification.typed_formula if is_typed else specification.formula
    return bound(specification, formula, [models[each.name] for each in specification.networks])


def as_query(
    network: NetworksLike | None, formula: PropertyLike | None, budget: Budget, arithmetic: str | None = None
) -> tuple[Network, Property]:
    """A query's network and property. A .rlv file holds both, so it may stand alone in either place.

    The network of a VNN-LIB 2.0 query comes in `arithmetic`, or else in that of its declarations.
    """
    if network is None or formula is None or is_rlv(formula):
        alone = formula if network is None else only_network(network)
        if not (isinstance(alone, str | os.PathLike) and is_rlv(alone)) or formula not in (None, alone):
            if is_rlv(formula):
                raise InputError(f"{formula}: a .rlv query holds its own network, and takes no other")
            place = f"{alone}: " if isinstance(alone, str | os.PathLike) else ""
            raise InputError(
                f"{place}no {'network' if network is None else 'property'} is given; only a .rlv file holds both"
            )
        query = _read_rlv(alone, budget)
        return query.network, query.formula
    parsed = as_property(formula, budget)
    if isinstance(parsed, Specification):
        with origin(formula):
            sources = _sources(network, parsed)
        return _as_declared(sources, parsed, arithmetic, budget)
    source = only_network(network)
    if _is_nnet(source):
        return _read_nnet(source, budget, formula=parsed), parsed
    return as_network(source, budget, partial(_fitted_to_formula, parsed)), parsed


def _fitted_to_formula(formula: Property, model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with as many inputs as a formula names, if that settles its open dimensions."""
    from relucid.formats.onnx.ports import has_open_dimensions, with_input_size

    if not has_open_dimensions(model):
        return model
    if isinstance(formula, Junction) and formula.declared_inputs:
        return with_input_size(model, formula.declared_inputs)
    named = (index for comparison in formula.comparisons() for (name, index), _ in comparison.terms if name == "X")
    return with_input_size(model, 1 + max(named, default=0))


def network_for_data(source: NetworkLike, data: object, budget: Budget) -> Network:
    """The network, with any open dimensions as an array, a NumPy file or an image file has them."""

    def fitted(model: onnx.ModelProto) -> onnx.ModelProto:
        from relucid.formats.onnx.ports import has_open_dimensions, with_sample_shape
        from relucid.formats.samples import stored_shapes

        shapes = stored_shapes(data) if has_open_dimensions(model) else []
        changed = (with_sample_shape(model, shape) for shape in shapes)
        return next((each for each in changed if each is not model), model)

    return as_network(source, budget, fitted)


def only_network(networks: NetworksLike) -> NetworkLike:
    """The one model of a query that declares no network, under whatever name it was given."""
    if not isinstance(networks, Mapping):
        return networks
    if len(networks) != 1:
        raise InputError("a VNN-LIB 1.0 query takes one --network")
    return next(iter(networks.values()))


def origin(source: object) -> AbstractContextManager[None]:
    """Name the source in any InputError, if it is a file."""
    return located(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext()


def regions_of(network: Network, formula: Property, source: object, budget: Budget) -> list[Region]:
    """A formula's regions. Errors name `source`, and an unbounded input as the user knows it."""
    with origin(source):
        check_variables(network, formula)
        try:
            return _on_whole_inputs(network, regions(formula, network.graph.input_size, budget))
        except Unbounded as error:
            if specification := specification_of(network):
                raise Unbounded(error.index, error.side, specification.input_name(error.index)) from None
            shapes = getattr(network.replay, "input_shapes", {})
            if len(shapes) > 1:
                raise Unbounded(error.index, error.side, remark=_place_among_inputs(error.index, shapes)) from None
            declared = formula.declared_inputs if isinstance(formula, Junction) else None
            if declared is not None and declared <= error.index:
                remark = f"; the query declares {declared} inputs, and the network has {network.graph.input_size}"
                raise Unbounded(error.index, error.side, remark=remark) from None
            raise


def _on_whole_inputs(network: Network, found: list[Region]) -> list[Region]:
    """The regions, with the ends of each integer input at values that its type has."""
    if (whole := network.whole_inputs) is None:
        return found
    kept = []
    for region in found:
        ends = whole.narrowed(*region.box.inner)
        low, high = (outer.copy() for outer in region.box.outer)
        low[whole.positions], high[whole.positions] = (end[whole.positions] for end in ends)
        if (low <= high).all():
            kept.append(replace(region, box=region.box.within(low, high)))
    return kept


def refuse_whole_inputs(network: Network, participle: str) -> None:
    if network.whole_inputs:
        raise InputError(f"a model that takes integers cannot be {participle}")


def _place_among_inputs(index: int, shapes: Mapping[str, Shape]) -> str:
    """The end of a sentence on which of a model's inputs holds this element of X."""
    spans, start, element = [], 0, ""
    for name, shape in shapes.items():
        last = start + math.prod(shape) - 1
        spans.append(f"{quoted(name)} is X_{start}" + (f" to X_{last}" if last > start else ""))
        if start <= index <= last:
            position = ",".join(map(str, np.unravel_index(index - start, shape)))
            element = f"element [{position}] of {quoted(name)}" if last > start else quoted(name)
        start = last + 1
    return (
        f"; it is {element}. The model has {len(shapes)} inputs, and each needs bounds, which may be equal:"
        f" {', '.join(spans)}"
    )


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
        if not _is_nnet(source) or input_shape is not None or example is not None:
            raise InputError("units go only with a .nnet file, which takes no input_shape and no example")
        return _read_nnet(source, Budget(), units)
    if input_shape is None and example is None:
        return as_network(source, Budget())
    from relucid.formats.onnx import exported, is_module
    from relucid.formats.onnx.ports import with_input_shape

    if is_module(source):
        return as_network(exported(source, input_shape, example), Budget())
    if input_shape is None or example is not None or _has_no_onnx(source):
        raise InputError("an example goes only with a torch.nn.Module, and an input_shape with that or an ONNX model")
    return as_network(source, Budget(), partial(with_input_shape, shape=tuple(input_shape)))


def load_property(path: PathLike) -> Property | Specification:
    """Read a VNN-LIB file of either version, or the assertions of a .rlv file."""
    return as_property(path, Budget())
