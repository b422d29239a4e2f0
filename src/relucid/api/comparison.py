"""How far two networks are apart over a region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np

from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.declared import InDeclaredTerms
from relucid.api.loading import NetworkLike, PropertyLike, as_network, is_one_file
from relucid.api.numbers import DEFAULT_TOLERANCE, as_decimal, checked_tolerance
from relucid.api.options import Options, Runnable, SearchOptions
from relucid.api.query_regions import as_region, regions_of
from relucid.api.verification import UNSTARTED, in_query_arithmetic, with_certificate
from relucid.core.arrays import Array, Floats
from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.result import Bracket, Result
from relucid.core.text import in_full
from relucid.formats.files import PathLike
from relucid.graph.joining import in_one_arithmetic
from relucid.graph.network import Network
from relucid.search.agreement import TopClassDecision
from relucid.search.brackets import LargestDifference, LargestDifferenceByProbes
from relucid.search.judging.reals import errors_of_runs
from relucid.search.solve import Decision, Wording
from relucid.spec.formula import TRUE, ZERO, Number, Property
from relucid.spec.pair import apart, differences, disagree, is_one_network, not_on_top, paired, without_scores
from relucid.spec.regions import Region
from relucid.spec.statement import BracketStatement, Statement


class NetworkPair(NamedTuple):
    """Two networks, each alone and `joined` on one input. A network that is compared with itself is one member."""

    members: list[Network]
    joined: Network

    @staticmethod
    def of(networks: Sequence[Network]) -> NetworkPair:
        members = in_one_arithmetic(networks)
        joined = paired(members[0], members[-1])
        if joined.replay and not all(each.replay for each in members):
            joined = joined.changed(partial(replace, replay_error=partial(errors_of_runs, members)))
        return NetworkPair(members, joined)


def _check_order_of_classes(pair: NetworkPair) -> None:
    """Classes are compared by their positions, so a name that both networks have must be at the same one."""
    first, second = (list(map(str, each.classes or ())) for each in (pair.members[0], pair.members[-1]))
    for own, other in zip(first, second, strict=False):
        if own != other and own in second:
            raise InputError(f"the networks list their classes in different orders: {quoted(own)} has moved")


@dataclass(frozen=True)
class Agreement:
    """What it takes for two networks to agree on an input."""

    tolerance: Fraction | None  # with None, they must have the same top class
    sign: int  # the top class has the highest output times this

    @staticmethod
    def of(tolerance: Number | None, top_class: bool, lowest_wins: bool) -> Agreement:
        if lowest_wins and not top_class:
            raise InputError("--lowest-wins goes with --top-class")
        limit = None if tolerance is None else as_decimal(tolerance, "the tolerance", least=0)
        return Agreement(limit, -1 if lowest_wins else 1)

    def is_broken_by(self, outputs: Array) -> bool:
        """`outputs` is [network, output]."""
        if self.tolerance is None:
            return bool(np.ptp((self.sign * outputs).argmax(axis=1)))
        return float(np.ptp(outputs.astype(float), axis=0).max()) > self.tolerance

    def decision(
        self, pair: NetworkPair, regions: list[Region], where: str, options: Options, budget: Budget
    ) -> Decision:
        """Whether they disagree anywhere in `regions`, which the closing sentence names by `where`."""
        joined, change = pair.joined, "gives them different top classes"
        if self.tolerance is not None:
            change = f"makes them differ by more than {in_full(self.tolerance)}"
        elif joined.output_shape[1] < 2:
            raise InputError("the networks have one output, so they have no top class")
        elif self.sign > 0 and any(each.lowest_wins for each in pair.members):
            raise InputError("a model's label is that of its lowest output; give --lowest-wins")
        else:
            _check_order_of_classes(pair)
        wording = Wording(
            f"The networks disagree: an input {change}",
            f"The networks agree: no input {where} {change}",
            "It is not known whether the networks agree",
        )
        if self.tolerance is None and not is_one_network(joined):
            return TopClassDecision(*options.basis(joined, budget), regions, wording, pair.members, self.sign)
        unwanted = apart(joined, self.tolerance or ZERO)
        asked = [each.asking(unwanted, asks_for_the_winner=False) for each in regions]
        return Decision(*options.basis(without_scores(joined), budget), asked, wording)

    def statement(self, pair: NetworkPair, region: Property, inside: Floats) -> Statement:
        """The statement that the two networks disagree somewhere in a region.

        Its way "class K" says that each network alone leaves that class there. The writer tries only the class that the
        first network has at the point `inside`.
        """
        joined, count, is_highest = pair.joined, pair.joined.output_shape[1], self.sign > 0
        if self.tolerance is not None or is_one_network(joined):
            return Statement(without_scores(joined), region & apart(joined, self.tolerance or ZERO))

        def leaving(top: int) -> list[Statement]:
            formula = region & not_on_top(top, count, self.sign)
            return [Statement(each, formula, asks_for_the_winner=is_highest) for each in pair.members]

        ways = {f"class {top}": partial(leaving, top) for top in range(count)}
        unlikely = ways.keys() - {f"class {(self.sign * pair.members[0].run(inside)).argmax()}"}
        formula = region & disagree(joined, np.ones(joined.output_shape, bool), self.sign)
        return Statement(joined, formula, asks_for_the_winner=is_highest, own_ways=ways, unlikely_ways=unlikely)


def _largest_difference(joined: Network, region: Property) -> BracketStatement:
    candidates = [sign * difference for difference in differences(joined) for sign in (1, -1)]
    return replace(BracketStatement.of_largest(joined, region, candidates), least=0.0)


def compare(
    first: NetworkLike,
    second: NetworkLike,
    region: PropertyLike,
    tolerance: Number | None = None,
    *,
    top_class: bool = False,
    lowest_wins: bool = False,
    precision: float | None = None,
    certificate: PathLike | None = None,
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
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `SearchOptions`.

    Raises:
        InputError: The input is bad or unsupported, or the networks differ in their number of inputs or outputs.
    """
    settings = with_certificate(Options(**options), certificate)
    is_bracket = tolerance is None and not top_class
    if (top_class and tolerance is not None) or (precision is not None and not is_bracket):
        raise InputError("give at most one of a tolerance, the top class and a precision")
    agreement = Agreement.of(tolerance, top_class, lowest_wins)
    width = checked_tolerance(DEFAULT_TOLERANCE if precision is None else precision, "precision")

    def prepare(budget: Budget) -> Runnable[Result | Bracket]:
        sources = [first] if is_one_file(first, second) else [first, second]
        networks = [as_network(source, budget) for source in sources]
        formula, specification = as_region(region, networks[0], budget)
        regions = regions_of(networks[0], formula, region, budget)
        networks = [in_query_arithmetic(network, regions, settings, "own") for network in networks]
        pair = NetworkPair.of(networks)
        if is_bracket:
            if not regions:
                raise InputError("the input region is empty")
            is_boxes = is_one_network(pair.joined) or all(each.rest is TRUE for each in regions)
            basis = settings.basis(without_scores(pair.joined), budget)
            largest = (LargestDifference if is_boxes else LargestDifferenceByProbes)(*basis, width, regions)
            return settings.certified_bracket(largest, lambda: _largest_difference(largest.network, formula))
        decision = agreement.decision(pair, regions, "in the region", settings, budget)
        inside = np.mean(regions[0].box.outer, axis=0) if regions else np.zeros(pair.joined.graph.input_size)
        job = settings.certified(decision, lambda: agreement.statement(pair, formula, inside))
        return InDeclaredTerms(job, specification, names_witness=False) if specification else job

    unstarted: Result | Bracket = replace(UNSTARTED_BRACKET, lower=0.0) if is_bracket else UNSTARTED
    return settings.run_alone(prepare, unstarted)
