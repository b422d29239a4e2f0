"""How far two networks are apart over a region."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.declared import InDeclaredTerms
from relucid.api.loading import NetworkLike, PropertyLike, as_network, as_region, is_one_file, regions_of
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_tolerance
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.verification import UNSTARTED, in_query_arithmetic
from relucid.bounding.contenders import possible_winners
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Bracket, Result
from relucid.search.brackets import LargestDifference, LargestDifferenceByProbes
from relucid.search.solve import Decision, Wording
from relucid.spec.formula import TRUE, Number, all_of
from relucid.spec.pair import apart, disagree, is_one_network, paired, without_scores


def compare(
    first: NetworkLike,
    second: NetworkLike,
    region: PropertyLike,
    tolerance: Number | None = None,
    *,
    top_class: bool = False,
    lowest_wins: bool = False,
    precision: float | None = None,
    **options: Unpack[SearchOptions],
) -> Result | Bracket:
    """Decide whether any input of `region` makes an output of the two networks differ by more than `tolerance`.

    `unsat` means that they agree. Without a tolerance, bracket the largest difference: the witness attains `lower`,
    and `upper` is proved. A witness has the first network's outputs in row 0 and the second's in row 1.

    Args:
        region: A query file or a `Property`, of which only the conditions on inputs count.
        top_class: Decide instead whether any input makes their top classes differ.
        lowest_wins: The top class is the one with the lowest output, as in ACAS Xu.
        precision: The bracket's width to stop at; 1e-4 by default.
        options: See `SearchOptions`.

    Raises:
        InputError: The input is bad or unsupported, or the networks differ in their number of inputs or outputs.
    """
    settings, is_bracket = Options(**options), tolerance is None and not top_class
    if (top_class and tolerance is not None) or (precision is not None and not is_bracket):
        raise InputError("give at most one of a tolerance, the top class and a precision")
    if lowest_wins and not top_class:
        raise InputError("--lowest-wins goes with --top-class")
    width = checked_tolerance(DEFAULT_TOLERANCE if precision is None else precision, "precision")
    limit = as_decimal(0 if tolerance is None else tolerance, "the tolerance", least=0)

    def prepare(budget: Budget) -> Runnable[Result | Bracket]:
        sources = [first] if is_one_file(first, second) else [first, second]
        networks = [as_network(source, budget) for source in sources]
        formula, specification = as_region(region, networks[0], budget)
        regions = regions_of(networks[0], formula, region, budget)
        networks = [in_query_arithmetic(network, regions, settings, "own") for network in networks]
        pair = paired(networks[0], networks[-1])
        basis = settings.basis(pair if top_class else without_scores(pair), budget)
        if is_bracket:
            if not regions:
                raise InputError("the input region is empty")
            is_boxes = is_one_network(pair) or all(each.rest is TRUE for each in regions)
            return (LargestDifference if is_boxes else LargestDifferenceByProbes)(*basis, width, regions)
        if top_class and pair.output_shape[1] < 2:
            raise InputError("the networks have one output, so they have no top class")
        change = "gives them different top classes" if top_class else f"makes them differ by more than {float(limit):g}"
        wording = Wording(
            f"The networks disagree: an input {change}",
            f"The networks agree: no input in the region {change}",
            "It is not known whether the networks agree",
        )
        is_contest, sign = top_class and not is_one_network(pair), -1 if lowest_wins else 1
        for number, each in enumerate(regions):
            if is_contest:
                unwanted = disagree(pair, possible_winners(pair, each, sign, budget), sign)
            else:
                unwanted = apart(pair, limit)
            regions[number] = replace(
                each, rest=all_of([each.rest, unwanted]), asks_for_the_winner=is_contest and sign > 0
            )
        job = Decision(*basis, regions, wording)
        return InDeclaredTerms(job, specification, names_witness=False) if specification else job

    unstarted: Result | Bracket = replace(UNSTARTED_BRACKET, lower=0.0) if is_bracket else UNSTARTED
    return settings.run_alone(prepare, unstarted)
