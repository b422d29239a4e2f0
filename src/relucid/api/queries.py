"""A query's network and property, which are loaded together because each can say how to read the other."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from relucid.api.loading import (
    NetworkLike,
    NetworksLike,
    PropertyLike,
    as_network,
    as_property,
    has_no_onnx,
    is_nnet,
    is_one_file,
    is_rlv,
    nnet_network,
    origin,
    rlv_query,
    whole_contents,
)
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located, quoted
from relucid.graph.execution import in_arithmetic
from relucid.graph.network import Network
from relucid.spec.formula import Junction, Property
from relucid.spec.specification import DeclaredNetwork, Specification

if TYPE_CHECKING:
    import onnx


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
        query = rlv_query(alone, budget)
        return query.network, query.formula
    parsed = as_property(formula, budget)
    if isinstance(parsed, Specification):
        with origin(formula):
            sources = _sources(network, parsed)
        return _as_declared(sources, parsed, arithmetic, budget)
    source = only_network(network)
    if is_nnet(source):
        return nnet_network(source, budget, formula=parsed), parsed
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


def only_network(networks: NetworksLike) -> NetworkLike:
    """The one model of a query that declares no network, under whatever name it was given."""
    if not isinstance(networks, Mapping):
        return networks
    if len(networks) != 1:
        raise InputError("a VNN-LIB 1.0 query takes one --network")
    return next(iter(networks.values()))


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
        if (hidden or first.of_kind("initialized")) and has_no_onnx(source):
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
