"""Lower bounds on linear sums of a network's elements, for a batch of cases. `node_rule` has the argument."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

import numpy as np

from relucid.checker.balls import least_in_ball
from relucid.checker.claim import Claim
from relucid.checker.node_rule import Enclosed, Ends, Known, of_rows, size_of
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Node


@dataclass(frozen=True, eq=False)
class Cases:
    """Every element lies within its interval, and in each pool some candidate that `may_win` is the largest."""

    low: Floats
    high: Floats
    may_win: Mask  # for each slot after the elements
    step: Indices  # of the proof, which is to deal with this case
    aim: Indices  # the lemma that it serves, if any
    kept: Floats  # what some rules have found out about their nodes; it holds in every part of the case too

    def __len__(self) -> int:
        return len(self.step)

    def take(self, rows: Indices | Mask | slice) -> Cases:
        return Cases(*(getattr(self, each.name)[rows] for each in fields(self)))

    @staticmethod
    def on_boxes(claim: Claim, low: Floats, high: Floats, steps: Indices) -> Cases:
        """Cases that say nothing but that the inputs lie within these ends, which are [case, input]."""
        ends = np.full((len(low), claim.element_count), np.inf)
        may_win = np.ones((len(low), claim.slot_count - claim.element_count), bool)
        kept = np.full((len(low), claim.kept[claim.graph.last].stop), np.nan)
        cases = Cases(-ends, ends, may_win, steps.copy(), np.zeros_like(steps), kept)
        cases.narrow((slice(None), claim.inputs), low, high)
        for node, op in claim.pools:
            cases.winners(claim, node)[:] = op.distinct
        return cases

    @staticmethod
    def join(parts: list[Cases]) -> Cases:
        if len(parts) == 1:
            return parts[0]
        tables = ([getattr(part, each.name) for part in parts] for each in fields(Cases))
        return Cases(*map(np.concatenate, tables))

    def singly(self) -> Iterator[Cases]:
        return (self.take(slice(row, row + 1)) for row in range(len(self)))

    def winners(self, claim: Claim, pool: Node) -> Mask:
        """[case, unit, candidate]: a view of `may_win`."""
        slots, first = claim.arguments[pool.id], claim.element_count
        return self.may_win[:, slots.start - first : slots.stop - first].reshape(len(self), pool.size, -1)

    def ends(self, claim: Claim, node: int) -> Ends:
        return self.low[:, claim.spans[node]], self.high[:, claim.spans[node]]

    def known(self, claim: Claim, node: Node, gamma: float, variants: int = 1) -> Known:
        slots, first = claim.arguments[node.id], claim.element_count
        may_win = self.may_win[:, slots.start - first : slots.stop - first]
        sources = [self.ends(claim, source) for source in node.sources]
        return Known(sources, self.ends(claim, node.id), may_win, gamma, variants, self.kept[:, claim.kept[node.id]])

    def are_numbers(self, claim: Claim, rows: Indices, elements: Indices) -> Mask:
        """Whether each of these elements has a value all over its case, so that it can be split."""
        is_bounded = np.isfinite(self.low[rows, elements]) & np.isfinite(self.high[rows, elements])
        return (elements < claim.inputs.stop) | is_bounded

    @property
    def is_empty(self) -> Mask:
        return np.asarray((self.low > self.high).any(axis=1))

    def narrow(self, where: Any, low: Array | float, high: Array | float) -> None:
        self.low[where], self.high[where] = np.fmax(self.low[where], low), np.fmin(self.high[where], high)


class Enclosure:
    """Each node between planes, on the intervals of some cases. `add` takes the nodes in turn."""

    def __init__(self, claim: Claim, cases: Cases, gamma: float, variants: int = 1) -> None:
        self.claim, self.cases, self.gamma, self.variants = claim, cases, gamma, variants
        self.nodes: MutableMapping[int, Enclosed] = {}
        self.sources: dict[int, tuple[int, ...]] = {}  # of the nodes whose planes are in others than their own
        self.underflow = TINY * (1 + self.size(INPUT).sum(axis=1))

    @staticmethod
    def of_all_nodes(claim: Claim, cases: Cases, gamma: float) -> Enclosure:
        enclosure = Enclosure(claim, cases, gamma)
        for node in claim.graph.nodes:
            enclosure.add(node)
        return enclosure

    def ends(self, node: int) -> Ends:
        return self.cases.ends(self.claim, node)

    def size(self, node: int) -> Floats:
        return size_of(self.ends(node))

    def known(self, node: Node) -> Known:
        return self.cases.known(self.claim, node, self.gamma, self.variants)

    def add(self, node: Node) -> None:
        """Relax the next node, and narrow its intervals to what those of its sources give."""
        self.nodes[node.id] = enclosed = self.claim.rules[node.id].enclosed(self.known(node))
        low, high = enclosed.ends
        self.cases.narrow((slice(None), self.claim.spans[node.id]), lower_or_unknown(low), -lower_or_unknown(-high))
        self.underflow += TINY * self.size(node.id).sum(axis=1)

    def pull(self, pending: dict[int, Floats], rows: Indices, stated: Floats | None = None) -> tuple[Floats, Floats]:
        """Slopes on the inputs and a constant, whose sum is below the `pending` coefficients times their nodes.

        Each row belongs to the case and the variant that `rows` names. Arguments get the coefficients that are
        `stated`, and elsewhere those of the plane below for a positive coefficient, and of that above otherwise.
        """
        claim, owners = self.claim, rows % len(self.cases)
        total = -self.underflow[owners]
        for node in reversed(claim.graph.nodes):
            a = pending.pop(node.id, None)
            feeds_the_margins = node.id in claim.graph.nodes[-1].sources  # often with no coefficient at all
            if a is None or (feeds_the_margins and not a.any()):
                continue
            own = None if stated is None else stated[:, claim.arguments[node.id]]
            parts, constant = self.through(node.id, a, rows, own)
            total += constant
            for source, part in zip(self.sources.get(node.id, node.sources), parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        a = pending[INPUT] if INPUT in pending else np.zeros((len(rows), claim.graph.input_size))
        return a, total - self.gamma * np.vecdot(np.abs(a), of_rows(self.size(INPUT), rows))

    def through(self, node: int, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        """One node's part in `pull`."""
        return self.nodes[node].pull(a, rows, stated)

    def least(self, pending: dict[int, Floats], owners: Indices, stated: Floats | None = None) -> Floats:
        """The least value on the inputs of what `pull` gives, for each row."""
        a, total = self.pull(pending, owners, stated)
        return total + self.least_on_inputs(a, *(of_rows(end, owners) for end in self.ends(INPUT)))

    def least_on_inputs(self, a: Floats, low: Floats, high: Floats) -> Floats:
        """The least of `a` times the inputs in a box, and in the claim's ball. `pull` has paid for the rounding."""
        least = np.minimum(a * low, a * high).sum(axis=-1)
        return np.fmax(least, least_in_ball(a, low, high, self.claim.ball, self.gamma)) if self.claim.ball else least

    def exact_least(self, multipliers: Array) -> Fraction:
        """A leaf's bound for a single case, in rationals. Raises OverflowError if it needs an infinite end."""
        claim, a = self.claim, multipliers[: self.claim.element_count].copy()
        total = _exact_least_of_sum(-a, self.cases.low[0], self.cases.high[0])
        for node in reversed(claim.graph.nodes):
            own, on_sources = a[claim.spans[node.id]], [a[claim.spans[source]] for source in node.sources]
            total += self.nodes[node.id].exact_pull(own, multipliers[claim.arguments[node.id]], on_sources)
        return total + _exact_least_of_sum(a[claim.inputs], *(end[0] for end in self.ends(INPUT)))


def _exact_least_of_sum(a: Array, low: Floats, high: Floats) -> Fraction:
    return sum((a[i] * Fraction((low if a[i] > 0 else high)[i]) for i in np.flatnonzero(a)), Fraction(0))


def gamma_of(claim: Claim) -> float:
    """The relative allowance for rounding, as the top of `node_rule` explains it."""
    return 4 * (claim.slot_count + sum(rule.longest_sum for rule in claim.rules.values()) + 16) * EPSILON
