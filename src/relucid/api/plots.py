"""Pictures of reachable sets, of relaxations, and of a bisected region."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike, as_query, regions_of
from relucid.api.options import Options, limited_threads
from relucid.api.ranges import DEFAULT_SECONDS_PER_DOMAIN, DomainOptions, RegionLike, Setting, split_options
from relucid.bounding.backsub import back_substitute
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import InputError, OutOfTime, Undecided
from relucid.core.options import DOMAINS, DomainName
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet, sample
from relucid.domains.predicate import Predicate
from relucid.domains.shapes import Star, directions, outline
from relucid.domains.stars import ZonotopeDomain
from relucid.formats.files import PathLike, picture_type, write_whole
from relucid.graph.graph import INPUT, Graph, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.ops import Activation
from relucid.ops.operator import open_units
from relucid.plots import sets
from relucid.search.ranges import Bisector, Cell
from relucid.spec.problem import Problem
from relucid.spec.regions import Region, joined

_DIRECTIONS = 180
_SAMPLES, _GRID = 1500, 240
_DEFAULT_PICTURE_SPLITS = 400
_MOST_CELLS_SAMPLED = 2**24


def _pair(chosen: Sequence[int], count: int, kind: str) -> Indices:
    if len(chosen) != 2 or chosen[0] == chosen[1] or not all(0 <= index < count for index in chosen):
        raise InputError(f"the picture needs two different {kind}s, and the network has {count}, counted from 0")
    return np.array(chosen)


def _points(graph: Graph, inputs: InputSet) -> Floats:
    """Inputs of the graph, spread over the set."""
    count = int(np.clip(_MOST_CELLS_SAMPLED // graph.column_cost, 16, _SAMPLES))
    points = sample(inputs.predicate, count, np.random.default_rng(0))
    return inputs.embedding.evaluate(points) if inputs.embedding else points


def _polygons(
    setting: Setting, pair: Elements, scale: Floats, choice: DomainChoice, seconds: float
) -> list[Floats] | str:
    """What a domain says of two elements: a polygon for each part of each cell, or why there is none."""
    budget = Budget(seconds)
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
            if np.isfinite(least).all():
                yield (
                    Star.of_forms(part.values[own.last], part.predicate).project()
                    if is_star
                    else outline(normals, least)
                )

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


def _under_domains(
    setting: Setting,
    pair: Elements,
    points: Floats,
    domains: Sequence[DomainName],
    choice: DomainChoice,
    options: Options,
) -> dict[str, list[Floats] | str]:
    scale = np.where(np.ptp(points, axis=1) > 0, np.ptp(points, axis=1), 1.0)
    seconds = options.timeout_or(DEFAULT_SECONDS_PER_DOMAIN)
    with limited_threads(options.cores):
        return {name: _polygons(setting, pair, scale, replace(choice, name=name), seconds) for name in domains}


def _unsafe_outputs(network: Network, region: Region, point: Floats, pair: Elements) -> sets.Test:
    """Which values of two outputs are unsafe, with the inputs and the other outputs as they are at `point`."""
    problem = Problem.of(network, region, keep_values=True)
    at_point, last = problem.graph.evaluate(point), problem.graph.nodes[-1]

    def is_unsafe(grid: Floats) -> np.ndarray:
        sources = [np.repeat(at_point[source], grid.shape[1], axis=1) for source in last.sources]
        for node, position, row in zip(pair.nodes, pair.positions, grid, strict=True):
            if node in last.sources:
                sources[last.sources.index(node)][position] = row
        margins = np.where(problem.on_inputs[:, None], -1.0, last.op.evaluate(*sources))
        return problem.goal.value(margins) <= 0

    return is_unsafe


def plot_sets(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    *,
    out: PathLike,
    outputs: Sequence[int] = (0, 1),
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> None:
    """Draw two outputs' reachable set under each domain, over sampled points and the query's unsafe region."""
    (choice, settings), file_type = split_options(options), picture_type(out, (network, region))
    setting = Setting.of(network, region, settings, Budget())
    loaded, every = setting.network, setting.network.variables["Y"]
    chosen = _pair(outputs, len(every), "output")
    with np.errstate(all="ignore"):
        points = np.hstack([_points(loaded.graph, inputs) for inputs in setting.sets])
    if not points.size:
        raise InputError("the input region is empty")
    values = every.read(loaded.graph.evaluate(points))
    shapes = _under_domains(setting, every.take(chosen), values[chosen], domains, choice, settings)
    labels = f"Y_{chosen[0]}", f"Y_{chosen[1]}"
    unsafe = None
    if setting.formula is not None:
        whole = joined(regions_of(loaded, setting.formula, region, Budget()), len(points))
        note = "unsafe" + ", with the other outputs as at one sample" * (len(every) > 2)
        unsafe = _unsafe_outputs(loaded, whole, points[:, :1], every.take(chosen)), note
    write_whole(out, sets.draw_sets(shapes, values[chosen], labels, unsafe, file_type))


def plot_relaxation(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    *,
    out: PathLike,
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> None:
    """Draw how each domain relaxes one activation: the widest unstable unit of the first layer that has one."""
    (choice, settings), file_type = split_options(options), picture_type(out, (network, region))
    setting = Setting.of(network, region, settings, Budget())
    inputs = setting.sets[0]
    with np.errstate(all="ignore"):
        graph = inputs.feeding(setting.both_signs())
        bounds = back_substitute(graph, (inputs.predicate.low, inputs.predicate.high), None, Budget())
    for node, op in graph.nonlinear():
        if isinstance(op, Activation) and len(units := open_units(bounds.phases[node.id])):
            low, high = (end[node.sources[0]][units] for end in (bounds.low, bounds.high))
            widest = np.argmax(high - low, keepdims=True)
            break
    else:
        raise InputError("no activation is unstable on this region, so none is relaxed")
    builder = GraphBuilder((1,))
    pair = Elements(np.array([INPUT, builder.add(op, INPUT)]), np.zeros(2, np.intp))
    unit = Setting(
        Network(builder.build(), {}, (1,), (1,), "real"), [InputSet(Predicate.box(low[widest], high[widest]))], None
    )
    arguments = np.linspace(low[widest][0], high[widest][0], _GRID)
    curve = np.array([arguments, op.evaluate(arguments)])
    write_whole(
        out,
        sets.draw_sets(
            _under_domains(unit, pair, curve, domains, choice, settings),
            curve,
            ("argument", "output"),
            None,
            file_type,
            is_curve=True,
        ),
    )


def plot_bisection(
    network: NetworksLike | None,
    property: PropertyLike | None = None,
    *,
    out: PathLike,
    inputs: Sequence[int] | None = None,
    domain: DomainName = "backsub",
    **options: Unpack[DomainOptions],
) -> None:
    """Draw a slice through the middle of the input region, as bisection with one domain settles it.

    `inputs` are the slice's two axes; by default, those that were split most. `splits` is 400 by default.
    """
    (choice, settings), file_type = split_options(options, domain), picture_type(out, (network, property))
    choice = replace(choice, splits=choice.splits or _DEFAULT_PICTURE_SPLITS)
    loaded, formula = as_query(network, property, Budget(), settings.arithmetic)
    loaded, size = settings.in_arithmetic(loaded, "real", rounds_inputs=True), loaded.graph.input_size
    region: Region = joined(regions_of(loaded, formula, property, Budget()), size)
    problem, whole, found = Problem.of(loaded, region), Predicate.box(*region.box.outer), list[Cell]()
    _pair((0, 1) if inputs is None else inputs, size, "input")
    budget = Budget(settings.timeout_or(DEFAULT_SECONDS_PER_DOMAIN))

    def bisect() -> None:
        with np.errstate(all="ignore"):
            deque(Bisector(problem.graph, choice, budget, problem.goal).refuting(whole, found), maxlen=0)

    with limited_threads(settings.cores), suppress(OutOfTime, Undecided):
        budget.enforce(bisect)
    cells = found.copy() or [Cell(whole, 1.0, np.zeros(0))]
    lows, highs = (np.array([getattr(cell.predicate, end) for cell in cells]) for end in ("low", "high"))
    cuts = np.array([len(set(column)) for column in lows.T.tolist()]) + (whole.high > whole.low)
    axes = np.sort(np.argsort(-cuts, kind="stable")[:2]) if inputs is None else np.array(inputs)
    middle = whole.low / 2 + whole.high / 2
    is_crossed = np.delete((lows <= middle) & ((middle < highs) | (lows == highs)), axes, axis=1).all(axis=1)

    def is_unsafe(grid: Floats) -> np.ndarray:
        verdicts = []
        for part in np.array_split(grid, 1 + grid.shape[1] * problem.graph.column_cost // _MOST_CELLS_SAMPLED, axis=1):
            points = np.repeat(middle[:, None], part.shape[1], axis=1)
            points[axes] = part
            verdicts.append(problem.goal.value(problem.graph.evaluate(points)[problem.graph.last]) <= 0)
        return np.concatenate(verdicts)

    is_refuted = np.array([cell.is_refuted for cell in cells])[is_crossed]
    proved = sum(cell.share for cell in cells if cell.is_refuted)
    title = f"{domain}: {proved:.1%} of the region proved in {len(cells)} boxes"
    boxes, labels = (lows[is_crossed][:, axes], highs[is_crossed][:, axes]), (f"X_{axes[0]}", f"X_{axes[1]}")
    write_whole(out, sets.draw_bisection(boxes, is_refuted, labels, is_unsafe, title, file_type))
