"""The .nnet format of ACAS Xu: dense layers with ReLUs between them, as lines of numbers.

The format's header clips and normalises the inputs, and scales the outputs back. Yet most queries in circulation are
about the layers alone. So a query is in *raw* or in *normalised* units, and which of them is never guessed.
"""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Array
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Unbounded, located, quoted
from relucid.core.rounding import Reals
from relucid.formats.files import PathLike, parse_number, read_text, reading
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.ops.affine import Affine, Term
from relucid.ops.maps import Dense
from relucid.ops.piecewise import RELU, PiecewiseLinear
from relucid.spec.formula import Property
from relucid.spec.regions import Region, regions, without_outputs

_LINE_END, _SEPARATOR = re.compile(r"\r\n?|\n"), re.compile(r"\s*,\s*|\s+")
_STATED_UNITS = re.compile(r"//[ \t]*units[ \t]*:[ \t]*(raw|normali[sz]ed)\b", re.IGNORECASE)
_REMARKS = {
    "raw": "X and Y are in raw units: the .nnet file's header is applied.",
    "normalised": "X and Y are in normalised units: the .nnet file's header is not applied.",
}
_WHICH_UNITS = (
    "its header normalises X and Y, and no query shows which units you mean; begin the file with the line"
    " '// units: raw' to apply the header, or with '// units: normalised' for the layers alone"
)


_WHETHER_CLIPPED = (
    "the query's inputs leave the limits in its header; begin the file with the line '// units: raw' to clip them to"
    " those limits, or with '// units: normalised' for the layers alone"
)


class _Rows:
    """The lines that hold numbers, one after another."""

    def __init__(self, text: str, budget: Budget) -> None:
        lines = (line.partition("//")[0].strip().rstrip(", \t") for line in _LINE_END.split(text))
        self._lines = ((number, line) for number, line in enumerate(lines, start=1) if line)
        self._budget = budget

    def take(self, what: str, *counts: int) -> list[str]:
        """The next line's numbers. If there are `counts`, it must have one of those."""
        self._budget.check()
        number, line = next(self._lines, (0, ""))
        if not line:
            raise InputError(f"it ends before {what}")
        words = _SEPARATOR.split(line)
        with located(f"line {number} ({what})"):
            for word in words:
                parse_number(word)
            if counts and len(words) not in counts:
                raise InputError(f"the count of numbers is {len(words)}, and should be {counts[0]}")
        return words

    def numbers(self, what: str, *counts: int) -> list[Fraction]:
        return list(map(parse_number, self.take(what, *counts)))

    def sizes(self, what: str, *counts: int) -> list[int]:
        numbers = self.numbers(what, *counts)
        if any(each.denominator != 1 or each < 1 for each in numbers):
            raise InputError(f"{what} must be whole numbers above 0")
        return list(map(int, numbers))

    def finish(self) -> None:
        for number, _ in self._lines:
            raise InputError(f"line {number}: there is more after the last layer")


@dataclass(frozen=True, eq=False)
class _Header:
    """Fractions. The limits are [input], and the means and the ranges are [input] and then [output]."""

    minima: Array
    maxima: Array
    means: Array
    ranges: Array

    @staticmethod
    def read(rows: _Rows, inputs: int, outputs: int) -> "_Header":
        def for_all_variables(what: str, neutral: int) -> Array:
            numbers = rows.numbers(what, inputs + 1, inputs, inputs + outputs)
            of_outputs = np.resize(np.array(numbers[inputs:] or [Fraction(neutral)]), outputs)
            return np.append(np.array(numbers[:inputs]), of_outputs)

        rows.take("the unused flag")
        minima, maxima = (np.array(rows.numbers(f"the inputs' {end}", inputs)) for end in ("minima", "maxima"))
        return _Header(minima, maxima, for_all_variables("the means", 0), for_all_variables("the ranges", 1))

    @property
    def normalises(self) -> bool:
        """Writers that have no normalisation fill the ranges with ones or with zeros."""
        return bool(self.means.any()) or set(self.ranges) not in ({0}, {1})

    @property
    def can_be_applied(self) -> bool:
        return bool((self.ranges != 0).all() and (self.minima <= self.maxima).all())

    def normalised(self, inputs: Array) -> Array:
        return (inputs - self.means[: len(inputs)]) / self.ranges[: len(inputs)]

    def _regions(self, formula: Property | None, budget: Budget) -> Sequence[Region]:
        """The formula's input regions, if they are bounded and the header can be applied."""
        if formula is not None and self.can_be_applied:
            with suppress(Unbounded):
                return regions(without_outputs(formula), len(self.minima), budget)
        return ()

    def would_clip(self, formula: Property | None, budget: Budget) -> bool:
        """Whether the formula's inputs leave the limits. Limits that are all equal are only placeholders."""
        if (self.minima == self.maxima).all():
            return False
        boxes = (region.box for region in self._regions(formula, budget))
        return any((box.lower < self.minima).any() or (box.upper > self.maxima).any() for box in boxes)

    def units_of(self, formula: Property | None, budget: Budget) -> str:
        """The units in which the formula has inputs within the limits, if it has none in the other units."""
        found = self._regions(formula, budget)

        def are_met(ends: list[Array]) -> bool:
            least, most = np.sort(np.array(ends, float), axis=0)
            return any(((low <= most) & (least <= high)).all() for low, high in (each.box.outer for each in found))

        limits = [self.minima, self.maxima]
        if not found or (is_raw := are_met(limits)) == are_met(list(map(self.normalised, limits))):
            raise InputError(_WHICH_UNITS)
        return "raw" if is_raw else "normalised"


def _add_scaling(builder: GraphBuilder, node: int, factors: Array, offsets: Array) -> int:
    weights, bias = (Reals.rounded(each.tolist()) for each in (factors, offsets))
    op, sources = Elements.of_node(node, len(factors)).combine(np.arange(len(factors)), weights, bias, builder.sizes)
    return builder.add(op, *sources)


def _add_normalisation(builder: GraphBuilder, header: _Header) -> int:
    """Each input is clipped as a share of the way between its limits, so that one activation serves them all."""
    if not header.can_be_applied:
        raise InputError("its header cannot be applied, since a range is 0 or a minimum is above its maximum")
    spans = header.maxima - header.minima
    factors = np.array([1 / span if span else span for span in spans])
    shares = builder.add(PiecewiseLinear.clip(0, 1), _add_scaling(builder, INPUT, factors, -header.minima * factors))
    least, most = header.normalised(header.minima), header.normalised(header.maxima)
    return _add_scaling(builder, shares, most - least, least)


def _layer(rows: _Rows, name: str, before: int, after: int) -> Affine:
    entries = [word for _ in range(after) for word in rows.take(f"the weights of {name}", before)]
    weights = Reals.rounded(entries).rearranged(lambda array: array.reshape(after, before))
    bias = Reals.rounded([rows.take(f"the biases of {name}", 1)[0] for _ in range(after)])
    return Affine((Term(Dense(weights.value), weights),), bias)


def parse_nnet(text: str, budget: Budget, units: str | None = None, formula: Property | None = None) -> Network:
    """The units are the caller's, or else those that the file states, or else those that `formula` shows."""
    if units not in (None, *_REMARKS):
        raise InputError(f"the units are raw or normalised, not {quoted(str(units))}")
    rows = _Rows(text, budget)
    layers, inputs, outputs, *_ = rows.sizes("the network's sizes", 4, 3)
    widths = rows.sizes("the layers' sizes", layers + 1)
    if (widths[0], widths[-1]) != (inputs, outputs):
        raise InputError(f"its layers' sizes must begin with its {inputs} inputs, and end with its {outputs} outputs")
    header, builder = _Header.read(rows, inputs, outputs), GraphBuilder((inputs,))
    if units is None and (stated := _STATED_UNITS.search(text)):
        units = stated[1].lower().replace("z", "s")
    if units is None and header.normalises:
        units = header.units_of(formula, budget)
    if units is None and header.would_clip(formula, budget):
        raise InputError(_WHETHER_CLIPPED)
    node = _add_normalisation(builder, header) if units == "raw" else INPUT
    for number, (before, after) in enumerate(itertools.pairwise(widths), start=1):
        node = builder.add(_layer(rows, f"layer {number}", before, after), node)
        if number < layers:
            node = builder.add(RELU, node)
    rows.finish()
    if units == "raw":
        node = _add_scaling(builder, node, header.ranges[inputs:], header.means[inputs:])
    variables = {"X": Elements.of_node(INPUT, inputs), "Y": Elements.of_node(node, outputs)}
    return Network(builder.build(), variables, (inputs,), (outputs,), "real", remark=_REMARKS[units] if units else "")


def read_nnet(path: PathLike, budget: Budget, units: str | None = None, formula: Property | None = None) -> Network:
    with reading(path):
        return parse_nnet(read_text(path), budget, units, formula)
