"""Finding the parts of a certificate: those that refute a statement, and the one that shows a witness."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache

import numpy as np

from relucid.api.claims import claim_to_refute, claim_to_witness, proof_part, witness_part
from relucid.api.query_regions import regions_to_decide
from relucid.checker.claim import SCORES, SPANS, TABLES, WHOLE_STEPS, Claim
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.checker.witness import check_witness
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.options import Engine
from relucid.core.result import Result, Witness
from relucid.formats.certificate import CertificatePart
from relucid.graph.input_codes import path_to_quantizer
from relucid.graph.network import SCORES_OF_CODES
from relucid.search import heuristics
from relucid.search.proofs.certifying import NotedDecision
from relucid.search.proofs.drafts import after
from relucid.search.proofs.pairing import twins_in
from relucid.search.proofs.rungs import Rungs
from relucid.search.proofs.steps import ProofStep, flattened
from relucid.search.solve import Job, Wording
from relucid.spec.regions import Region, in_box, joined
from relucid.spec.screening import screened
from relucid.spec.statement import BOUNDED, EXECUTIONS, MEMBERS, Statement


def _regions(statement: Statement, budget: Budget) -> list[Region]:
    found = regions_to_decide(statement.network, in_box(statement.formula, statement.box), statement.source, budget)
    return [replace(each, ball=statement.ball, asks_for_the_winner=statement.asks_for_the_winner) for each in found]


def _choices(statement: Statement, regions: list[Region], engine: Engine) -> dict[str, tuple[float, ...]]:
    """For `claim_to_refute`. Where the best form of the graph depends on a box, it is the one around all regions."""
    network, graph = statement.network, statement.network.graph
    choices: dict[str, tuple[float, ...]] = {WHOLE_STEPS: ()} if graph.has_steps else {}
    if SCORES_OF_CODES in network.variables:
        choices[SCORES] = ()
    if network.graph.has_dynamic_steps:
        choices[SPANS] = ()
    are_boxes = not (statement.ball or any(each.on_inputs for region in regions for each in region.rest.comparisons()))
    is_on_codes = graph.has_steps and are_boxes and path_to_quantizer(network.reading(network.variables["Y"]).nodes)
    if is_on_codes and engine != "planet":  # that engine takes no tables
        choices[TABLES] = ()
    if graph.is_piecewise_linear:
        return choices
    from relucid.graph.region_forms import choices_for_box

    low, high = np.stack([region.box.outer for region in regions or [joined([], graph.input_size)]], axis=1)
    return choices | choices_for_box(statement.network, *np.nan_to_num([low.min(axis=0), high.max(axis=0)]))


@dataclass(eq=False)
class PartFinder:
    """It searches with the means and the strategy of `job`, whose network plays no part."""

    job: Job
    wording: Wording
    searched: Statement | None = field(default=None, init=False)  # the latest that needed a search
    latest: NotedDecision | None = field(default=None, init=False)
    result: Result | None = field(default=None, init=False)  # of that search, once it has one
    _is_among_many: bool = field(default=False, init=False)  # then most statements need no search

    def parts(
        self, statement: Statement, budget: Budget, is_worth_more: Callable[[], bool] = lambda: True
    ) -> list[CertificatePart]:
        """The parts that refute a statement. Raises Undecided or OutOfTime if none are found.

        `is_worth_more` is asked whether to go on, once a way has failed or the inputs have proved to be unbounded.
        """
        self._is_among_many |= MEMBERS in statement.ways
        if self._is_among_many and statement.can_have_a_proof:
            with suppress(Rejected):
                return [self._by_bounds(statement, budget)]
        failure = Undecided(statement.network.uncovered)
        for name in statement.ways:
            if name in statement.unlikely_ways:
                continue
            try:
                return self._by_way(statement, name, budget)
            except Undecided as error:
                if name in (MEMBERS, EXECUTIONS) or not is_worth_more():
                    raise
                failure = error
        if not statement.can_have_a_proof:
            raise failure
        regions = _regions(statement, budget)
        if BOUNDED in statement.ways and any(region.unbounded for region in regions):
            if not is_worth_more():
                raise Undecided("some input has no bound")
            return self._by_way(statement, BOUNDED, budget)
        return [self._by_search(statement, regions, budget)]

    def _by_way(self, statement: Statement, way: str, budget: Budget) -> list[CertificatePart]:
        return [CertificatePart(way), *(part for each in statement.ways[way]() for part in self.parts(each, budget))]

    def _claim(
        self, statement: Statement, regions: list[Region], budget: Budget
    ) -> tuple[Claim, dict[str, tuple[float, ...]]]:
        """With the choices that give it."""
        claim = claim_to_refute(statement, choices := _choices(statement, regions, self.job.strategy.engine))
        if twins := twins_in(claim, regions, budget):
            claim.twins = choices["twins"] = twins
        return claim, choices

    @np.errstate(all="ignore")
    def _by_bounds(self, statement: Statement, budget: Budget) -> CertificatePart:
        """A proof with no search, which may settle many members of a union at once."""
        claim, choices = self._claim(statement, _regions(statement, budget), budget)
        free_inputs = np.count_nonzero(np.less(*claim.input_ends))
        proof = flattened([after(Rungs(claim, budget).best(int(free_inputs)), ProofStep())])[0]
        Checker(claim, proof, budget, heuristics.CHECKER_CAUTION).check()
        return proof_part(claim, proof, choices)

    def _by_search(self, statement: Statement, regions: list[Region], budget: Budget) -> CertificatePart:
        job = self.job
        claim, choices = self._claim(statement, regions, budget)
        regions = [screened(claim.network, region) for region in regions]
        basis = claim.network, replace(job.query.apart(), budget=budget.part()), job.strategy, job.on_progress
        self.result, self.latest = None, NotedDecision(*basis, regions, self.wording, claim)
        self.searched = statement
        self.result = self.latest.run()
        if self.result.verdict != "unsat":
            budget.check()
            raise Undecided(f"a search that keeps notes ended in {self.result.verdict}")
        return proof_part(claim, self.latest.proof(), choices)


def _stated_points(statement: Statement, witness: Witness, budget: Budget) -> Iterator[tuple[Fraction, ...]]:
    """A witness's input, and then the same with the inputs that some region pins at their stated values."""
    yield (point := witness.exact_inputs or tuple(map(Fraction, witness.inputs.ravel().tolist())))
    inside = {tuple(map(each.box.nearest, range(len(point)), point)) for each in _regions(statement, budget)}
    yield from sorted(inside, key=lambda each: np.abs(np.array(each, float) - witness.inputs.ravel()).max())


@np.errstate(all="ignore")
def part_that_shows(statement: Statement, witness: Witness, budget: Budget) -> CertificatePart:
    """Raises Rejected unless the checker accepts the witness."""
    rejection, claim_of = Rejected("the witness is outside the region"), cache(claim_to_witness)
    for point in _stated_points(statement, witness, budget):
        for claim in map(claim_of, statement.around(point)):
            try:
                check_witness(claim, point, witness.element_type)
            except Rejected as error:
                rejection = error
            else:
                return witness_part(claim, point, witness.element_type)
    raise rejection
