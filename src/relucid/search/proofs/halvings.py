"""The note of a search that halves boxes of inputs, and the tree of splits that it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.search.proofs.steps import ProofStep

if TYPE_CHECKING:
    from relucid.search.proofs.journal import RegionNotes


@dataclass(frozen=True, eq=False)
class SettledBoxes:
    """The parts into which a box was halved, again and again. The ends are [input, part]."""

    low: Floats
    high: Floats
    by_forms: bool  # linear forms were carried forwards in each, in place of back-substitution
    handed_over: Mapping[int, RegionNotes | None] = field(default_factory=dict)  # on the parts that another search took


def name_of_box(low: Floats, high: Floats) -> bytes:
    return (np.append(low, high) + 0.0).tobytes()  # so that zero has one sign


def trees_of(notes: Sequence[SettledBoxes], leaf: Callable[[int], ProofStep], budget: Budget) -> list[ProofStep]:
    """A tree for each note. `leaf` gives the proof of a part, by its number among those of all the notes.

    A box is split at the middle of an input that cuts through none of its parts. All boxes of one depth go at once.
    """
    low, high = (np.hstack([getattr(each, end) for each in notes]).T for end in ("low", "high"))
    inputs = np.flatnonzero((low < high).any(axis=0) | (np.arange(low.shape[1]) == 0))  # most may be pinned
    low, high = low[:, inputs], high[:, inputs]
    boxes = roots = [ProofStep() for _ in notes]
    parts, owners = np.arange(len(low)), np.repeat(np.arange(len(notes)), [each.low.shape[1] for each in notes])
    while boxes:
        budget.check()
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        least, most = np.minimum.reduceat(low[parts], starts), np.maximum.reduceat(high[parts], starts)
        middles = least / 2 + most / 2
        is_above = low[parts] >= middles[owners]
        can_cut = np.logical_and.reduceat(is_above | (high[parts] <= middles[owners]), starts)
        can_cut &= (least < middles) & (middles < most)
        axes, is_cut, halves = can_cut.argmax(axis=1), can_cut.max(axis=1), list[ProofStep]()
        for number, box in enumerate(boxes):
            if is_cut[number]:
                halves += ProofStep(), ProofStep()
                axis = axes[number]
                box.become(ProofStep(Kind.SPLIT, int(inputs[axis]), halves[-2:], float(middles[number, axis])))
            else:
                box.become(leaf(int(parts[starts[number]])))
        owned_by = 2 * (np.cumsum(is_cut) - 1)[owners] + is_above[np.arange(len(parts)), axes[owners]]
        kept = np.flatnonzero(is_cut[owners])
        kept = kept[np.argsort(owned_by[kept], kind="stable")]
        boxes, parts, owners = halves, parts[kept], owned_by[kept]
    return roots
