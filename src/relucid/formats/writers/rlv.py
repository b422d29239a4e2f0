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
from relucid.ops import Piecewise
from relucid.spec.problem import Gate, Problem

_ONE = Fraction(1)
_number = remembered(decimal_text)


def _text(total: Sum) -> str:
    terms, constant = total
    return " ".join([_number(constant), *(f"{_number(weight)} {source}" for weight, source in terms)])


def _hinge_lines(op: Piecewise, own: str, argument: str) -> Iterator[str]:
    """The first piece, plus a ReLU for each change of slope."""
    if op.is_relu:
        yield f"ReLU {own} {_text(([(_ONE, argument)], Fraction(0)))}"
        return
    terms = [(Fraction(op.slopes[0]), argument)]
    for k, point in enumerate(op.breakpoints):
        yield f"ReLU {own}_{k} {_text(([(_ONE, argument)], -Fraction(point)))}"
        terms.append((Fraction(op.slopes[k + 1]) - Fraction(op.slopes[k]), f"{own}_{k}"))
    yield f"Linear {own} {_text((terms, Fraction(op.intercepts[0])))}"


def _node_lines(node: Node) -> Iterator[str]:
    op, source = node.op, node.sources[0]
    if affine := op.as_affine:
        yield from (f"Linear {name(node.id, i)} {_text(total)}" for i, total in enumerate(sums(node, affine)))
    elif pieces := op.as_pieces:
        for i in range(node.size):
            yield from _hinge_lines(pieces, name(node.id, i), name(source, i))
    elif maximum := op.as_maximum:
        for i, group in enumerate(maximum.groups.tolist()):
            yield f"MaxPool {name(node.id, i)} {' '.join(name(source, j) for j in dict.fromkeys(group))}"


def as_rlv(problem: Problem) -> str:
    """The format has no `or`, so a disjunction becomes a node: the least of some margins is minus a MaxPool."""
    graph = problem.graph
    if problem.strict.any() or problem.box.open_lower or problem.box.open_upper:
        raise InputError(".rlv has no strict comparisons; use <= and >=, or export to smt2")
    *inner, last = graph.nodes
    assert last.op.as_affine
    margins, numbers = list(sums(last, last.op.as_affine)), itertools.count()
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
