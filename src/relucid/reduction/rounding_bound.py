"""How far a network from a text file moves when it is written with float32 constants."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Reals, as_fractions
from relucid.formats.writers.onnx_model import float32_divisors
from relucid.graph.graph import INPUT, Graph
from relucid.ops import Activation
from relucid.ops.affine import Term
from relucid.reduction.data import Boxes


def rounding_bound(graph: Graph, boxes: Boxes) -> float:
    """How far any output can move on the boxes, over the reals, because the graph's constants become float32."""
    hull = np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]
    bounds, moved = back_substitute(graph, hull, None, Budget()), {INPUT: np.zeros((graph.input_size, 1))}
    is_exact = True
    for node in graph.nodes:
        shifts = [moved[source] for source in node.sources]
        sizes = [bounds.magnitude(source)[:, None] + moved[source] for source in node.sources]
        if op := node.op.as_affine:
            errors = list(map(_written_error, op.terms))
            own = sum(t.map.with_weights(e).apply(size) for t, e, size in zip(op.terms, errors, sizes, strict=True))
            errors.append(_float32_error(op.bias))
            total = op.spread(shifts) + op.weight_error(shifts) + own + errors[-1][:, None]
        elif activation := node.op.as_activation:
            low, high = (end[:, None] for end in bounds.of(node.sources[0]))
            errors = [_float32_error(Reals.of(np.array([0.0, *_written_constants(activation)])))]
            total = activation.lipschitz(low - shifts[0], high + shifts[0]) * shifts[0]
            if errors[0].any():  # an error in a slope or a limit has a bounded effect, and one in an exponent has none
                total += errors[0].max() * (sizes[0] + 1) if np.isfinite(activation.slope_range).all() else np.inf
        else:  # a maximum moves by no more than its candidates
            errors, total = [], node.op.evaluate(shifts[0])
        is_exact = is_exact and not any(each.any() for each in errors)
        moved[node.id] = np.zeros((node.size, 1)) if is_exact else total * (1 + graph.gamma) + TINY
    largest = float(moved[graph.last].max())
    return largest if largest >= 0 else np.inf


def _written_constants(op: Activation) -> list[float]:
    """The numbers in an activation's ONNX form."""
    numbers: list[float] = []

    def note(kind: str, /, *inputs: str | float, **attributes: float | str) -> str:
        numbers.extend(each for each in (*inputs, *attributes.values()) if not isinstance(each, str))
        return kind

    op.write_onnx(note, "x")
    return numbers


def _float32_error(reals: Reals) -> Floats:
    error = np.abs(reals.value - reals.value.astype(np.float32))
    with suppress(Undecided):  # an irrational number
        if reals.error is not None and not error.any() and np.array_equal(reals.exact, as_fractions(reals.value)):
            return error
    return error + reals.radius


def _written_error(term: Term) -> Floats:
    """A division and an average are written as such, and so lose nothing."""
    return _float32_error(term.weights) if float32_divisors(term) is None else np.zeros(term.map.weights.shape)
