"""The steps that bound a box, as the ladder's rungs do. A draft takes a cheap one, and a leaf that fails a dearer."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from relucid.bounding.backsub import product_that_suits_ellipsoids
from relucid.bounding.ladder import Ladder
from relucid.bounding.means import Means
from relucid.bounding.relevance import elements_read, neighbours_together
from relucid.checker.claim import Claim
from relucid.checker.exact_centres import suits_exact_centres
from relucid.core.arrays import Indices
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT
from relucid.graph.loops import WIDEST_STATE
from relucid.search import heuristics
from relucid.search.proofs.drafts import after
from relucid.search.proofs.steps import CLIPS, ProofStep


def _backwards(elements: Indices, is_parallel: bool = False) -> ProofStep:
    return ProofStep(Kind.BACKWARDS, int(is_parallel), slots=elements.astype(np.int32), values=np.zeros(len(elements)))


def leaf_after(steps: list[ProofStep], *dearer: ProofStep, bisections: int | None = None) -> ProofStep:
    return after(steps, ProofStep(bisections=bisections, dearer=dearer))


class Rungs:
    """Each step here still awaits its child."""

    def __init__(self, claim: Claim, budget: Budget) -> None:
        self._claim, self._ladder = claim, Ladder(claim.graph, Means.on_the_cpu(budget))
        self.forwards = ProofStep(Kind.FORWARDS, WIDEST_STATE if self._ladder.loop else 0)
        is_small = not (self._ladder.is_large or (self._ladder.loop and not claim.ball))
        self.is_small = is_small or len(claim.twins) > 0  # only BOUND follows twins

    @cached_property
    def _with_ellipsoids(self) -> ProofStep | None:
        """The forward pass, with thinner planes around the matrix products to which the engines give those."""
        claim = self._claim
        nodes = [node for node in claim.graph.nodes if product_that_suits_ellipsoids(claim.graph, node)]
        slots = np.array([claim.spans[node.id].start for node in nodes], np.int32)
        return replace(self.forwards, slots=slots, values=np.zeros(len(slots))) if nodes else None

    @cached_property
    def _margins(self) -> Indices:
        return self._claim.margins.start + np.flatnonzero(~self._claim.is_limit)

    @cached_property
    def _all_units(self) -> ProofStep:
        """For those that the margins depend on, unless intervals are exact for them."""
        claim, graph, is_read = self._claim, self._claim.graph, elements_read(self._claim.graph)
        readers = [node for node in graph.nodes if not node.op.as_affine]
        if self._with_ellipsoids:  # a zonotope bounds the factors and scores of attention about as well
            readers = [node for node in readers if not node.op.as_coupled]
        arguments = {source for node in readers for source in node.sources}
        listed = [self._margins]
        for node in graph.nodes:
            if node.id in arguments and not (node.sources == (INPUT,) and node.op.as_affine and not claim.ball):
                elements = np.flatnonzero(is_read[node.id]) if node.id in is_read else np.arange(node.size)
                listed.append(claim.spans[node.id].start + neighbours_together(elements, graph.shapes[node.id]))
        return _backwards(np.concatenate(listed))

    @cached_property
    def _margins_alone(self) -> ProofStep:
        return _backwards(self._margins)

    @cached_property
    def of_a_part(self) -> ProofStep:
        """For a part of a box that has had `first`."""
        if self.is_small:
            return ProofStep(Kind.BOUND, CLIPS)
        return self.forwards if self._ladder.loop else self._all_units

    @cached_property
    def _needs_exact_centres(self) -> bool:
        """Whether the network is so deep that rounding would swamp `FORWARDS`, and all of that rounding is our own."""
        claim, layers = self._claim, len(list(self._claim.graph.nonlinear()))
        is_deep = layers >= heuristics.LEAST_LAYERS_FOR_EXACT_CENTRES
        return is_deep and suits_exact_centres(claim)

    def first(self, free_inputs: int) -> list[ProofStep]:
        """What makes `of_a_part` cheaper and tighter on a large network: a zonotope's bounds, by the cheaper way."""
        if self._with_ellipsoids:
            return [self._with_ellipsoids]
        if self.is_small or self._ladder.loop or self._claim.ball:
            return []
        if self._ladder.costs.favour_forwards_from(free_inputs):
            return [ProofStep(Kind.EXACT_CENTRES) if self._needs_exact_centres else self.forwards]
        return [replace(self._all_units, subject=1)]

    def _suits_slabs(self, free_inputs: int) -> bool:
        """Whether, on a small network's whole box, `BACKWARDS` gives the bounds of `BOUND` in a part of its time."""
        claim, graph = self._claim, self._claim.graph
        is_plain = not (claim.ball or len(claim.twins) or graph.has_coupled or graph.has_steps)
        return self.is_small and is_plain and free_inputs >= heuristics.LEAST_INPUTS_FOR_SLABS

    def best(self, free_inputs: int) -> list[ProofStep]:
        """Steps whose bounds are about those that the engines start from."""
        if self._suits_slabs(free_inputs):
            return [self._all_units]
        return [*self.first(free_inputs), self.of_a_part]

    def by_forms(self) -> ProofStep:
        """A proof for a box that linear forms have refuted."""
        return leaf_after([self.forwards], self._margins_alone, bisections=0)

    def climbed(self, rung: int, free_inputs: int, bisections: int | None) -> ProofStep:
        """A proof for a box that bounds alone have refuted, on this rung of the ladder."""
        is_plain = not (self._claim.ball or len(self._claim.twins) or self._with_ellipsoids)
        if self.is_small and is_plain and self._claim.network.is_quantized:
            # Nearly every unit of a quantizer is open, so tightening them all is dear, and it gains little.
            return leaf_after([self._margins_alone], self._all_units, self.of_a_part, bisections=bisections)
        if self._suits_slabs(free_inputs):
            return leaf_after([self._all_units], self.of_a_part, bisections=bisections)
        if self.is_small and not self._with_ellipsoids:
            return leaf_after([self.of_a_part], bisections=bisections)
        best = self.best(free_inputs)
        if rung == 1 and self._ladder.is_large:
            return leaf_after([self._margins_alone], *best, bisections=bisections)
        if rung < 3:
            return leaf_after(best[:1], self._margins_alone, *best[1:], bisections=bisections)
        return leaf_after(best, bisections=bisections)
