"""What the Planet verifier's command line does."""

from __future__ import annotations

from typing import Unpack

from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.verification import UNSTARTED, decision
from relucid.core.budget import Budget
from relucid.core.options import ExportFormat
from relucid.core.result import Result
from relucid.formats.files import PathLike
from relucid.formats.rlv import RlvQuery, read_rlv


def solve_rlv(path: PathLike, **options: Unpack[SearchOptions]) -> tuple[Result, dict[str, float]]:
    """The verdict on a .rlv file of any name, and with `sat` the value of every node."""
    settings, queries = Options(**options), list[RlvQuery]()

    def prepare(budget: Budget) -> Runnable[Result]:
        queries.append(read_rlv(path, budget))
        return decision(queries[0].network, queries[0].formula, path, settings, budget)

    result = settings.run_alone(prepare, UNSTARTED)
    if result.witness is None:
        return result, {}
    network = queries[0].network
    values = network.variables["N"].read(network.graph.evaluate(result.witness.inputs[:, None]))
    return result, dict(zip(queries[0].names, values.ravel().tolist(), strict=True))


def translate_rlv(path: PathLike, to: ExportFormat, relaxation: bool) -> str:
    from relucid.api.exporting import as_text

    query = read_rlv(path, Budget())
    return as_text(query.network, query.formula, path, to, Budget(), relaxation)
