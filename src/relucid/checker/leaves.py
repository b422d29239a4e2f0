"""The step `LEAF`: one backward pass, with the multipliers that the certificate states."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.node_rule import Enclosed, Known, NodeRule, UniformRule, paid, require
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import lower_or_unknown
from relucid.formats.certificate import Proof
from relucid.graph.graph import INPUT


class Aims(NamedTuple):
    """What each lemma bounds from below: an element times a sign."""

    elements: Indices
    signs: Floats
    bounds: list[tuple[Indices, Floats]]  # some lemmas' numbers with their leaves' bounds; threads add to it


def leaf_bounds(proof: Proof, cases: Cases, aims: Aims | None, enclosure: Enclosure) -> Floats:
    """For each case, a lower bound on its aim; with no aims, on zero."""
    owners, slots, places = proof.entries(cases.step)
    slopes, constants = leaf_planes(cases, (owners, slots, proof.values[places]), aims, enclosure)
    least = constants + enclosure.least_on_inputs(slopes, *enclosure.ends(INPUT))
    return np.where(cases.is_empty, np.inf, lower_or_unknown(least))


def leaf_planes(
    cases: Cases, multipliers: tuple[Indices, Indices, Floats], aims: Aims | None, enclosure: Enclosure
) -> tuple[Floats, Floats]:
    """For each case, the slopes and the constant of a plane in the inputs that is below its aim, or below zero.

    The aim is (aim + m.e) - m.e, for multipliers m on the elements e. The intervals bound the second term.

    Args:
        multipliers: The case, the slot and the value of each.
        enclosure: Of these cases, or of a single case that includes them all.
    """
    (owners, slots, values), claim, rows = multipliers, enclosure.claim, np.arange(len(cases))
    require((slots < claim.slot_count).all(), "a step names a slot that the network lacks")
    stated = np.full((len(cases), claim.slot_count), np.nan)
    stated[:, : claim.element_count] = 0
    stated[owners, slots] = values
    a, is_named = stated[:, : claim.element_count], np.zeros(claim.slot_count, bool)
    is_named[slots] = True

    named = np.flatnonzero(is_named[: claim.element_count])
    m = a[:, named]
    terms = np.where(m == 0, 0, -m * np.where(m > 0, cases.high[:, named], cases.low[:, named]))
    total = (terms - enclosure.gamma * np.abs(terms)).sum(axis=1)
    if aims:
        a[rows, aims.elements[cases.aim]] += aims.signs[cases.aim]
        is_named[aims.elements[cases.aim]] = True
    restated = [node for node, span in claim.arguments.items() if is_named[span].any()]
    pending = {node: a[:, span] for node, span in claim.spans.items() if node in restated or is_named[span].any()}
    if enclosure.cases is not cases:
        enclosure, rows = _for_parts(enclosure, cases, restated), np.zeros_like(rows)
    slopes, constants = enclosure.pull(pending, rows, stated)
    return slopes, total + constants


def _for_parts(whole: Enclosure, parts: Cases, restated: list[int]) -> Enclosure:
    """The planes of a whole case hold in its parts too. Only the `restated` nodes read the parts' own intervals."""
    claim, mixed = whole.claim, copy.copy(whole)
    mixed.nodes = {}
    for node, enclosed in whole.nodes.items():
        known = parts.known(claim, claim.nodes[node], whole.gamma) if node in restated else None
        mixed.nodes[node] = _EnclosedInParts(enclosed, claim.rules[node], known)
    return mixed


class _EnclosedInParts(Enclosed):
    """One node, with a row for each part of the case that it is enclosed in. `known` is what the parts say of it."""

    def __init__(self, whole: Enclosed, rule: NodeRule, known: Known | None) -> None:
        self._whole, self._rule, self._known = whole, rule, known

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        if self._known is None or stated is None:
            return self._whole.pull(a, rows, None)
        if not isinstance(self._rule, UniformRule):
            return self._rule.enclosed(self._known).pull(a, np.arange(len(a)), stated)

        # A unit with a stated coefficient is bounded on its part's intervals, and the others by the shared planes.
        units = np.flatnonzero(~np.isnan(stated).all(axis=0))
        p = stated[:, units]
        is_stated, others = ~np.isnan(p), a.copy()
        others[:, units] = np.where(is_stated, 0, a[:, units])
        (on_source,), constant = self._whole.pull(others, rows, None)
        p[~is_stated] = 0
        on_source[:, units] += p
        least, charge = self._rule.remainder(self._known.of_units(units), a[:, units], p)
        return [on_source], constant + paid(least, charge).sum(axis=1, where=is_stated)
