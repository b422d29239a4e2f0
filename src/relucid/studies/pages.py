"""The reports, each one HTML file that needs no other."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from jinja2 import Environment, PackageLoader, StrictUndefined

from relucid.core.text import short, text_down, text_up
from relucid.studies import charts
from relucid.studies.findings import Score, front, grouped


@dataclass(frozen=True)
class Setup:
    model: str
    sweep: str
    queries: str  # a sentence
    engine: str
    measure: str
    samples: int


def spread(numbers: Iterable[float]) -> str:
    """The median, and the range if there is one."""
    ordered = sorted(numbers)
    least, most = short(ordered[0]), short(ordered[-1])
    middle = short(median(ordered))
    return middle if least == most else f"{middle} ({least} to {most})"


def page(template: str, pictures: dict[str, bytes], **values: object) -> bytes:
    environment = Environment(loader=PackageLoader("relucid.studies"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"short": short, "spread": spread, "down": text_down, "up": text_up}
    addresses = {name: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" for name, svg in pictures.items()}
    text = environment.get_template(template).render(charts=addresses, **values)
    return text.encode(errors="backslashreplace")


def study_page(setup: Setup, scores: Sequence[Score], reasons: Sequence[str]) -> bytes:
    pictures = {"times": charts.times(scores, setup.sweep)}
    if len(scores) > 1:
        pictures["accuracies"] = charts.accuracies(scores, setup.measure)
        pictures["trade_off"] = charts.trade_off(scores, setup.measure)
    if setup.sweep != "instances":
        pictures["boundaries"] = charts.boundaries(scores, setup.sweep)
    by_seed = grouped(scores[1:], lambda score: score.variant.recipe.name)
    values = {"front": front(scores), "by_seed": by_seed, "has_seeds": len(by_seed) < len(scores) - 1}
    return page("study.html", pictures, setup=setup, scores=scores, reasons=reasons, **values)
