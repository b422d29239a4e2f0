"""Input sets, as a predicate on the inputs of a graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.domains.forms import check_cells
from relucid.domains.predicate import Predicate
from relucid.domains.shapes import Star
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine
from relucid.ops.affine import Term
from relucid.ops.maps import Dense, Sparse
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import Comparison
from relucid.spec.lattice import on_codes
from relucid.spec.projection import BallProjection
from relucid.spec.regions import Region, as_safe_rows, conjuncts

_MIXED_CORNERS = 3


@dataclass(frozen=True, eq=False)
class InputSet:
    """A network's inputs, as the image of a predicate's variables under `embedding`, or else as those variables."""

    predicate: Predicate
    embedding: Affine | None = None
    box: Box | None = None  # if the set is just this box

    @staticmethod
    def of_region(region: Region) -> InputSet:
        """The box and the linear constraints among inputs. Conditions on outputs are left out."""
        predicate = Predicate.box(*region.box.outer, region.ball)
        linear = [
            part for part in conjuncts(region.rest) if isinstance(part, Comparison) and part.terms and part.on_inputs
        ]
        if not linear and region.ball:
            return InputSet(predicate)
        if not linear:
            return replace(InputSet._without_pinned(region.box), box=region.box)
        check_cells(len(linear), len(predicate))
        rows, columns, weights, limits = as_safe_rows(linear, predicate.magnitudes)
        matrix = np.zeros((len(linear), len(predicate)))
        matrix[rows, columns] = weights
        return InputSet(predicate.with_rows(matrix, limits))

    @staticmethod
    def _without_pinned(box: Box) -> InputSet:
        (low, high), free = box.outer, box.free_inputs
        if len(free) in (0, len(low)):
            return InputSet(Predicate.box(low, high))
        ones, pinned = np.ones(len(free)), box.low.where(~box.is_free, Ends.of_floats(np.zeros(len(low))))
        term = Term(Sparse(ones, free, np.arange(len(free)), len(low), len(free)), Reals.of(ones))
        return InputSet(Predicate.box(low[free], high[free]), Affine((term,), pinned.as_reals()))

    @staticmethod
    def of_star(star: Star, input_size: int) -> InputSet:
        if len(star.forms) != input_size:
            raise InputError(f"the set has {len(star.forms)} dimensions and the network has {input_size} inputs")
        basis = star.forms.slopes(len(star.predicate))
        centre = Reals(star.forms.offset, star.forms.error)
        return InputSet(star.predicate, Affine((Term(Dense(basis), Reals.of(basis)),), centre))

    def posed(self, graph: Graph, drops_pinned: bool) -> tuple[Graph, Predicate]:
        """A graph and a predicate for a domain to walk. A box that a quantizer reads is replaced by its codes."""
        box = self.box
        if box is None:
            return self.feeding(graph), self.predicate
        if graph.has_steps and (restated := on_codes(graph, box)):
            graph, box, _ = restated
        inputs = InputSet._without_pinned(box) if drops_pinned else InputSet(Predicate.box(*box.outer))
        return inputs.feeding(graph), inputs.predicate

    def feeding(self, graph: Graph) -> Graph:
        """The graph with the predicate's variables for its inputs."""
        if self.embedding is None:
            return graph
        moved = (replace(node, id=node.id + 1, sources=tuple(s + 1 for s in node.sources)) for node in graph.nodes)
        return Graph((len(self.predicate),), (Node(INPUT + 1, self.embedding, (INPUT,), graph.input_shape), *moved))


def sample(predicate: Predicate, count: int, random: np.random.Generator) -> Floats:
    """[variable, point]: points spread over the set, or none if it is empty."""
    points = predicate.random_points(count, random)
    if not len(predicate.rows) and not predicate.ball:
        return points
    corners = predicate.minimisers(random.normal(size=(min(count, 24), len(predicate))))
    corners = corners[:, np.isfinite(corners).all(axis=0)]
    if not corners.size:
        return corners
    # A mix of corners is inside. Go from one towards each point as far as the set allows.
    inner = corners[:, random.integers(corners.shape[1], size=(_MIXED_CORNERS, count))].mean(axis=1)
    if predicate.ball:
        points, inner = map(BallProjection(predicate.ball, "float64"), (points, inner))
    room, rise = np.maximum(predicate.limits[:, None] - predicate.rows @ inner, 0), predicate.rows @ (points - inner)
    reach = np.where(rise > room, room / rise, 1).min(axis=0, initial=1)
    return inner + (points - inner) * np.where(reach < 1, reach * random.random(count) ** 0.5, 1)
