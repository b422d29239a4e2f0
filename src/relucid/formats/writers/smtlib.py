"""SMT-LIB for a whole query, and VNN-LIB for its property alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from relucid.bounding.backsub import Bounds
from relucid.formats.files import decimal_text, has_finite_decimal
from relucid.formats.writers.scalars import Sum, name, remembered, sums
from relucid.graph.graph import Graph, Node
from relucid.graph.network import Network
from relucid.ops.operator import open_units
from relucid.spec.formula import Comparison, Junction, Property, Variable


@remembered
def _number(number: Fraction) -> str:
    size = abs(number)
    text = decimal_text(size) if has_finite_decimal(size) else f"(/ {size.numerator}.0 {size.denominator}.0)"
    return f"(- {text})" if number < 0 else text


def _vnnlib_number(number: Fraction) -> str:
    """Other verifiers read -1.5, and many not (- 1.5)."""
    return decimal_text(number) if has_finite_decimal(number) else _number(number)


def _sum(total: Sum, number: Callable[[Fraction], str] = _number) -> str:
    terms, constant = total
    parts = [variable if weight == 1 else f"(* {number(weight)} {variable})" for weight, variable in terms]
    if constant or not parts:
        parts.append(number(constant))
    return parts[0] if len(parts) == 1 else f"(+ {' '.join(parts)})"


def _formula(formula: Property, names: Callable[[Variable], str], number: Callable[[Fraction], str]) -> str:
    if isinstance(formula, Junction):
        if not formula.parts:
            return "true" if formula.needs_all else "false"
        parts = " ".join(_formula(part, names, number) for part in formula.parts)
        return f"({'and' if formula.needs_all else 'or'} {parts})"
    assert isinstance(formula, Comparison)
    left = [(weight, names(variable)) for variable, weight in formula.terms if weight > 0]
    right = [(-weight, names(variable)) for variable, weight in formula.terms if weight < 0]
    equal = "" if formula.strict else "="
    if not left:
        return f"(>{equal} {_sum((right, Fraction(0)), number)} {number(-formula.limit)})"
    return f"(<{equal} {_sum((left, Fraction(0)), number)} {_sum((right, formula.limit), number)})"


def _assertions(
    formula: Property, names: Callable[[Variable], str], number: Callable[[Fraction], str]
) -> Iterator[str]:
    parts: Sequence[Property] = [formula]
    if isinstance(formula, Junction) and formula.needs_all and formula.parts:
        parts = formula.parts
    for part in parts:
        yield f"(assert {_formula(part, names, number)})"


def _line(slope: float, argument: str, offset: float) -> str:
    return _sum(([(Fraction(slope), argument)] if slope else [], Fraction(offset)))


def _definitions(node: Node) -> Iterator[str]:
    """A formula for each element that holds exactly when it has the right value."""
    op, source = node.op, node.sources[0]
    if affine := op.as_affine:
        yield from (f"(= {name(node.id, i)} {_sum(total)})" for i, total in enumerate(sums(node, affine)))
    elif pieces := op.as_pieces:
        for i in range(node.size):
            lines = zip(pieces.slopes, pieces.intercepts, strict=True)
            *earlier, value = (_line(slope, name(source, i), offset) for slope, offset in lines)
            for point, piece in zip(pieces.breakpoints[::-1], earlier[::-1], strict=True):
                value = f"(ite (<= {name(source, i)} {_number(point)}) {piece} {value})"
            yield f"(= {name(node.id, i)} {value})"
    elif maximum := op.as_maximum:
        for i, group in enumerate(maximum.groups.tolist()):
            above, equal = (" ".join(f"({r} {name(node.id, i)} {name(source, j)})" for j in group) for r in (">=", "="))
            yield f"(and {above} (or false {equal}))"


def _relaxation(bounds: Bounds) -> Iterator[str]:
    """Facts that follow from the rest, and help a solver: each unit's range, and the lines around it."""
    for node, op in bounds.graph.nonlinear():
        low, high = bounds.low[node.sources[0]], bounds.high[node.sources[0]]
        for i, (least, most) in enumerate(zip(low.tolist(), high.tolist(), strict=True)):
            if math.isfinite(most - least):
                yield f"(<= {_number(least)} {name(node.sources[0], i)} {_number(most)})"
        if pieces := op.as_pieces:
            lines = pieces.enclosing_lines(low, high, bounds.phases[node.id])
            for i in open_units(bounds.phases[node.id]).tolist():
                if math.isfinite(lines[1].offset[i] - lines[0].offset[i]):
                    below, above = (_line(line.slope[i], name(node.sources[0], i), line.offset[i]) for line in lines)
                    yield f"(<= {below} {name(node.id, i)} {above})"


def as_smtlib(network: Network, graph: Graph, formula: Property, bounds: Bounds | None = None) -> str:
    """`graph` is the part of the network that the formula needs. With `bounds`, the linear relaxation is added."""

    def names(variable: Variable) -> str:
        elements, index = network.variables[variable[0]], variable[1]
        return name(elements.nodes[index], elements.positions[index])

    lines = ["(set-logic QF_LRA)"]
    lines += (f"(declare-fun {name(node, i)} () Real)" for node, size in graph.sizes.items() for i in range(size))
    lines += (f"(assert {definition})" for node in graph.nodes for definition in _definitions(node))
    if bounds:
        lines += (f"(assert {fact})" for fact in _relaxation(bounds))
    return "\n".join([*lines, *_assertions(formula, names, _number), "(check-sat)\n"])


def as_vnnlib(inputs: int, outputs: int, formula: Property, names: Callable[[Variable], str]) -> str:
    lines = [
        f"(declare-const {kind}_{i} Real)" for kind, count in (("X", inputs), ("Y", outputs)) for i in range(count)
    ]
    return "\n".join([*lines, *_assertions(formula, names, _vnnlib_number), ""])
