"""A query in Planet's format."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from relucid.core.errors import InputError
from relucid.formats.files import decimal_text
from relucid.formats.writers.scalars import Sum, name, remembered, sums
from relucid.graph.graph import INPUT, Node
from relucid.ops import Affine, Maximum, PiecewiseLinear
from relucid.ops.activation import RELU
from relucid.spec.problem import Gate, Problem

_ONE = Fraction(1)
_number = remembered(decimal_text)


def _text(total: Sum) -> str:
    terms, constant = total
    return " ".join([_number(constant), *(f"{_number(weight)} {source}" for weight, source in terms)])


def _node_lines(node: Node) -> Iterator[str]:
    op, source = node.op, node.sources[0]
    if isinstance(op, Affine):
        yield from (f"Linear {name(node.id, i)} {_text(total)}" for i, total in enumerate(sums(node, op)))
    elif isinstance(op, PiecewiseLinear):
        slopes = [Fraction(slope) for slope in op.slopes]
        for i in range(node.size):
            own, argument = name(node.id, i), name(source, i)
            hinges = [own] if op == RELU else [f"{own}_{k}" for k in range(len(op.breakpoints))]
            for hinge, point in zip(hinges, op.breakpoints, strict=True):
                yield f"ReLU {hinge} {_text(([(_ONE, argument)], -Fraction(point)))}"
            if op != RELU:
                changes = [
                    (after - before, hinge)
                    for (before, after), hinge in zip(itertools.pairwise(slopes), hinges, strict=True)
                ]
                yield f"Linear {own} {_text(([(slopes[0], argument), *changes], Fraction(op.intercepts[0])))}"
    elif isinstance(op, Maximum):
        for i, group in enumerate(op.groups.tolist()):
            yield f"MaxPool {name(node.id, i)} {' '.join(name(source, j) for j in dict.fromkeys(group))}"


def as_rlv(problem: Problem) -> str:
    """The format has no `or`, so a disjunction becomes a node: the least of some margins is minus a MaxPool."""
    graph = problem.graph
    if problem.strict.any() or problem.box.open_lower or problem.box.open_upper:
        raise InputError(".rlv has no strict comparisons; use <= and >=, or export to smt2")
    *inner, last = graph.nodes
    assert isinstance(last.op, Affine)
    margins, numbers = list(sums(last, last.op)), itertools.count()
    lines = [f"Input {name(INPUT, i)}" for i in range(graph.input_size)]
    lines += (line for node in inner for line in _node_lines(node))

    def define(kind: str, definition: str) -> str:
        lines.append(f"{kind} goal_{(number := next(numbers))} {definition}")
        return f"goal_{number}"

    def value(gate: Gate) -> Sum:
        sign = _ONE if gate.needs_all else -_ONE
        parts = [*(margins[margin] for margin in gate.margins), *map(value, gate.gates)]
        signed = [define("Linear", _text(([(sign * w, n) for w, n in terms], sign * c))) for terms, c in parts]
        return [(sign, define("MaxPool", " ".join(signed)))], Fraction(0)

    required = [*(margins[margin] for margin in np.unique(problem.goal.margins)), *map(value, problem.goal.gates)]
    for i, (low, high) in enumerate(zip(problem.box.lower, problem.box.upper, strict=True)):
        lines += [
            f"Assert {relation} {_text(([(_ONE, name(INPUT, i))], end))}"
            for relation, end in (("<=", low), (">=", high))
        ]
    lines += (f"Assert >= {_text((terms, -constant))}" for terms, constant in required)
    return "\n".join([*lines, ""])
