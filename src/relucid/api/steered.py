"""A query on a model that cannot be loaded as one network, because a few whole values steer it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import onnx

from relucid.api.loading import NetworksLike, PropertyLike, as_property, origin
from relucid.api.options import Options
from relucid.api.queries import as_query, in_declared_arithmetic, only_network
from relucid.api.query_regions import regions_of
from relucid.core.arrays import Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.limits import MAX_MODEL_BYTES
from relucid.formats.files import read_bytes, reading
from relucid.formats.onnx.cases import Case, SharedImport, case_ranges
from relucid.formats.onnx.cutting import Handed, cut
from relucid.formats.onnx.importer import import_model, whole_model
from relucid.formats.onnx.ports import input_ports
from relucid.formats.onnx.runtime import Session
from relucid.formats.onnx.steering import SteeredModel, steered
from relucid.graph.network import Network
from relucid.search.by_cases import ByCases
from relucid.search.solve import Wording
from relucid.spec.formula import Property
from relucid.spec.regions import Region
from relucid.spec.specification import Specification, specification_of

# From any case's network, a network to search and its regions, to that network in the query's arithmetic.
InArithmetic: TypeAlias = Callable[[Network, Network, list[Region]], Network]

_FIRST_VALUES = 1, 0, 2  # of the selectors, in the search for a case that loads


def _own_model(source: object) -> onnx.ModelProto | None:
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # a pipe cannot be read twice
        with reading(source):
            return whole_model(read_bytes(source, MAX_MODEL_BYTES), Path(source).parent)[0]
    return source if isinstance(source, onnx.ModelProto) else None


@dataclass(frozen=True, eq=False)
class _Loader:
    model: SteeredModel
    parsed: Property | Specification
    arithmetic: str | None
    budget: Budget
    in_arithmetic: InArithmetic

    def in_case(self, case: Case) -> tuple[Network, Property]:
        network, formula = as_query(self.model.in_case(case), self.parsed, self.budget, self.arithmetic)
        if network.runs_quantized or not isinstance(network.replay, Session):
            raise InputError("a model that is decided by cases must run alone in onnxruntime, and not be quantized")
        return network, formula

    def in_some_case(self) -> tuple[Network, Property]:
        *earlier, last = ((value,) * len(self.model.positions) for value in _FIRST_VALUES)
        for case in earlier:
            with suppress(InputError):
                return self.in_case(case)
        return self.in_case(last)

    def shared_import(self, some: Network) -> SharedImport | None:
        """One import for all cases. `some` is the network of any case.

        There is none unless the model can be cut, and the query's X and Y are the model's own.
        """
        model, specification = self.model.model, specification_of(some)
        assert isinstance(some.replay, Session)
        ports = [port.name for port in input_ports(model)], [port.name for port in model.graph.output]
        has_own_ports = ports == (list(some.replay.input_shapes), some.replay.outputs)
        if not has_own_ports or (specification and (specification.networks[1:] or specification.products)):
            return None
        try:
            parts = cut(self.model)
        except (InputError, onnx.shape_inference.InferenceError):
            return None
        if parts is None:
            return None
        backs: dict[tuple[Shape, ...], Network | None] = {}

        def back_for(handed: Handed) -> Network | None:
            if handed.shapes not in backs:
                backs[handed.shapes] = self._back(parts.back(handed), some)
            return backs[handed.shapes]

        return SharedImport(parts, back_for, partial(self.in_arithmetic, some))

    def _back(self, model: onnx.ModelProto, some: Network) -> Network | None:
        try:
            back = import_model(model, self.budget)
        except InputError:
            return None
        is_alike = back.element_type == some.element_type and len(back.variables["Y"]) == len(some.variables["Y"])
        if back.runs_quantized or not is_alike:
            return None
        specification = specification_of(some)
        return in_declared_arithmetic(back, specification, self.arithmetic) if specification else back


def steered_decision(
    networks: NetworksLike | None,
    source: PropertyLike | None,
    options: Options,
    budget: Budget,
    refusal: InputError,
    in_arithmetic: InArithmetic,
) -> tuple[ByCases, Property]:
    """The job that decides a query by cases, and its formula.

    If cases do not help, this raises `refusal`, which loading gave.
    """
    own = model = None
    with suppress(InputError):
        own = None if networks is None else _own_model(only_network(networks))
        model = None if own is None else steered(own, budget)
    if own is None or model is None or source is None:
        raise refusal
    loader = _Loader(model, as_property(source, budget), options.arithmetic, budget, in_arithmetic)
    with origin(networks):
        some, formula = loader.in_some_case()
        assert isinstance(some.replay, Session)
        replay = Session(own.SerializeToString(), some.replay.input_shapes, some.replay.outputs)
    regions, positions = regions_of(some, formula, source, budget), model.positions

    def network_in(case: Case) -> Network:
        with origin(networks), located(f"where the inputs that steer it are {', '.join(map(str, case))}"):
            network = loader.in_case(case)[0]
            if network.output_shape != some.output_shape:
                raise InputError("its outputs have another shape than in other cases")
        return in_arithmetic(some, replace(network, replay=replay), regions)

    for region in regions:
        case_ranges(some, region.box, positions)  # it refuses too many cases
    network, shared = in_arithmetic(some, replace(some, replay=replay), regions), loader.shared_import(some)
    return ByCases(*options.basis(network, budget), regions, Wording(), positions, network_in, shared), formula
