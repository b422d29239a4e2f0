"""A witness as a picture: the original, the counterexample, their difference, and both score vectors."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relucid.core.arrays import Floats, Indices
from relucid.core.result import Witness

_ORIGINAL, _WITNESS = "#4477aa", "#ee6677"
_MOST_BARS = 20


def encoded(figure: Figure, file_type: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_type, dpi=110)
    return content.getvalue()


def _show(
    axes: Axes, title: str, values: Floats, layout: Indices | None, limits: tuple[float, float], colours: str
) -> None:
    axes.set_title(title)
    if layout is None:
        axes.bar(np.arange(len(values)), values, color="grey")
        axes.set(xlabel="input", ylim=limits)
        return
    axes.set(xticks=[], yticks=[])
    if layout.shape[2] == 3:
        axes.imshow(np.clip((values[layout] - limits[0]) / (limits[1] - limits[0]), 0, 1))
        return
    shown = axes.imshow(
        np.hstack(list(values[layout].transpose(2, 0, 1))), cmap=colours, vmin=limits[0], vmax=limits[1]
    )
    if colours != "gray":
        axes.figure.colorbar(shown, ax=axes, shrink=0.75)


def _show_scores(axes: Axes, series: list[tuple[str, Floats, str]], names: Sequence[str], kind: str) -> None:
    classes = np.sort(np.argsort(-np.max([scores for _, scores, _ in series], axis=0))[:_MOST_BARS])
    width = 0.8 / len(series)
    for k, (label, scores, colour) in enumerate(series):
        axes.bar(np.arange(len(classes)) + (k + 0.5) * width - 0.4, scores[classes], width, label=label, color=colour)
    axes.set_xticks(np.arange(len(classes)), [names[position] for position in classes])
    axes.set(title="scores" if kind == "class" else "outputs", xlabel=kind)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.22))


def draw_witness(
    witness: Witness,
    original: Witness | None,
    layout: Indices | None,
    value_range: tuple[float, float],
    classes: Sequence[int | str] | None,
    file_type: str,
) -> bytes:
    """`classes` is None for a question about the outputs' values."""
    # Matplotlib reads what is between two dollar signs as a formula.
    names = [str(name).replace("$", r"\$") for name in classes or range(witness.outputs.size)]
    inputs, scores = witness.inputs.ravel().astype(float), witness.outputs.ravel()
    figure = Figure(figsize=(13 if original else 7.5, 3.4), layout="constrained")
    *panels, last = figure.subplots(1, 4 if original else 2, width_ratios=[1, 1, 1.15, 1.5] if original else [1, 1.5])
    series = [("counterexample" if original else "witness", scores, _WITNESS)]
    if original:
        before, difference = original.outputs.ravel(), inputs - original.inputs.ravel()
        largest = float(np.abs(difference).max())
        title = f"original: class {names[before.argmax()]}" if classes else "original"
        _show(panels.pop(0), title, original.inputs.ravel(), layout, value_range, "gray")
        limits = -(largest or 1.0), largest or 1.0
        _show(panels.pop(), f"difference: up to {largest:.3g}", difference, layout, limits, "RdBu_r")
        series.insert(0, ("original", before, _ORIGINAL))
    leaders = " and ".join(names[position] for position in np.flatnonzero(scores == scores.max())[:3])
    title = f"{series[-1][0]}: class {leaders}" if classes else series[-1][0]
    _show(panels[0], title, inputs, layout, value_range, "gray")
    _show_scores(last, series, names, "class" if classes else "output")
    if witness.changes:
        figure.suptitle(", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in witness.changes.items()))
    return encoded(figure, file_type)
