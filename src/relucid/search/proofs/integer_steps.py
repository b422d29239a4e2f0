"""The tree of `WHOLE` steps that a search over integer inputs has noted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from relucid.formats.certificate import Kind
from relucid.search.proofs.steps import ProofStep, bounded
from relucid.spec.box import Box


class IntegerCut(NamedTuple):
    """An input is at most `cut` in the first half of a box, and above it in the second."""

    input: int
    cut: int
    halves: list[Box]


def of_integer_parts(
    root: Box, parts: Mapping[Box, IntegerCut | dict[int, range]], of_whole_box: Callable[[Box], ProofStep]
) -> ProofStep:
    """`parts` has the boxes that were cut, and the ranges of the inputs in those that were tried point by point."""
    stack = [(first := ProofStep(), root)]
    while stack:
        step, box = stack.pop()
        if (part := parts.get(box)) is None:
            step.become(of_whole_box(box))
        elif isinstance(part, IntegerCut):
            step.become(ProofStep(Kind.WHOLE, part.input, (ProofStep(), ProofStep()), part.cut))
            stack += zip(step.children, part.halves, strict=True)
        else:
            step.become(_each_point(part))
    return first


def _each_point(ranges: dict[int, range]) -> ProofStep:
    for index, own in ranges.items():
        if middle := len(own) // 2:
            halves = [_each_point(ranges | {index: half}) for half in (own[:middle], own[middle:])]
            return ProofStep(Kind.WHOLE, index, halves, own[middle - 1])
    return bounded(ProofStep())
