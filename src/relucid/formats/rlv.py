"""Planet's .rlv format, which holds a network and a property, one scalar node or assertion a line."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.rounding import Reals
from relucid.formats.files import PathLike, parse_number, read_text, reading
from relucid.graph.graph import INPUT, GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.ops import Maximum
from relucid.ops.piecewise import RELU
from relucid.spec.formula import Expression, Property, all_of

_LINE_END = re.compile(r"\r\n?|\n")  # str.splitlines knows more, which would cut a comment in two
# Decimals that are plainly within every limit; a line of these needs no closer look.
_MODEST_DECIMALS = re.compile(r"(?:[+-]?[0-9]{1,40}(?:\.[0-9]{0,60})?(?:[eE][+-]?[0-9]{1,2})?(?: |$))*")


@dataclass(frozen=True)
class RlvQuery:
    network: Network
    formula: Property
    names: tuple[str, ...]  # of the elements of the variable N


@dataclass(frozen=True, slots=True)
class _Scalar:
    kind: str
    depth: int
    sources: list[int]
    numbers: list[str]  # the bias, then a weight for each source
    input_index: int = -1


class _RlvReader:
    def __init__(self) -> None:
        self.numbered: dict[str, int] = {}
        self.scalars: list[_Scalar] = []
        self.depths: list[int] = []
        self.inputs: list[int] = []
        self.assertions: list[Property] = []

    def lookup(self, names: list[str]) -> list[int]:
        try:
            return [self.numbered[name] for name in names]
        except KeyError as error:
            raise InputError(f"node {quoted(error.args[0])} is not defined above this line") from None

    def linear_form(self, words: list[str]) -> tuple[list[str], list[int]]:
        if len(words) % 2 == 0:
            raise InputError("expected a constant, then pairs of a weight and a node")
        numbers = [words[0], *words[1::2]]
        if not _MODEST_DECIMALS.fullmatch(" ".join(numbers)):
            for number in numbers:
                parse_number(number)
        return numbers, self.lookup(words[2::2])

    def read_line(self, keyword: str, name: str, words: list[str]) -> None:
        kind = keyword.lower()
        if kind == "assert":
            self.assertions.append(self.assertion(name, words))
            return
        numbers: list[str] = []
        if kind in ("linear", "relu"):
            numbers, sources = self.linear_form(words)
        elif kind not in ("input", "maxpool"):
            raise InputError(f"{quoted(keyword)} is none of Input, Linear, ReLU, MaxPool and Assert")
        elif not name or bool(words) != (kind == "maxpool"):
            raise InputError("Input takes a name" if kind == "input" else "MaxPool takes a name and some nodes")
        else:
            sources = self.lookup(words)
        if name in self.numbered:
            raise InputError(f"node {quoted(name)} is defined twice")
        depth = 0 if kind == "input" else 1 + max(map(self.depths.__getitem__, sources), default=0)
        self.numbered[name] = len(self.scalars)
        self.depths.append(depth)
        self.scalars.append(_Scalar(kind, depth, sources, numbers, len(self.inputs) if kind == "input" else -1))
        if kind == "input":
            self.inputs.append(self.numbered[name])

    def assertion(self, relation: str, words: list[str]) -> Property:
        if relation not in ("<=", ">="):
            raise InputError(f"Assert takes <= or >=, not {quoted(relation)}")
        (constant, *weights), sources = self.linear_form(words)
        variables = (("N", s) if self.depths[s] else ("X", self.scalars[s].input_index) for s in sources)
        terms = [Expression({v: parse_number(weight)}) for v, weight in zip(variables, weights, strict=True)]
        total = Expression.total(terms or [Expression({})])
        # The constant is on the relation's left.
        return total >= parse_number(constant) if relation == "<=" else total <= parse_number(constant)

    def network(self) -> Network:
        """Scalars of one depth and kind become one node of the graph."""
        layers = defaultdict(list)
        for number, scalar in enumerate(self.scalars):
            layers[scalar.depth, scalar.kind].append(number)
        builder = GraphBuilder((len(self.inputs),))
        places = Elements(np.zeros(len(self.scalars), np.intp), np.zeros(len(self.scalars), np.intp))
        is_used = np.zeros(len(self.scalars), bool)
        for (_, kind), members in sorted(layers.items()):
            scalars = [self.scalars[member] for member in members]
            sources = np.fromiter(itertools.chain.from_iterable(scalar.sources for scalar in scalars), np.intp)
            counts = np.array([len(scalar.sources) for scalar in scalars])
            if kind == "input":
                node = INPUT
            elif kind == "maxpool":
                node = _add_pools(builder, places.take(sources), counts)
            else:
                weights = Reals.rounded([weight for scalar in scalars for weight in scalar.numbers[1:]])
                bias = Reals.rounded([scalar.numbers[0] for scalar in scalars])
                rows = np.repeat(np.arange(len(scalars)), counts)
                affine, nodes = places.take(sources).combine(rows, weights, bias, builder.sizes)
                node = builder.add(affine, *nodes)
                if kind == "relu":
                    node = builder.add(RELU, node)
            is_used[sources] = True
            places.nodes[members], places.positions[members] = node, np.arange(len(members))
        outputs = places.take(np.flatnonzero(~is_used))
        variables = {"X": places.take(np.array(self.inputs)), "Y": outputs, "N": places}
        return Network(builder.build(), variables, (len(self.inputs),), (len(outputs),), "real")


def _add_pools(builder: GraphBuilder, candidates: Elements, counts: Indices) -> int:
    source, positions = candidates.in_one_node(builder)
    starts = np.cumsum(counts) - counts
    groups = starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    return builder.add(Maximum(positions[groups], builder.sizes[source]), source)


def parse_rlv(text: str, budget: Budget) -> RlvQuery:
    reader = _RlvReader()
    for number, line in enumerate(_LINE_END.split(text), start=1):
        words = line.split()
        if words and not words[0].startswith("#"):
            budget.check()
            try:
                reader.read_line(words[0], "".join(words[1:2]), words[2:])
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
    if not reader.inputs:
        raise InputError("it has no Input line")
    return RlvQuery(reader.network(), all_of(reader.assertions), tuple(reader.numbered))


def read_rlv(path: PathLike, budget: Budget) -> RlvQuery:
    with reading(path):
        return parse_rlv(read_text(path), budget)
