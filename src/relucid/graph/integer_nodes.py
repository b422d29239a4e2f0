"""Which nodes hold only integers, over the reals and in a runtime alike. Rounding an integer gives another."""

from collections.abc import Callable

import numpy as np

from relucid.core.rounding import Reals, Rounding
from relucid.graph.graph import INPUT, Node
from relucid.ops import Operator, PiecewiseLinear
from relucid.ops.piecewise import RELU


def _are_integers(numbers: Reals) -> bool:
    return numbers.error is None and bool((numbers.value == np.rint(numbers.value)).all())


def keeps_integers(op: Operator) -> bool:
    if not (affine := op.as_affine):
        return op.as_maximum is not None or op in (RELU, PiecewiseLinear.hinge(-1.0))
    has_other_errors = affine.execution._replace(largest=np.inf) != Rounding() or affine.hidden_roundings
    if has_other_errors or affine.is_dynamic_quantizer:
        return False
    return all(map(_are_integers, [affine.bias, *(term.weights for term in affine.terms)]))


def is_integer_node(number: int, node_at: Callable[[int], Node]) -> bool:
    """Whether a node is made of jumps' results in ways that keep them integers, in a graph over the reals."""
    pending, seen = [number], {number}
    while pending:
        if (number := pending.pop()) == INPUT:
            return False
        if (node := node_at(number)).op.gives_integers:
            continue
        if not keeps_integers(node.op):
            return False
        pending += set(node.sources) - seen
        seen.update(node.sources)
    return True
