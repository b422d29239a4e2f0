"""What the pictures of sets show: sampled points, each domain's polygons, and where a property is violated."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet, sample
from relucid.domains.predicate import Predicate
from relucid.domains.shapes import Star, directions, outline
from relucid.domains.stars import ZonotopeDomain
from relucid.graph.graph import Graph
from relucid.graph.network import Elements, Network
from relucid.ops import Activation
from relucid.ops.operator import open_units
from relucid.search.output_ranges import Setting
from relucid.search.ranges import Bisector, Cell
from relucid.spec.problem import Problem
from relucid.spec.regions import Region

_DIRECTIONS = 180
_LEAST_SAMPLES, _MOST_SAMPLES = 16, 1500
_MOST_CELLS = 2**24  # of all the samples at the widest node
_BATCH_CELLS = 2**22  # of all the nodes, at the points that are evaluated together


def sampled_inputs(graph: Graph, inputs: InputSet) -> Floats:
    """[input, point]: points spread over the set."""
    count = int(np.clip(_MOST_CELLS // graph.column_cost, _LEAST_SAMPLES, _MOST_SAMPLES))
    points = sample(inputs.predicate, count, np.random.default_rng(0))
    return inputs.embedding.evaluate(points) if inputs.embedding else points


def in_batches(function: Callable[[Floats], Array], graph: Graph, points: Floats) -> Array:
    """A function that evaluates the graph, applied to a few columns of `points` at a time."""
    count = min(1 + points.shape[1] * sum(graph.sizes.values()) // _BATCH_CELLS, points.shape[1])
    return np.hstack([function(part) for part in np.array_split(points, count, axis=1)])


def polygons(
    setting: Setting, pair: Elements, scale: Floats, choice: DomainChoice, budget: Budget
) -> list[Floats] | str:
    """What a domain says of two elements: a polygon for each part of each cell, or why there is none."""
    # Stars know their own outline. The other domains are asked for a bound in each of many directions.
    is_star = isinstance(choice.on(setting.network.graph, budget), ZonotopeDomain)
    normals = directions(4 if is_star else _DIRECTIONS)
    rows = np.repeat(np.arange(len(normals)), 2)
    graph = setting.network.measuring(pair.take(np.tile([0, 1], len(normals))), rows, (normals / scale).ravel())

    def outlines(own: Graph, predicate: Predicate) -> Iterator[Floats]:
        domain = choice.on(own, budget)
        for part in domain.walk(predicate):
            if ((least := domain.least(part)) == -np.inf).any():
                raise Undecided("unbounded")
            if not np.isfinite(least).all():  # the part is empty
                continue
            if is_star:
                yield Star.of_forms(part.values[own.last], part.predicate).project()
            else:
                yield outline(normals, least)

    def work() -> list[Floats]:
        found: list[Floats] = []
        with np.errstate(all="ignore"):
            for inputs in setting.sets:
                own, predicates = inputs.feeding(graph), [inputs.predicate]
                if choice.splits:
                    bisector = Bisector(own, choice, budget)
                    bisector.narrow(cells := {bisector.cell(inputs.predicate)})
                    predicates = [cell.predicate for cell in cells]
                found += (polygon * scale for predicate in predicates for polygon in outlines(own, predicate))
        return found

    try:
        return budget.enforce(work)
    except OutOfTime:
        return "timed out"
    except Undecided:
        return "no result"


def unsafe_outputs(network: Network, region: Region, point: Floats, pair: Elements) -> Callable[[Floats], Mask]:
    """A test of which values of two outputs are unsafe, with all else as it is at the input `point`."""
    problem = Problem.of(network, region, keep_values=True)
    at_point, last = problem.graph.evaluate(point), problem.graph.nodes[-1]

    def is_unsafe(grid: Floats) -> Mask:
        sources = [np.repeat(at_point[source], grid.shape[1], axis=1) for source in last.sources]
        for node, position, row in zip(pair.nodes, pair.positions, grid, strict=True):
            if node in last.sources:
                sources[last.sources.index(node)][position] = row
        margins = np.where(problem.on_inputs[:, None], -1.0, last.op.evaluate(*sources))
        return problem.goal.value(margins) <= 0

    return is_unsafe


def unsafe_inputs(problem: Problem, point: Floats, axes: Indices) -> Callable[[Floats], Mask]:
    """A test of which values of two inputs are unsafe, with the other inputs as they are at `point`."""
    graph = problem.graph

    def is_unsafe(grid: Floats) -> Mask:
        points = np.repeat(point[:, None], grid.shape[1], axis=1)
        points[axes] = grid
        return problem.goal.value(graph.evaluate(points)[graph.last]) <= 0

    return partial(in_batches, is_unsafe, graph)


@np.errstate(all="ignore")
def widest_open_unit(setting: Setting) -> tuple[Activation, Floats, Floats]:
    """In the first layer that has an open unit: the activation, and the widest interval of such a unit's argument."""
    inputs = setting.sets[0]
    graph = inputs.feeding(setting.both_signs())
    bounds = back_substitute(graph, (inputs.predicate.low, inputs.predicate.high), None, Budget())
    for node in graph.nodes:
        activation = node.op.as_activation
        if activation and len(units := open_units(bounds.phases[node.id])):
            low, high = (end[units] for end in bounds.of(node.sources[0]))
            widest = np.argmax(high - low, keepdims=True)
            return activation, low[widest], high[widest]
    raise InputError("no activation is unstable on this region, so none is relaxed")


def bisected(problem: Problem, whole: Predicate, choice: DomainChoice, budget: Budget) -> list[Cell]:
    """Cells that cover `whole`, as bisection with one domain leaves them when it ends or time runs out."""
    found: list[Cell] = []

    @np.errstate(all="ignore")
    def bisect() -> None:
        deque(Bisector(problem.graph, choice, budget, problem.goal).refuting(whole, found), maxlen=0)

    with suppress(OutOfTime, Undecided):
        budget.enforce(bisect)
    return found.copy() or [Cell(whole, 1.0, np.zeros(0))]
