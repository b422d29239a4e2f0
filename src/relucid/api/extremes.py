"""The largest and the least value of a network's output over a region."""

from __future__ import annotations

import re
from typing import TypeAlias, Unpack

import numpy as np

from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.features import with_table
from relucid.api.loading import NetworkLike, as_network
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_tolerance
from relucid.api.options import Options, Restated, Runnable, SearchOptions
from relucid.api.query_regions import RegionLike, features_in, region_and_integers, regions_of, with_whole_inputs
from relucid.api.verification import UNSTARTED, in_query_arithmetic, with_certificate
from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.result import Bracket, Result
from relucid.core.text import in_full
from relucid.formats.files import PathLike, parse_number
from relucid.graph.network import Network
from relucid.search.brackets.optimum import optimum_for
from relucid.search.solve import Decision, Wording
from relucid.spec.formula import Expression, Number, Y, with_integer_inputs
from relucid.spec.problem import check_variables
from relucid.spec.regions import on_integers
from relucid.spec.statement import BracketStatement

OutputLike: TypeAlias = int | str | Expression | None

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_TERM = re.compile(rf"\s*([-+]?)\s*(?:({_NUMBER})\s*\*?\s*)?y(?:_?(\d+)|\[(\d+)\])\s*", re.IGNORECASE | re.ASCII)


def _parsed(text: str) -> Expression:
    """A position such as 2, or a weighted sum such as Y_0 - 0.5 * Y_1."""
    if re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        return Y[int(text)]
    terms, place = list[Expression](), 0
    while (term := _TERM.match(text, place)) and (term[1] or not terms):
        sign, weight, *positions = term.groups("")
        terms.append(parse_number(sign + (weight or "1")) * Y[int("".join(positions)[:19])])
        place = term.end()
    if not terms or place < len(text):
        raise InputError(f"the output is a position or a sum such as 'Y_0 - 0.5 * Y_1', not {quoted(text)}")
    return Expression.total(terms)


def _objective(output: OutputLike, network: Network) -> Expression:
    if output is None and (count := len(network.variables["Y"])) > 1:
        raise InputError(f"the network has {count} outputs; choose one with --output, counting from 0")
    if output is None or isinstance(output, int | np.integer):
        output = Y[output or 0]
    objective = _parsed(output) if isinstance(output, str) else output
    if not isinstance(objective, Expression):
        raise InputError(f"the output is a position, a text or an expression in Y, not {type(output).__name__}")
    if not any(name == "Y" and weight for (name, _), weight in objective.terms.items()):
        raise InputError("the sum must depend on some output")
    check_variables(network, objective <= 0)
    return objective


def maximize_output(
    network: NetworkLike,
    region: RegionLike,
    output: OutputLike = None,
    *,
    limit: Number | None = None,
    tolerance: float | None = None,
    certificate: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Result | Bracket:
    """Bracket the largest value of an output over a region. The witness attains `lower`, and `upper` is proved.

    Args:
        region: A features file or the result of `load_features`; or a query file or a `Property`, of which only the
            conditions on inputs count.
        output: Its position, or a weighted sum as text or in `Y`. A network with one output needs none.
        limit: Decide instead whether the output can be above this. `unsat` means that it cannot.
        tolerance: The bracket's width to stop at; 1e-4 by default.
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `SearchOptions`.
    """
    settings = with_certificate(Options(**options), certificate)
    return _extreme(network, region, output, limit, tolerance, settings, is_least=False)


def minimize_output(
    network: NetworkLike,
    region: RegionLike,
    output: OutputLike = None,
    *,
    limit: Number | None = None,
    tolerance: float | None = None,
    certificate: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Result | Bracket:
    """Like `maximize_output`, for the least value. With a `limit`, decide whether the output can be below it."""
    settings = with_certificate(Options(**options), certificate)
    return _extreme(network, region, output, limit, tolerance, settings, is_least=True)


def _extreme(
    network: NetworkLike,
    region: RegionLike,
    output: OutputLike,
    limit: Number | None,
    tolerance: float | None,
    settings: Options,
    is_least: bool,
) -> Result | Bracket:
    if limit is not None and tolerance is not None:
        raise InputError("give at most one of a limit and a tolerance")
    width = checked_tolerance(DEFAULT_TOLERANCE if tolerance is None else tolerance)
    threshold = None if limit is None else as_decimal(limit, "the limit")
    sign = -1 if is_least else 1

    def prepare(budget: Budget) -> Runnable[Result | Bracket]:
        loaded = as_network(network, budget)
        features, objective = features_in(region, loaded), sign * _objective(output, loaded)
        formula, integers = region_and_integers(features or region, loaded, budget)
        regions = on_integers(regions_of(loaded, formula, region, budget), with_whole_inputs(integers, loaded))
        basis = settings.basis(in_query_arithmetic(loaded, regions, settings, "own"), budget)
        stated = BracketStatement.of_largest(basis[0], with_integer_inputs(formula, integers), [objective], is_least)
        job: Runnable[Result | Bracket]
        if threshold is None:
            optimum = optimum_for(regions)(*basis, width, regions, [objective], is_least)
            job = settings.certified_bracket(optimum, lambda: stated)
        else:
            beyond = f"{'below' if is_least else 'above'} {in_full(threshold)}"
            wording = Wording(
                f"This input takes the output {beyond}",
                f"No input in the region takes the output {beyond}",
                f"It is not known whether the output can be {beyond}",
            )
            asked = [each.asking(objective > sign * threshold, asks_for_the_winner=False) for each in regions]
            job = settings.certified(Decision(*basis, asked, wording), lambda: stated.passed(threshold))
        return Restated(job, lambda answer: with_table(answer, features, loaded))

    unstarted: Result | Bracket = UNSTARTED_BRACKET if limit is None else UNSTARTED
    return settings.run_alone(prepare, unstarted)
