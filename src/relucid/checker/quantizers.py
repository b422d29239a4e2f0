"""The checker's rules for the input's quantizer, for a table on a quantizer's codes, and for a dynamic quantizer."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from relucid.checker.jumps import RoundingRule
from relucid.checker.node_rule import (
    BetweenPlanes,
    Ends,
    Known,
    NearlyAffine,
    NodeRule,
    Plane,
    added_up,
    centre_and_radius,
    of_rows,
    paid,
    size_of,
)
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import TINY
from relucid.graph.graph import Node
from relucid.ops.dynamic_quantizer import LEAST_KNOWN_STEP, REACH, STEP_ERROR, STEPS, DynamicQuantizer
from relucid.ops.lookup import Lookup
from relucid.ops.staircase import Staircase

_PASSED_ON = 0.3  # about the share of an argument's width that a slope of 1 adds to later bounds


def codes_of(op: Staircase, arguments: Ends) -> Ends:
    """The first and the last code of each interval, or NaN where the argument may be undefined."""
    is_defined = np.isfinite(arguments[1] - arguments[0])
    first, last = (np.where(is_defined, np.rint(end).clip(op.least, op.greatest), np.nan) for end in arguments)
    return first, last


class InputCodesRule(NodeRule):
    """The only reader of the inputs. Its codes vary independently, so a box of them is tighter than any slopes."""

    gives_integers = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        op = node.op.as_quantizer
        assert op
        self._op, self.argument_count = op, node.size

    def exactly(self, sources: list[Array]) -> Array:
        return RoundingRule(self.node, self._op).exactly(sources)

    def enclosed(self, known: Known) -> EnclosedCodes:
        first, last = codes_of(self._op, known.sources[0])
        ends = np.maximum(first, np.ceil(known.own[0])), np.minimum(last, np.floor(known.own[1]))
        return EnclosedCodes(ends, known)


class EnclosedCodes(BetweenPlanes):
    """Both planes are flat, whatever a leaf states."""

    def __init__(self, ends: Ends, known: Known) -> None:
        self.ends, self._arguments, self._gamma = ends, known.sources[0], known.gamma
        flat, charge = np.zeros(ends[0].shape), known.gamma * size_of(ends)
        self.lower = Plane(*(np.tile(part, (known.variants, 1)) for part in (flat, ends[0] - charge)))
        self.upper = Plane(flat, ends[1] + charge)

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        return super().pull(a, rows, None)

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        (first, last), (low, high) = self.ends, self._arguments
        sizes = np.abs(a) * size_of(self.ends) + np.abs(p) * size_of(self._arguments)
        return np.minimum(a * first, a * last) - np.maximum(p * low, p * high), self._gamma * sizes + TINY


class LookupRule(NodeRule):
    """Its argument is a quantizer's code, and its result is within that code's entries in the table."""

    gives_integers = True

    def __init__(self, node: Node, op: Lookup) -> None:
        super().__init__(node)
        self.op, self.argument_count = op, node.size

    def enclosed(self, known: Known) -> EnclosedLookup:
        return EnclosedLookup(self.op, known)


class EnclosedLookup(BetweenPlanes):
    """Both lines have the slope of the secant."""

    def __init__(self, op: Lookup, known: Known) -> None:
        ((low, high),), top = known.sources, len(op.lows) - 1
        self._op, self._gamma, self._is_defined = op, known.gamma, np.isfinite(high - low)
        self._first = np.nan_to_num(np.ceil(low) - op.least).clip(0, top).astype(np.intp)
        self._last = np.nan_to_num(np.floor(high) - op.least).clip(self._first, top).astype(np.intp)
        middles, one = op.lows / 2 + op.highs / 2, np.ones(low.shape)
        slope = (middles[self._last] - middles[self._first]) / np.maximum(self._last - self._first, 1)
        self.ends = self._least(one, 0 * one), -self._least(-one, 0 * one)
        (below, charge), (above, _) = self.remainder(one, slope), self.remainder(-one, -slope)
        self.lower = Plane(*(np.tile(part, (known.variants, 1)) for part in (slope, below - charge)))
        self.upper = Plane(slope, charge - above)

    def _least(self, a: Floats, p: Floats) -> Floats:
        """The least of a y - p z over the codes z of each [case, unit]."""
        op, least = self._op, np.where(self._is_defined, np.inf, np.nan)
        for step in range(int((self._last - self._first).max()) + 1):
            places = np.minimum(self._first + step, self._last)
            least = np.minimum(least, np.minimum(a * op.lows[places], a * op.highs[places]) - p * (places + op.least))
        return least

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        op = self._op
        sizes = np.abs(a) * size_of((op.lows, op.highs)).max() + np.abs(p) * (abs(op.least) + len(op.lows))
        return self._least(a, p), self._gamma * sizes + TINY


class DynamicRule(NodeRule):
    """Each element becomes a multiple of a step, at most REACH steps away. The step is the tensor's span over STEPS.

    With `has_own_spans`, an element's bounds use that the span includes it. A proof chooses that, since it changes
    which planes are flat.
    """

    def __init__(self, node: Node, op: DynamicQuantizer, has_own_spans: bool = False) -> None:
        super().__init__(node)
        self.has_own_spans = has_own_spans
        self.picks, self.execution = op.copy.terms[0].map.entries()[1], op.copy.execution
        self.argument_count = node.size

    def enclosed(self, known: Known) -> EnclosedDynamic:
        return EnclosedDynamic(self, known)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        """The elements that may be the largest or the least, and so set the step."""
        ((low, high),) = known.sources
        inner = _extreme(np.min, high[:, self.picks]), _extreme(np.max, low[:, self.picks])
        return {self.node.sources[0]: (low < inner[0]) | (high > inner[1])}


def _extreme(pick: Callable[..., Floats], table: Floats) -> Floats:
    """[case, 1]: the least or the greatest of each row and of zero."""
    return pick(table, axis=1, initial=0, keepdims=True)


def _least_product(coefficients: Floats, ends: Ends) -> Floats:
    return np.minimum(coefficients * ends[0], coefficients * ends[1])


class EnclosedDynamic(NearlyAffine):
    """An argument x, its result y and the error y - x each have an interval. A runtime's result is near y."""

    def __init__(self, rule: DynamicRule, known: Known) -> None:
        ((low, high),), run = known.sources, rule.execution
        self.picks, self._source_size = rule.picks, low.shape[1]
        largest = size_of((low, high)).max(axis=1, keepdims=True)
        low, high = low[:, rule.picks], high[:, rule.picks]
        depth, height = -_extreme(np.min, high), _extreme(np.max, low)  # the tensor surely reaches so far from zero
        shortest = (depth + height) / STEPS * (1 - STEP_ERROR - known.gamma)
        longest = (_extreme(np.max, high) - _extreme(np.min, low)) / STEPS * (1 + STEP_ERROR + known.gamma)

        def greatest_result(x: Floats, beyond_zero: Floats) -> Floats:
            """For arguments up to x. Zero is on the grid, so no result has the other sign."""
            own_step = shortest
            if rule.has_own_spans:  # the code still rises with the argument
                own_step = np.maximum(shortest, (x + beyond_zero) / STEPS * (1 - STEP_ERROR - known.gamma))
            code = np.floor(np.maximum(x / own_step, x / longest) + REACH)
            on_grid = np.where(shortest > LEAST_KNOWN_STEP, np.maximum(code * shortest, code * longest), np.inf)
            return np.fmin(np.fmin(on_grid, x + REACH * longest), np.where(x <= 0, 0, np.inf))

        least, most = -greatest_result(-low, height), greatest_result(high, depth)
        errors = np.maximum(least - high, -REACH * longest), np.minimum(most - low, REACH * longest)
        size = np.maximum(size_of((low, high)), size_of((least, most)))
        runtime = (run.relative * size + run.absolute + run.underflow * 2 * largest) * (1 + known.gamma)
        noise = np.where(2 * largest < run.largest, runtime + 4 * known.gamma * size, np.inf)
        # An element with few codes left lies between flat planes, and any other between planes of slope 1.
        is_flat = most - least <= errors[1] - errors[0] + _PASSED_ON * (high - low)
        self.slopes, (bottom, top) = np.where(is_flat, 0.0, 1.0), np.where(is_flat, (least, most), errors)
        self.ends, (self.offset, radius) = (least - noise, most + noise), centre_and_radius((bottom, top))
        self.noise = radius + noise
        self._arguments, self._results, self._errors = (low, high), (least, most), errors
        self._noise_of_results, self._rounding = noise, 8 * known.gamma * size

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        """For any t, a y - p x is (a - t) y + t (y - x) + (t - p) x. One of three values of t is the best."""
        if stated is None or np.isnan(stated).all():
            return super().pull(a, rows, None)
        p = np.where(np.isnan(stated), a * self.slopes, stated)
        bounds = [
            _least_product(a - t, self._results)
            + _least_product(t, self._errors)
            + _least_product(t - p, self._arguments)
            for t in (np.zeros(a.shape), a, p)
        ]
        charge = np.abs(a) * self._noise_of_results + (np.abs(a) + np.abs(p)) * self._rounding + TINY
        return [added_up(p, self.picks, self._source_size)], paid(np.max(bounds, axis=0), charge).sum(axis=1)

    def transposed(self, a: Floats, cases: Indices) -> list[Floats]:
        return [added_up(a * of_rows(self.slopes, cases), self.picks, self._source_size)]
