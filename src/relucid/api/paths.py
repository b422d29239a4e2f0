"""The picture of a closed loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relucid.bounding.twins import samples
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import Arithmetic
from relucid.expressions.arithmetic import as_quantity
from relucid.expressions.assembly import Assembly
from relucid.expressions.program import Program
from relucid.expressions.quantity import Quantity
from relucid.expressions.witness import NamedWitness
from relucid.formats.files import PathLike
from relucid.formats.outputs import picture_type, write_whole
from relucid.graph.loops import ForwardOrder
from relucid.graph.products import balanced
from relucid.plots.paths import Tube, draw_paths
from relucid.search.reachable import Outlines, reachable

_MOST_BOXES = 2**14


def plot_paths(
    states: Any,
    *,
    out: PathLike,
    axes: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    witness: NamedWitness | None = None,
    safe: Callable[..., Any] | None = None,
    boxes: int = 256,
    timeout: float | None = 10.0,
    arithmetic: Arithmetic | None = None,
) -> None:
    """Draw the sets that a loop's states can reach step by step, with sampled paths and any witness.

    Args:
        states: The state at each step, as a list of vectors of expressions or as one array [step, coordinate].
        axes: The one or two coordinates to draw; by default, the first.
        labels: Their names.
        witness: Of any question about the same variables.
        safe: A function of those coordinates, each an array of numbers. Where it is false, the picture is shaded.
        boxes: The most into which the variables' ranges are cut. More give tighter sets.
        timeout: Seconds after which no further round of cutting begins. The sets hold however few boxes there are.
        arithmetic: As in `SearchOptions`.
    """
    file_type, path = picture_type(out, ()), as_quantity(states, "the states")
    if path.ndim not in (1, 2) or len(path) < 2:
        raise InputError(f"the states must be two or more numbers or vectors, and have the shape {path.shape}")
    path = path.reshape(len(path), -1)
    chosen = list(range(min(path.shape[1], 2)) if axes is None else axes)
    if len(chosen) not in (1, 2) or not all(0 <= each < path.shape[1] for each in chosen):
        raise InputError(f"the picture needs one or two coordinates, and a state has {path.shape[1]}, counted from 0")
    if labels is not None and len(labels) != len(chosen):
        raise InputError(f"the picture has {len(chosen)} coordinates, so it needs as many labels")
    if not 1 <= boxes <= _MOST_BOXES:
        raise InputError(f"the number of boxes must be from 1 to {_MOST_BOXES}")
    drawn = path[:, chosen]
    program = Program.of([drawn], Budget())
    sampled = program.elements(drawn).read(program.run(_samples(program))).reshape(*drawn.shape, -1)
    names = labels or [f"state {each}" for each in chosen]
    unsafe = None if safe is None else lambda points: ~np.broadcast_to(safe(*points), points.shape[1:]).astype(bool)
    shown = None if witness is None else np.asarray(witness[drawn])
    tube = tube_of(program, drawn, boxes, arithmetic, Budget(timeout))
    write_whole(out, draw_paths(tube, sampled, shown, names, unsafe, file_type))


def _samples(program: Program) -> Floats:
    """[variable, point]. Many lie on faces and in corners, since those paths outline the sets."""
    (low, high), whole = program.box.outer, list(program.integers)
    points = samples(low, high, program.graph.column_cost)
    points[whole] = np.clip(np.rint(points[whole]), np.ceil(low[whole, None]), np.floor(high[whole, None]))
    return points


def tube_of(program: Program, path: Quantity, boxes: int, arithmetic: Arithmetic | None, budget: Budget) -> Tube:
    """The reachable sets of a path, which is [step, coordinate], in each execution of the networks."""
    assembly = Assembly(program)
    places, network = assembly.places(path), assembly.network(arithmetic)
    if network.uncovered:
        raise InputError(f"the sets cannot be bounded: {network.uncovered}")
    graphs = (each.reading(each.variables["Y"].take(places)) for each in network.executions)
    orders = [ForwardOrder.of(balanced(graph, *program.box.outer)) for graph in graphs]
    centres, slopes, radii = Outlines.joined([reachable(order, program.box, boxes, budget) for order in orders])
    upright = np.eye(path.shape[1])[None, :, :, None] * radii.reshape(*path.shape, 1, -1)
    slopes = slopes.reshape(*path.shape, *slopes.shape[1:])
    return Tube(centres.reshape(*path.shape, -1), np.concatenate([slopes, upright], axis=2))
