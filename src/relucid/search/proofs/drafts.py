"""The parts of a draft that follow the query's formula. The prover and the mender both use them."""

from __future__ import annotations

from dataclasses import replace

from relucid.checker.claim import Claim, Clause
from relucid.core.arrays import Indices
from relucid.formats.certificate import Kind
from relucid.search.proofs.journal import RegionNotes
from relucid.search.proofs.steps import (
    CLIPS,
    ProofStep,
)
from relucid.spec.formula import Property, all_of, any_of


def are_on_inputs(claim: Claim, options: tuple[Clause, ...]) -> bool:
    return not options or any(claim.comparisons[margin].on_inputs for each in options for margin in each.mentioned)


def formula_of(claim: Claim, clause: Clause, margins: Indices) -> Property:
    """The clause, with these in place of its own margins."""
    options = (any_of(formula_of(claim, each, each.margins) for each in options) for options in clause.disjunctions)
    return all_of([*(claim.comparisons[margin] for margin in margins), *options])


def opening(clause: Clause, number: int) -> ProofStep:
    return ProofStep(Kind.CASES, number, [ProofStep() for _ in clause.disjunctions[number]])


def after(steps: list[ProofStep], last: ProofStep) -> ProofStep:
    """Chain steps that each await their last child."""
    for step in reversed(steps):
        last = replace(step, children=(*step.children, last))
    return last


def of_conjunctions(clause: Clause, notes: RegionNotes) -> ProofStep:
    """The tree of cases that the notes record. A gap in them becomes a bare leaf."""
    root, known = ProofStep(), set(notes.margins.tolist())
    stack = [(root, clause)]
    while stack:
        step, clause = stack.pop()
        name = frozenset(known.intersection(clause.margins.tolist()))
        inner = notes.opened.get(name) if name not in notes.refuted else None
        mentions = ({m for each in options for m in each.mentioned.tolist()} for options in clause.disjunctions)
        fitting = [(len(own), number) for number, own in enumerate(mentions) if inner <= own] if inner else []
        if fitting:
            step.become(opening(clause, min(fitting)[1]))
            choices = (clause.choosing(step.subject, each) for each in clause.disjunctions[step.subject])
            stack += zip(step.children, choices, strict=True)
            continue
        own = notes.refuted.get(name)
        if not (own and (own.has_nogoods or own.lemmas)):  # a part of it may have been refuted in an earlier round
            own = next((each for part, each in notes.refuted.items() if part < name and each.has_nogoods), own)
        if own:
            lemmas = [each for lemma in own.lemmas for each in (lemma, ProofStep(Kind.BOUND, CLIPS))]
            step.become(after(lemmas, own.proof()))
    return root
