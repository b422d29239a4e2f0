"""A closed loop as a picture: its reachable sets step by step, some sampled paths, and a witness."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from relucid.core.arrays import Floats
from relucid.plots.pictures import encoded
from relucid.plots.sets import EDGE, SET, UNSAFE, Test, shade

_WITNESS = "#cc0033"
_MOST_SETS = 64  # steps in the plane; more would hide each other
_MOST_PATHS = 24
_WIDEST_VIEW = 2.0  # of the samples' extent, on each side of them


class Tube(NamedTuple):
    """Zonotopes that hold one or two coordinates of every state: one for each step and each box of the variables."""

    centres: Floats  # [step, coordinate, box]; NaN where the box has no bounds
    generators: Floats  # [step, coordinate, generator, box]

    def ranges(self) -> tuple[Floats, Floats]:
        """[step, coordinate], over all boxes."""
        radii = np.abs(self.generators).sum(axis=2)
        low, high = (self.centres - radii).min(axis=2), (self.centres + radii).max(axis=2)
        return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)

    def polygons(self, step: int) -> Floats:
        """[box, corner, coordinate]. A zonotope's edges are its generators in the order of their angles."""
        edges = self.generators[step].T
        edges = np.where(np.arctan2(edges[..., 1:], edges[..., :1]) < 0, -edges, edges)
        edges = np.take_along_axis(edges, np.arctan2(edges[..., 1:], edges[..., :1]).argsort(axis=1), axis=1)
        half = 2 * edges.cumsum(axis=1) - edges.sum(axis=1, keepdims=True)
        return self.centres[step].T[:, None] + np.concatenate([half, -half], axis=1)


def _view(tube: Tube, paths: Floats) -> Floats:
    """[coordinate, end]. Sets that are far wider than the paths run off the picture."""
    (low, high), least, most = tube.ranges(), np.nanmin(paths, axis=(0, 2)), np.nanmax(paths, axis=(0, 2))
    room = _WIDEST_VIEW * (most - least)
    low, high = np.maximum(low.min(axis=0), least - room), np.minimum(high.max(axis=0), most + room)
    margin = 0.1 * (high - low) + 1e-9 * (1 + np.abs(high))
    return np.column_stack([low - margin, high + margin])


def _draw_plane(axes: Axes, tube: Tube, paths: Floats, witness: Floats | None, fitting: int) -> None:
    """Only so many steps' sets fit in the picture. The others would hide them."""
    last, colours = len(paths) - 1, colormaps["viridis"]
    for step in np.unique(np.linspace(0, fitting - 1, min(fitting, _MOST_SETS)).round().astype(int)).tolist():
        colour = 0.75 * np.array(colours(step / last)) + 0.25  # paler, so that the paths show
        polygons = list(tube.polygons(step))
        axes.add_collection(PolyCollection(polygons, color=colour, linewidths=0.5, rasterized=True), autolim=False)
    axes.plot(paths[:, 0, :_MOST_PATHS], paths[:, 1, :_MOST_PATHS], color="black", linewidth=0.5, alpha=0.7)
    if witness is not None:
        axes.plot(*witness.T, ".-", color=_WITNESS, linewidth=1.6, markersize=4, zorder=4)
    scale = ScalarMappable(Normalize(0, last), colours)
    axes.figure.colorbar(scale, ax=axes, label="step", alpha=0.75, ticks=MaxNLocator(integer=True))


def draw_paths(
    tube: Tube, paths: Floats, witness: Floats | None, labels: Sequence[str], unsafe: Test | None, file_type: str
) -> bytes:
    """`paths` is [step, coordinate, path], and `witness` [step, coordinate]."""
    labels = [label.replace("$", r"\$") for label in labels]  # or Matplotlib reads a name as a formula
    has_plane, steps, (low, high) = len(labels) == 2, np.arange(len(paths)), tube.ranges()
    view = _view(tube, paths if witness is None else np.dstack([paths, witness]))
    fitting = int(np.cumprod(((view[:, 0] <= low) & (high <= view[:, 1])).all(axis=1)).sum())
    figure = Figure(figsize=(12 if has_plane else 7, 5.4), layout="constrained")
    grid = figure.add_gridspec(len(labels), len(labels))
    if has_plane:
        plane = figure.add_subplot(grid[:, 0], xlim=view[0], ylim=view[1], xlabel=labels[0], ylabel=labels[1])
        _draw_plane(plane, tube, paths, witness, fitting)
        if unsafe:
            shade(plane, unsafe, order=2)
    for row, label in enumerate(labels):
        axes = figure.add_subplot(grid[row, -1], xlim=(0, steps[-1]), ylim=view[row], xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        ends = (np.clip(end[:, row], *view[row]) for end in (low, high))
        axes.fill_between(steps, next(ends), next(ends), facecolor=SET, edgecolor=EDGE)
        axes.plot(steps, paths[:, row, :_MOST_PATHS], color="black", linewidth=0.5, alpha=0.7)
        if witness is not None:
            axes.plot(steps, witness[:, row], color=_WITNESS, linewidth=1.6)
        if unsafe and not has_plane:
            shade(axes, lambda points: unsafe(points[1:]), order=2)
    if fitting < len(paths):
        figure.suptitle(f"From step {fitting} on, the sets run off the picture; more boxes may tighten them")
    handles = {
        "no path leaves these sets": Patch(facecolor=SET, edgecolor=EDGE),
        "sampled paths": Line2D([], [], color="black", linewidth=0.7),
    }
    if witness is not None:
        handles["witness"] = Line2D([], [], color=_WITNESS, marker=".")
    if unsafe:
        handles["unsafe"] = Patch(color=UNSAFE, alpha=0.4)
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    return encoded(figure, file_type)
