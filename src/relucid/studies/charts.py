"""The reports' charts, as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from relucid.plots.pictures import encoded
from relucid.studies.findings import Score, front, grouped
from relucid.studies.rows import Timing

_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#999999")
_MARKERS = {"sat": "^", "unsat": "o", "timed-out": "x", "unknown or error": "+"}
_WIDTH = 9.5


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH, height), layout="constrained")


def _methods(scores: Sequence[Score]) -> dict[str, list[Score]]:
    return grouped(scores[1:], lambda score: score.variant.recipe.method)


def _panels(figure: Figure, count: int) -> Iterator[Axes]:
    """Two to a row, on the same vertical scale."""
    first = None
    for number in range(count):
        axes = figure.add_subplot(math.ceil(count / 2), min(count, 2), number + 1, sharey=first)
        axes.grid(alpha=0.2)
        first = first or axes
        yield axes


def _mark(axes: Axes, points: Sequence[tuple[float, Timing]], colour: str) -> None:
    for verdict, own in grouped(points, lambda point: point[1].verdict).items():
        places = [place for place, _ in own]
        costs = [timing.cost for _, timing in own]
        axes.plot(places, costs, _MARKERS.get(verdict, "+"), color=colour, markersize=5, alpha=0.8)


def _explain_marks(figure: Figure) -> None:
    marks = [Line2D([], [], marker=mark, color="grey", linestyle="", label=name) for name, mark in _MARKERS.items()]
    figure.legend(handles=marks, loc="outside lower center", ncols=len(marks), frameon=False)


def times(scores: Sequence[Score], sweep: str) -> bytes:
    """A panel for each method. A line is the mean over seeds and images, and a mark is one query."""

    def draw(axes: Axes, own: Sequence[Score], label: str, colour: str) -> None:
        points = [
            (number if row.topic.value is None else row.topic.value, row.timing)
            for score in own
            for number, row in enumerate(score.rows, 1)
        ]
        columns = sorted(grouped(points, lambda point: point[0]).items())
        means = [fmean(timing.cost for _, timing in column) for _, column in columns]
        axes.plot([place for place, _ in columns], means, color=colour, linewidth=1.2, label=label)
        _mark(axes, points, colour)

    methods = _methods(scores) or {"": []}
    figure = _figure(0.4 + 3.6 * math.ceil(len(methods) / 2))
    for axes, (method, own) in zip(_panels(figure, len(methods)), methods.items(), strict=True):
        draw(axes, scores[:1], "original", "black")
        for number, (label, seeds) in enumerate(grouped(own, lambda score: score.variant.recipe.strength).items()):
            draw(axes, seeds, label or method, _colour(number))
        if scores[0].boundary and all(map(math.isfinite, scores[0].boundary)):
            axes.axvspan(*scores[0].boundary, color="black", alpha=0.08)
        if sweep == "instances":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=method, xlabel="query" if sweep == "instances" else sweep, ylabel="seconds", yscale="log")
        axes.legend(fontsize="small", ncols=3, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    _explain_marks(figure)
    return encoded(figure, "svg")


def accuracies(scores: Sequence[Score], measure: str) -> bytes:
    """Against the amount and, for methods that have none, against the bits."""

    def strength(score: Score) -> tuple[str, float]:
        recipe = score.variant.recipe
        if recipe.amount is None and recipe.bits is not None:
            return "bits", recipe.bits
        return "amount, %", 100 * (recipe.amount or 0)

    figure = _figure(3.4)
    colours = {method: _colour(number) for number, method in enumerate(_methods(scores))}
    scales = grouped(scores[1:], lambda score: strength(score)[0])
    for axes, (scale, shown) in zip(_panels(figure, len(scales)), scales.items(), strict=True):
        axes.axhline(scores[0].variant.accuracy, color="black", linestyle="--", linewidth=1, label="original")
        for method, own in grouped(shown, lambda score: score.variant.recipe.method).items():
            columns = sorted(grouped(own, lambda score: strength(score)[1]).items())
            means = [fmean(score.variant.accuracy for score in column) for _, column in columns]
            axes.plot([place for place, _ in columns], means, color=colours[method], label=method)
            places = [strength(score)[1] for score in own]
            values = [score.variant.accuracy for score in own]
            axes.plot(places, values, "o", color=colours[method], markersize=4)
        axes.set(xlabel=scale, ylabel=f"{measure}, %")
        axes.legend(fontsize="small", frameon=False)
    return encoded(figure, "svg")


def trade_off(scores: Sequence[Score], measure: str) -> bytes:
    figure, best = _figure(4), front(scores)
    axes = next(_panels(figure, 1))

    def places(own: Sequence[Score]) -> tuple[list[float], list[float]]:
        return [score.seconds for score in own], [score.variant.accuracy for score in own]

    axes.step(*places(best), where="post", color="grey", linewidth=1, label="front")
    axes.plot(*places(scores[:1]), "*", color="black", markersize=11, label="original")
    for number, (method, own) in enumerate(_methods(scores).items()):
        axes.plot(*places(own), "o", color=_colour(number), label=method)
    for score in best:
        place, text = (score.seconds, score.variant.accuracy), score.variant.recipe.strength
        axes.annotate(text, place, xytext=(0, 7), textcoords="offset points", ha="center", fontsize="small")
    axes.set(xlabel="seconds for all queries", ylabel=f"{measure}, %")
    axes.margins(0.06, 0.12)
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    return encoded(figure, "svg")


def boundaries(scores: Sequence[Score], sweep: str) -> bytes:
    """A bar for each bracket. Seeds share a line, and a bracket with an open end shows only the other."""
    lines = grouped(scores, lambda score: score.variant.recipe.name)
    figure, colours = _figure(0.8 + 0.3 * len(lines)), ["original", *_methods(scores)]
    axes = next(_panels(figure, 1))
    for line, own in enumerate(lines.values()):
        colour = _colour(colours.index(own[0].variant.recipe.method) - 1) if line else "black"
        for number, score in enumerate(own):
            ends = [end for end in score.boundary or () if math.isfinite(end)]
            height = line + 0.7 * ((number + 0.5) / len(own) - 0.5)
            axes.plot(ends, [height] * len(ends), "|-", color=colour, linewidth=2.5)
            if not line and ends:
                axes.axvspan(ends[0], ends[-1], color="black", alpha=0.08)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.set(xlabel=f"{sweep} at which the verdict turns", ylim=(len(lines) - 0.5, -0.5))
    return encoded(figure, "svg")


def before_and_after(original: Sequence[Timing], chosen: Sequence[Timing]) -> bytes:
    """The same queries on two networks, in the order of the original's times."""
    figure, order = _figure(3.6), sorted(range(len(original)), key=lambda query: original[query].cost)
    axes = next(_panels(figure, 1))
    for timings, label, colour in ((original, "original", "black"), (chosen, "chosen", _colour(0))):
        _mark(axes, [(place, timings[query]) for place, query in enumerate(order, 1)], colour)
        axes.plot([], [], "s", color=colour, label=label)
    axes.set(xlabel="query, in the order of the original's time", ylabel="seconds", yscale="log")
    axes.legend(frameon=False)
    _explain_marks(figure)
    return encoded(figure, "svg")
