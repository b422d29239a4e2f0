"""Pictures of sets in a plane."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from relucid.core.arrays import Floats, Mask
from relucid.plots.pictures import encoded

Test: TypeAlias = Callable[[Floats], Mask]  # on [2, point]

SET, EDGE, UNSAFE, _OPEN = "#a6cee3", "#1f78b4", "#ee6677", "#fdd9a0"
_GRID = 160
_COLUMNS = 4


def shade(axes: Axes, test: Test, order: float) -> None:
    x, y = np.meshgrid(np.linspace(*axes.get_xlim(), _GRID), np.linspace(*axes.get_ylim(), _GRID))
    inside = test(np.array([x.ravel(), y.ravel()])).reshape(x.shape)
    if inside.any():
        axes.contourf(x, y, inside.astype(float), [0.5, 1.5], colors=[UNSAFE], alpha=0.4, zorder=order)


def draw_sets(
    shapes: Mapping[str, list[Floats] | str],
    points: Floats,
    labels: tuple[str, str],
    unsafe: tuple[Test, str] | None,
    file_type: str,
    is_curve: bool = False,
) -> bytes:
    """A panel for each domain: its polygons, or a remark on why it has none. `points` are true values."""
    columns = min(len(shapes), _COLUMNS)
    rows = math.ceil(len(shapes) / columns)
    legend_height = 2.1 if columns == 1 else 0.9
    figure = Figure(figsize=(max(3.1 * columns, 5.5), 2.8 * rows + legend_height), layout="constrained")
    corners = {name: np.vstack([points.T, *([] if isinstance(each, str) else each)]) for name, each in shapes.items()}
    # One scale makes the panels comparable, unless it would shrink the truth to a dot.
    everything = np.vstack(list(corners.values()))
    is_shared = (np.ptp(everything, axis=0) <= 8 * np.ptp(points, axis=1)).all()
    for number, (name, polygons) in enumerate(shapes.items(), start=1):
        axes, shown = figure.add_subplot(rows, columns, number), everything if is_shared else corners[name]
        margin = 0.06 * np.ptp(shown, axis=0) + 1e-9 * (1 + np.abs(shown).max(axis=0))
        (left, bottom), (right, top) = shown.min(axis=0) - margin, shown.max(axis=0) + margin
        axes.set(xlim=(left, right), ylim=(bottom, top), xlabel=labels[0], ylabel=labels[1])
        if isinstance(polygons, str):
            axes.set_title(f"{name} ({polygons})")
        else:
            axes.set_title(f"{name} ({len(polygons)} parts)" if len(polygons) > 1 else name)
            width = 1.2 if len(polygons) < 20 else 0.4
            axes.add_collection(PolyCollection(polygons, facecolors=SET, edgecolors=EDGE, linewidths=width))
        axes.plot(*points, "-" if is_curve else ".", color="black", markersize=1, linewidth=1.5, zorder=3)
        if unsafe:
            shade(axes, unsafe[0], order=2)
    truth = Line2D([], [], color="black", linestyle="-" if is_curve else "", marker="" if is_curve else ".")
    handles = {
        "what the domain allows": Patch(facecolor=SET, edgecolor=EDGE),
        "the activation" if is_curve else "samples": truth,
    }
    if unsafe:
        handles[unsafe[1]] = Patch(color=UNSAFE, alpha=0.4)
    figure.legend(
        handles.values(), handles.keys(), loc="outside lower center", ncols=3 if columns > 2 else 1, frameon=False
    )
    return encoded(figure, file_type)


def draw_bisection(
    boxes: tuple[Floats, Floats], is_proved: Mask, labels: tuple[str, str], unsafe: Test, title: str, file_type: str
) -> bytes:
    figure = Figure(figsize=(7, 5.6), layout="constrained")
    axes, (lows, highs) = figure.add_subplot(), boxes
    corners = np.stack(
        [lows, np.column_stack([highs[:, 0], lows[:, 1]]), highs, np.column_stack([lows[:, 0], highs[:, 1]])], axis=1
    )
    colours = [SET if proved else _OPEN for proved in is_proved]
    axes.add_collection(PolyCollection(list(corners), facecolors=colours, edgecolors="#555555", linewidths=0.4))
    axes.margins(0)
    axes.autoscale_view()
    axes.set(xlabel=labels[0], ylabel=labels[1], title=title)
    shade(axes, unsafe, order=2)
    handles = [Patch(color=SET), Patch(color=_OPEN), Patch(color=UNSAFE, alpha=0.4)]
    figure.legend(handles, ["proved", "open", "violated"], loc="outside lower center", ncols=3, frameon=False)
    return encoded(figure, file_type)
