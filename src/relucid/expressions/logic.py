"""Comparisons of quantities, their combinations, and the formula that a condition becomes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.core.limits import MAX_ALTERNATION
from relucid.expressions import arithmetic
from relucid.expressions.arithmetic import Axes, as_operand
from relucid.expressions.quantity import AtMostZero, Combined, Condition, Quantity, Statement
from relucid.formats.onnx.values import Constant
from relucid.spec.formula import Property, join

ALWAYS, NEVER = Combined(True, ()), Combined(False, ())


def _each(make: Callable[..., Statement], *arrays: Array) -> Array:
    """An array of statements, made element by element with broadcasting."""
    return np.asarray(np.frompyfunc(make, len(arrays), 1)(*arrays), object)


def as_condition(given: Any) -> Condition:
    """A condition, a truth, or any nesting of them in lists and arrays."""
    if isinstance(given, Condition):
        return given
    if isinstance(given, np.ndarray) and given.dtype == object:
        given = given.tolist()
        return as_condition(given)
    if isinstance(given, list | tuple) and arithmetic.holds_expressions(given):
        parts = [as_condition(part) for part in given]
        truth = arithmetic.joined(np.stack, [part.truth for part in parts])
        return Condition(np.stack([part.statements for part in parts]), truth)
    if arithmetic.holds_expressions(given) or np.asarray(given).dtype != bool:
        raise InputError(f"expected a comparison of expressions, not {type(given).__name__}")
    return Condition(_each(lambda holds: ALWAYS if holds else NEVER, np.asarray(given)), as_operand(given))


def below(left: Any, right: Any, strict: bool) -> Condition:
    """`left < right`, or else `left <= right`."""
    left, right = as_operand(left), as_operand(right)
    gap = arithmetic.signed_sum([1, -1], left, right)
    truth = arithmetic.by_sign((1, 0 if strict else 1, 0), gap)
    # A comparison with a maximum or an absolute value is several linear ones, which engines and regions like better.
    if isinstance(left, Quantity) and left.largest_of is not None:
        return Condition(reduced(True, below(left.largest_of, _with_last_axis(right), strict), -1).statements, truth)
    if isinstance(right, Quantity) and right.largest_of is not None:
        return Condition(reduced(False, below(_with_last_axis(left), right.largest_of, strict), -1).statements, truth)
    return Condition(_each(lambda position: AtMostZero(gap, position, strict), gap.positions), truth)


def _with_last_axis(operand: Quantity | Constant) -> Any:
    if isinstance(operand, Quantity):
        return operand[..., None]
    return Constant(operand.stored[..., None], operand.reals.rearranged(lambda array: array[..., None]))


def combined(needs_all: bool, left: Any, right: Any) -> Condition:
    left, right = as_condition(left), as_condition(right)
    statements = _each(lambda *parts: Combined(needs_all, parts), left.statements, right.statements)
    return Condition(statements, arithmetic.extreme(left.truth, right.truth, largest=not needs_all))


def negated(given: Any) -> Condition:
    condition = as_condition(given)
    statements = _each(lambda part: Combined(True, (part,), is_negated=True), condition.statements)
    return Condition(statements, arithmetic.signed_sum([1, -1], 1, condition.truth))


def reduced(needs_all: bool, given: Any, axis: Axes = None, *, keepdims: bool = False) -> Condition:
    """`np.all` or `np.any`."""
    condition = as_condition(given)
    runs = condition.statements.take(arithmetic.runs_of(condition, axis, keepdims))
    statements = np.array([Combined(needs_all, tuple(run)) for run in runs.reshape(-1, runs.shape[-1])], object)
    truth = arithmetic.reduced("min" if needs_all else "max", condition.truth, axis, keepdims=keepdims)
    return Condition(statements.reshape(runs.shape[:-1]), truth)


def as_statement(given: Any) -> Statement:
    """That every element of a condition holds, or of each condition in a list."""
    if isinstance(given, Combined):
        return given
    if isinstance(given, list | tuple):
        return Combined(True, tuple(map(as_statement, given)))
    return Combined(True, tuple(as_condition(given).statements.flat))


def comparisons_in(statement: Statement) -> Iterator[AtMostZero]:
    waiting, seen = [statement], set[Statement]()
    while waiting:
        part = waiting.pop()
        if isinstance(part, AtMostZero):
            yield part
        elif part not in seen:
            seen.add(part)
            waiting += part.parts


def as_formula(statement: Statement, stated: Callable[[AtMostZero], Property]) -> Property:
    """The formula in which each comparison is what `stated` makes of it. A chain of any length becomes one junction."""

    def junction(top: Statement, is_top_negated: bool, needs_all: bool, depth: int) -> Property:
        if depth > MAX_ALTERNATION:
            raise InputError(f"& and | alternate more than {MAX_ALTERNATION} levels deep")
        members, waiting, seen = [], [(top, is_top_negated)], set[tuple[Statement, bool]]()
        while waiting:
            part, is_negated = item = waiting.pop()
            if item in seen:
                continue
            seen.add(item)
            if isinstance(part, AtMostZero):
                members.append(~stated(part) if is_negated else stated(part))
                continue
            are_parts_negated = is_negated != part.is_negated
            if len(part.parts) == 1 or (part.needs_all != are_parts_negated) == needs_all:
                waiting += ((each, are_parts_negated) for each in reversed(part.parts))
            else:
                members.append(junction(part, is_negated, not needs_all, depth + 1))
        return join(needs_all, members)

    return junction(statement, False, True, 0)
