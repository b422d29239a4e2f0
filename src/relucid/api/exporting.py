"""Writing a query for other solvers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike, refuse_whole_inputs
from relucid.api.queries import as_query
from relucid.api.query_regions import regions_of
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Undecided
from relucid.core.options import EXPORT_FORMATS, ExportFormat
from relucid.core.result import Progress
from relucid.formats.files import PathLike
from relucid.formats.outputs import check_not_an_input, write_together
from relucid.formats.writers.rlv import as_rlv
from relucid.formats.writers.scalars import check_writable
from relucid.formats.writers.smtlib import as_smtlib, as_vnnlib
from relucid.graph.network import Network
from relucid.spec.formula import Property
from relucid.spec.problem import Problem
from relucid.spec.regions import joined
from relucid.spec.specification import specification_of


def as_text(
    network: Network, formula: Property, source: object, to: ExportFormat, budget: Budget, relaxation: bool = False
) -> str:
    """`relaxation` adds tightened bounds and the linear relaxation, which help a solver and change no verdict."""
    size = network.graph.input_size
    problem = Problem.of(network, joined(regions_of(network, formula, source, budget), size))
    check_writable(problem.graph)
    writing = f"writing {sum(problem.graph.sizes.values()):,} values as constraints"
    if to == "rlv":
        budget.on_stage(writing)
        return as_rlv(problem)
    with np.errstate(all="ignore"):
        bounds = back_substitute(problem.graph, problem.box.outer, None, budget, inner=relaxation)
        budget.on_stage(writing)
        if to == "smt2":
            named = Problem.of(network, replace(joined([], size), rest=formula), keep_values=True).graph
            check_writable(named)
            return as_smtlib(network, replace(named, nodes=named.nodes[:-1]), formula, bounds if relaxation else None)
        from relucid.formats.writers.lp_file import as_lp_file

        try:
            return as_lp_file(problem, bounds)
        except Undecided as error:
            raise InputError(str(error)) from None


def _with_own_network(network: Network, formula: Property) -> tuple[str, bytes]:
    """VNN-LIB 1.0, and an ONNX model that goes with it. Each node that the formula names becomes an output."""
    from relucid.formats.writers.onnx_model import as_onnx

    named = sorted({variable for each in formula.comparisons() for variable, _ in each.terms if variable[0] != "X"})
    named = named or [("Y", 0)]
    count = len(named)
    graph = network.measuring(network.elements(named), np.arange(count), np.ones(count))
    names = {variable: f"Y_{index}" for index, variable in enumerate(named)}
    text = as_vnnlib(network.graph.input_size, count, formula, lambda variable: names.get(variable, f"X_{variable[1]}"))
    return text, as_onnx(graph).SerializeToString()


def export(
    network: NetworksLike | None,
    property: PropertyLike | None = None,
    *,
    to: ExportFormat,
    out: PathLike,
    on_progress: Callable[[Progress], None] | None = None,
) -> list[Path]:
    """Write a query as "smt2", "lp", "rlv" or "vnnlib", and return the files written.

    `network` and `property` are as for `verify`. VNN-LIB holds no network, so for a .rlv query an .onnx file of the
    same name is written beside it. The same goes for a 2.0 query with hidden nodes or several networks.
    `on_progress` is called with a `Progress` whose `stage` says what is being done.
    """
    if to not in EXPORT_FORMATS:
        raise InputError(f"the format is one of {', '.join(EXPORT_FORMATS)}, not {to!r}")
    source = network if property is None else property
    loaded, formula = as_query(network, property, Budget(), "real")
    refuse_whole_inputs(loaded, "exported")
    files: dict[Path, bytes] = {}
    if to != "vnnlib":
        text = as_text(loaded, formula, source, to, Budget().reporting(on_progress), relaxation=to == "lp")
    else:
        regions_of(loaded, formula, source, Budget())
        specification = specification_of(loaded)
        if loaded.replay and not (specification and specification.extends_the_model):
            text = as_vnnlib(loaded.graph.input_size, len(loaded.variables["Y"]), formula, "{0[0]}_{0[1]}".format)
        else:
            text, model = _with_own_network(loaded, formula)
            beside = Path(str(out).removesuffix(".gz")).with_suffix(".onnx")
            if beside == Path(out) or (beside.exists() and beside.read_bytes() != model):
                raise InputError(f"{beside}: the network would go here, but another file is; choose another name")
            files[beside] = model
    check_not_an_input(out, (network, property))
    files = {Path(out): text.encode()} | files
    write_together(files)
    return list(files)
