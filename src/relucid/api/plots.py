"""Pictures of reachable sets, of relaxations, and of a bisected region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from relucid.api.loading import NetworksLike, PropertyLike
from relucid.api.options import Options, limited_threads
from relucid.api.queries import as_query
from relucid.api.query_regions import regions_of
from relucid.api.ranges import DEFAULT_SECONDS_PER_DOMAIN, DomainOptions, RegionLike, setting_of, split_options
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import DOMAINS, DomainName
from relucid.domains.choice import DomainChoice
from relucid.domains.inputs import InputSet
from relucid.domains.predicate import Predicate
from relucid.formats.files import PathLike
from relucid.formats.outputs import picture_type, write_whole
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.plots import sets
from relucid.search import outlines
from relucid.search.output_ranges import Setting
from relucid.spec.problem import Problem
from relucid.spec.regions import Region, joined

_POINTS_ON_A_CURVE = 240
_DEFAULT_PICTURE_SPLITS = 400


def _pair(chosen: Sequence[int], count: int, kind: str) -> Indices:
    """The two inputs or outputs for a picture's axes, checked."""
    if len(chosen) != 2 or chosen[0] == chosen[1] or not all(0 <= index < count for index in chosen):
        raise InputError(f"the picture needs two different {kind}s, and the network has {count}, counted from 0")
    return np.array(chosen)


def _budget_for(domain: DomainName, options: Options) -> Budget:
    budget = Budget(options.timeout_or(DEFAULT_SECONDS_PER_DOMAIN), options.memory_bytes)
    return budget.reporting(options.on_progress, f"drawing {domain}: ")


def _under_domains(
    setting: Setting,
    pair: Elements,
    points: Floats,
    domains: Sequence[DomainName],
    choice: DomainChoice,
    options: Options,
) -> dict[str, list[Floats] | str]:
    """Each domain's polygons for a pair of elements, whose true values at some `points` give the scale."""
    scale = np.where(np.ptp(points, axis=1) > 0, np.ptp(points, axis=1), 1.0)
    with limited_threads(options.cores):
        return {
            name: outlines.polygons(setting, pair, scale, replace(choice, name=name), _budget_for(name, options))
            for name in domains
        }


def plot_sets(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    *,
    out: PathLike,
    outputs: Sequence[int] = (0, 1),
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> None:
    """Draw the set of two outputs under each domain, over sampled points and the query's unsafe region.

    Args:
        network, region: As for `bounds`.
        out: A .png, .pdf or .svg file to write.
        outputs: The positions of the two outputs.
        options: See `DomainOptions`.
    """
    (choice, settings), file_type = split_options(options), picture_type(out, (network, region))
    setting = setting_of(network, region, settings, Budget())
    loaded, every = setting.network, setting.network.variables["Y"]
    chosen = _pair(outputs, len(every), "output")
    with np.errstate(all="ignore"):
        points = np.hstack([outlines.sampled_inputs(loaded.graph, inputs) for inputs in setting.sets])
    if not points.size:
        raise InputError("the input region is empty")
    values = outlines.in_batches(loaded.outputs_at, loaded.graph, points)
    shapes = _under_domains(setting, every.take(chosen), values[chosen], domains, choice, settings)
    labels = f"Y_{chosen[0]}", f"Y_{chosen[1]}"
    unsafe = None
    if setting.formula is not None:
        whole = joined(regions_of(loaded, setting.formula, region, Budget()), len(points))
        note = "unsafe, with the other outputs as at one sample" if len(every) > 2 else "unsafe"
        unsafe = outlines.unsafe_outputs(loaded, whole, points[:, :1], every.take(chosen)), note
    write_whole(out, sets.draw_sets(shapes, values[chosen], labels, unsafe, file_type))


def plot_relaxation(
    network: NetworksLike | None,
    region: RegionLike | None = None,
    *,
    out: PathLike,
    domains: Sequence[DomainName] = DOMAINS,
    **options: Unpack[DomainOptions],
) -> None:
    """Draw how each domain relaxes one activation: the widest unstable unit of the first layer that has one.

    The arguments are those of `plot_sets`.
    """
    (choice, settings), file_type = split_options(options), picture_type(out, (network, region))
    op, low, high = outlines.widest_open_unit(setting_of(network, region, settings, Budget()))
    builder = GraphBuilder((1,))
    pair = Elements(np.array([INPUT, builder.add(op, INPUT)]), np.zeros(2, np.intp))
    unit = Setting(Network(builder.build(), {}, (1,), (1,), "real"), [InputSet(Predicate.box(low, high))], None)
    arguments = np.linspace(low[0], high[0], _POINTS_ON_A_CURVE)
    curve = np.array([arguments, op.evaluate(arguments)])
    shapes = _under_domains(unit, pair, curve, domains, choice, settings)
    write_whole(out, sets.draw_sets(shapes, curve, ("argument", "output"), None, file_type, is_curve=True))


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
    problem, whole = Problem.of(loaded, region), Predicate.box(*region.box.outer)
    _pair((0, 1) if inputs is None else inputs, size, "input")
    with limited_threads(settings.cores):
        cells = outlines.bisected(problem, whole, choice, _budget_for(domain, settings))
    lows, highs = np.array([cell.predicate.low for cell in cells]), np.array([cell.predicate.high for cell in cells])
    cuts = np.array([len(set(column)) for column in lows.T.tolist()])
    cuts[whole.high > whole.low] += 1  # an input that is free comes before one that is pinned
    axes = np.sort(np.argsort(-cuts, kind="stable")[:2]) if inputs is None else np.array(inputs)
    middle = whole.low / 2 + whole.high / 2
    is_crossed = np.delete((lows <= middle) & ((middle < highs) | (lows == highs)), axes, axis=1).all(axis=1)
    is_unsafe = outlines.unsafe_inputs(problem, middle, axes)
    is_refuted = np.array([cell.is_refuted for cell in cells])[is_crossed]
    proved = sum(cell.share for cell in cells if cell.is_refuted)
    title = f"{domain}: {proved:.1%} of the region proved in {len(cells)} boxes"
    boxes, labels = (lows[is_crossed][:, axes], highs[is_crossed][:, axes]), (f"X_{axes[0]}", f"X_{axes[1]}")
    write_whole(out, sets.draw_bisection(boxes, is_refuted, labels, is_unsafe, title, file_type))
