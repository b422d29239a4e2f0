"""A VNN-LIB 2.0 query's assertions at one point, with every sum and product rounded to its operands' type.

That is how the standard and VNN-COMP's validator read them. A `Property` is exact, and has lost the order of its
operations, so the text is read again, with numbers in place of the variables.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from relucid.core.arrays import Array
from relucid.core.budget import Budget
from relucid.core.result import Witness
from relucid.formats.vnnlib import Item, head
from relucid.formats.vnnlib2 import TensorReader
from relucid.spec.formula import FALSE, TRUE, Expression, Property, all_of


class AssertionOutcome(NamedTuple):
    """What one assertion comes to."""

    holds: bool
    is_on_inputs: bool


def _truth(relation: Callable[[Any, Any], bool], pairs: Callable[[list[Any]], Any], terms: list[Any]) -> Property:
    return TRUE if all(relation(left, right) for left, right in pairs(terms)) else FALSE


class _Evaluator(TensorReader):
    """Variables are NumPy scalars and constants are Python floats, which NumPy rounds to the other operand's type."""

    def __init__(self, values: Mapping[str, Array], slack: float) -> None:
        super().__init__()
        self.outcomes: list[AssertionOutcome] = []
        self._values, self._sides_named = values, set[str]()
        every_pair = partial(combinations, r=2)
        meanings: dict[str, Callable[[list[Any]], Any]] = {
            "+": sum,
            "-": lambda terms: terms[0] - sum(terms[1:]) if terms[1:] else -terms[0],
            "*": math.prod,
            "/": lambda terms: terms[0] / math.prod(terms[1:]),
            "<=": partial(_truth, lambda a, b: a <= b + slack, pairwise),
            "<": partial(_truth, lambda a, b: a < b + slack, pairwise),
            ">=": partial(_truth, lambda a, b: a >= b - slack, pairwise),
            ">": partial(_truth, lambda a, b: a > b - slack, pairwise),
            **dict.fromkeys(("==", "="), partial(_truth, lambda a, b: abs(a - b) <= slack, pairwise)),
            **dict.fromkeys(("!=", "distinct"), partial(_truth, lambda a, b: abs(a - b) > slack, every_pair)),
        }
        self.operators |= {name: (Expression, 1, meaning) for name, meaning in meanings.items()}

    def element(self, name: str, brackets: str) -> Any:
        ((side, index),) = super().element(name, brackets).terms
        self._sides_named.add(side)
        return self._values[name].flat[index - self.tensors[name].start]

    def value(self, item: Item, kind: type, user: str) -> Any:
        if isinstance(item, str) and item in self.tensors:
            return self.element(item, "[]")
        if isinstance(item, float | np.generic):
            return item
        value = super().value(item, kind, user)
        return float(value.constant) if isinstance(value, Expression) else value

    def command(self, form: list[Item]) -> None:
        super().command(form)
        self.plain_bounds = None  # every assertion is evaluated
        if head(form) == "assert":
            self.outcomes.append(AssertionOutcome(all_of(self.assertions[-1:]) is TRUE, self._sides_named == {"X"}))
        self._sides_named.clear()


@np.errstate(all="ignore")
def evaluate_assertions(text: str, values: Mapping[str, Array], slack: float, budget: Budget) -> list[AssertionOutcome]:
    """Each assertion of a valid query, at these `values` of its tensors. A comparison may miss by `slack`."""
    evaluator = _Evaluator(values, slack)
    evaluator.read(text, budget)
    return evaluator.outcomes


def survives_rounding(witness: Witness, text: str, budget: Budget, input_slack: float = 0.0) -> bool:
    """Whether a witness meets a query's rounded assertions. Those on inputs alone may miss by `input_slack`."""
    values = {name: _as_executed(each.values, each.element_type, witness) for name, each in witness.declared.items()}
    strict = evaluate_assertions(text, values, 0.0, budget)
    if all(each.holds for each in strict):
        return True
    if not input_slack or not all(each.holds or each.is_on_inputs for each in strict):
        return False
    return all(each.holds for each in evaluate_assertions(text, values, input_slack, budget) if each.is_on_inputs)


def _as_executed(values: Array, declared_type: str, witness: Witness) -> Array:
    """A tensor that is declared `real` has the model's type in the validator. Truth values count as 0 and 1."""
    return values.astype({"real": witness.element_type, "bool": "int64"}.get(declared_type, declared_type))
