"""Networks and properties out of whatever the caller has: paths, models in memory, or loaded objects."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeAlias

from relucid.basics.budget import Budget
from relucid.basics.errors import InputError, located
from relucid.formats.files import PathLike, suffix
from relucid.formats.rlv import read_rlv
from relucid.formats.vnnlib import read_vnnlib
from relucid.model.formula import Property
from relucid.model.network import Network
from relucid.model.problem import check_variables
from relucid.model.regions import Region, regions

if TYPE_CHECKING:
    import onnx

NetworkLike: TypeAlias = "Network | onnx.ModelProto | PathLike"
PropertyLike: TypeAlias = Property | PathLike


def is_rlv(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and suffix(source) == ".rlv"


def as_network(source: NetworkLike, budget: Budget) -> Network:
    if isinstance(source, Network):
        return source
    if isinstance(source, str | os.PathLike) and is_rlv(source):
        return read_rlv(source, budget).network
    import onnx  # slow to import, and a .rlv query does without

    from relucid.formats.onnx import import_model, read_onnx

    if isinstance(source, str | os.PathLike):
        return read_onnx(source, budget)
    if not isinstance(source, onnx.ModelProto):
        raise InputError(f"a network is a path, an onnx.ModelProto or a Network, not {type(source).__name__}")
    return import_model(source, budget)


def as_property(source: PropertyLike, budget: Budget) -> Property:
    if isinstance(source, Property):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a property is a path or a Property, not {type(source).__name__}")
    if suffix(source) == ".onnx":
        raise InputError(f"{source}: this is a network, where a property is expected")
    return read_rlv(source, budget).formula if is_rlv(source) else read_vnnlib(source, budget)


def as_query(network: NetworkLike | None, formula: PropertyLike | None, budget: Budget) -> tuple[Network, Property]:
    """A .rlv file holds both, so it may stand alone in either place."""
    if network is None or formula is None or is_rlv(formula):
        alone = formula if network is None else network
        if not (isinstance(alone, str | os.PathLike) and is_rlv(alone)) or formula not in (None, alone):
            if is_rlv(formula):
                raise InputError(f"{formula}: a .rlv query holds its own network, and takes no other")
            place = f"{alone}: " if isinstance(alone, str | os.PathLike) else ""
            raise InputError(
                f"{place}no {'network' if network is None else 'property'} is given; only a .rlv file holds both"
            )
        query = read_rlv(alone, budget)
        return query.network, query.formula
    parsed = as_property(formula, budget)
    return as_network(network, budget), parsed


def origin(source: object) -> AbstractContextManager[None]:
    """Name the source in any InputError, if it is a file."""
    return located(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext()


def regions_of(network: Network, formula: Property, source: object, budget: Budget) -> list[Region]:
    with origin(source):
        check_variables(network, formula)
        return regions(formula, network.graph.input_size, budget)


def load_network(source: NetworkLike) -> Network:
    """Read and check a network once, for any number of queries: an .onnx or .rlv file, or an `onnx.ModelProto`."""
    return as_network(source, Budget())


def load_property(path: PathLike) -> Property:
    """Read a VNN-LIB 1.0 file, or the assertions of a .rlv file."""
    return as_property(path, Budget())
