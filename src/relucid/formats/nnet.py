"""The .nnet format of ACAS Xu: dense layers with ReLUs between them, as lines of numbers."""

import itertools
import re

from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.rounding import Reals
from relucid.formats.files import PathLike, parse_number, read_text, reading
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.ops.activation import RELU
from relucid.ops.affine import Affine, Term
from relucid.ops.maps import Dense

_LINE_END, _SEPARATOR = re.compile(r"\r\n?|\n"), re.compile(r"\s*,\s*|\s+")
_NOT_NORMALISED = (
    "The limits, means and ranges in the .nnet file's header are not applied, so X and Y are in normalised units."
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

    def sizes(self, what: str, *counts: int) -> list[int]:
        numbers = list(map(parse_number, self.take(what, *counts)))
        if any(each.denominator != 1 or each < 1 for each in numbers):
            raise InputError(f"{what} must be whole numbers above 0")
        return list(map(int, numbers))

    def finish(self) -> None:
        for number, _ in self._lines:
            raise InputError(f"line {number}: there is more after the last layer")


def _is_normalised(rows: _Rows, inputs: int, outputs: int) -> bool:
    """Read the rest of the header, and say whether it shifts or scales anything."""
    rows.take("the unused flag")
    rows.take("the inputs' minima", inputs)
    rows.take("the inputs' maxima", inputs)
    counts = inputs + 1, inputs, inputs + outputs
    means, ranges = (set(map(parse_number, rows.take(what, *counts))) for what in ("the means", "the ranges"))
    return any(means) or any(each != 1 for each in ranges)


def _layer(rows: _Rows, name: str, before: int, after: int) -> Affine:
    entries = [word for _ in range(after) for word in rows.take(f"the weights of {name}", before)]
    weights = Reals.rounded(entries).rearranged(lambda array: array.reshape(after, before))
    bias = Reals.rounded([rows.take(f"the biases of {name}", 1)[0] for _ in range(after)])
    return Affine((Term(Dense(weights.value), weights),), bias)


def parse_nnet(text: str, budget: Budget) -> Network:
    rows = _Rows(text, budget)
    layers, inputs, outputs, *_ = rows.sizes("the network's sizes", 4, 3)
    widths = rows.sizes("the layers' sizes", layers + 1)
    if (widths[0], widths[-1]) != (inputs, outputs):
        raise InputError(f"its layers' sizes must begin with its {inputs} inputs, and end with its {outputs} outputs")
    remark = _NOT_NORMALISED if _is_normalised(rows, inputs, outputs) else ""
    builder, node = GraphBuilder((inputs,)), INPUT
    for number, (before, after) in enumerate(itertools.pairwise(widths), start=1):
        node = builder.add(_layer(rows, f"layer {number}", before, after), node)
        if number < layers:
            node = builder.add(RELU, node)
    rows.finish()
    variables = {"X": Elements.of_node(INPUT, inputs), "Y": Elements.of_node(node, outputs)}
    return Network(builder.build(), variables, (inputs,), (outputs,), "real", remark=remark)


def read_nnet(path: PathLike, budget: Budget) -> Network:
    with reading(path):
        return parse_nnet(read_text(path), budget)
