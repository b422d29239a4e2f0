"""Turn a property into boxes of inputs, each with what is left to check inside it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.core.errors import Unbounded
from relucid.core.rounding import TINY, gamma, round_up
from relucid.solvers.simplex import Simplex
from relucid.spec.ball import Ball
from relucid.spec.bound_table import MISSING
from relucid.spec.box import Box as Box
from relucid.spec.ends import Ends
from relucid.spec.formula import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Comparison,
    InputLimits,
    Junction,
    ListedBounds,
    Property,
    Variable,
    X,
    all_of,
    any_of,
    checked,
    join,
    mapped,
    spelt_out,
)

# The side (input, 1) is `x <= limit`, and (input, -1) is `-x <= limit`.
_Side: TypeAlias = tuple[int, int]
# A limit, and whether the input may equal it. Of two such pairs, the smaller is the tighter.
_Limit: TypeAlias = tuple[Fraction, bool]
_Limits: TypeAlias = dict[_Side, _Limit]

# Given points as [input, point], it sets the inputs that are not just limited by the box: each to its value in a base
# point [input, 1], or with some chance to another valid one.
Redraw: TypeAlias = Callable[[Floats, Floats, float, "np.random.Generator"], None]

MOST_CASES = 64  # that a product of disjunctions over inputs is expanded into
_PROPAGATION_ROUNDS = 4
_NARROWING_ROUNDS = 200


@dataclass(frozen=True, eq=False)
class Region:
    box: Box
    rest: Property  # with the box, it says the same as the case that this region stands for
    ball: Ball | None = None  # cuts the box further
    asks_for_the_winner: bool = False  # `rest` says that some class ties with or beats the one that should lead
    integers: tuple[int, ...] = ()  # inputs that take only whole values; their ends in `box` are such
    unbounded: UnboundedCase | None = None  # if so, that is the region; `box` has only its pins right
    cover: Cover | None = None  # if so, that is the region, and the other fields hold more than it

    def asking(self, unwanted: Property, asks_for_the_winner: bool) -> Region:
        """The part of it in which `unwanted` holds too."""
        cover = self.cover and self.cover.changed(lambda part: part.asking(unwanted, asks_for_the_winner))
        return replace(self, rest=all_of([self.rest, unwanted]), asks_for_the_winner=asks_for_the_winner, cover=cover)


@dataclass(frozen=True, eq=False)
class Cover:
    """A union of regions that may be too many to list. Its `parts` are a few that may have covers of their own."""

    parts: Callable[[], list[Region]]
    count: int  # at most so many regions without a cover make it up
    anchor: Floats | None = None  # an input that is in all of them
    redraw: Redraw | None = None

    def changed(self, change: Callable[[Region], Region]) -> Cover:
        return replace(self, parts=lambda: list(map(change, self.parts())))


@dataclass(frozen=True, eq=False)
class UnboundedCase:
    """A case of a property in which some input has no bound."""

    formula: Property
    cause: str  # it names that input
    fenced: Callable[[Fraction], list[Region]]  # its regions among the inputs of at most some size


def box_halves(low: Floats, high: Floats, axis: int) -> list[tuple[Floats, Floats]]:
    """A box's two halves. They share the cut, so they cover it however the middle is rounded."""
    is_axis, middle = np.arange(len(low)) == axis, low[axis] / 2 + high[axis] / 2
    return [(low, np.where(is_axis, middle, high)), (np.where(is_axis, middle, low), high)]


def narrowed(box: Box, linear: Sequence[Comparison]) -> Box:
    """A smaller box that still holds every point of this one which meets these comparisons among inputs."""
    if not linear or box.is_empty:
        return box
    from relucid.solvers.propagation import LinearLimits, Propagation

    low, high = box.outer
    rows, columns, weights, limits = as_safe_rows(linear, np.maximum(-low, high))
    bounds = LinearLimits(low.copy(), high.copy(), np.full(len(linear), -np.inf), limits)
    with np.errstate(all="ignore"):
        Propagation(*(each[weights != 0] for each in (rows, columns, weights))).run(bounds, _NARROWING_ROUNDS)
    return box.within(bounds.low, bounds.high)


def as_safe_rows(comparisons: Sequence[Comparison], magnitudes: Floats) -> tuple[Indices, Indices, Floats, Floats]:
    """Comparisons among inputs as `A x <= b`: the rows, columns and values of A's entries, and b.

    b has room for the rounding, on inputs of these magnitudes.
    """
    terms = [(row, index, float(weight)) for row, each in enumerate(comparisons) for (_, index), weight in each.terms]
    rows, columns, weights = (np.array(part) for part in zip(*terms, strict=True))
    limits = np.array([float(each.limit) for each in comparisons])
    sizes = np.bincount(rows, (np.abs(weights) + 2.0**-1022) * magnitudes[columns]) + np.abs(limits)
    return rows, columns, weights, limits + gamma(0) * sizes + TINY


def regions(formula: Property, input_size: int, budget: Budget) -> list[Region]:
    """Regions that together hold exactly the points of `formula`. Cases with no input are left out."""
    found = []
    for case in cases(formula):
        budget.check()
        if region := _region_of(case, input_size, budget):
            found.append(region)
    return found


def _region_of(case: Property, input_size: int, budget: Budget) -> Region | None:
    """None if the case has no input. Limits that cover all the inputs stay arrays."""
    whole, listed, others = list[InputLimits](), list[ListedBounds](), list[Property]()
    for member in _members(case):
        if isinstance(member, InputLimits) and len(member.low) == input_size:
            whole.append(member)
        elif isinstance(member, ListedBounds) and member.table is (listed[0] if listed else member).table:
            listed.append(member)
        else:
            others.append(member)
    parts = tuple(spelt_out(others))
    limits = _limits(Junction(True, parts))
    if limits is None:
        return None
    if listed and (gathered := _gathered(listed, limits, input_size)) is not None:
        whole.append(gathered)
    elif listed:
        return _region_of(all_of([*whole, *spelt_out(listed), *parts]), input_size, budget)
    rest = [part for part in parts if not _is_bound(part)]
    linear = [part for part in rest if isinstance(part, Comparison) and part.on_inputs]
    if whole:
        box = _cut_down(whole, limits)
    elif len(limits) == 2 * input_size or _derive_limits(limits, linear, input_size, budget):
        inputs = range(input_size)
        box = Box([-limits[i, -1][0] for i in inputs], [limits[i, 1][0] for i in inputs], *_open_ends(limits))
    else:
        return None
    undecided = all_of(_decide_bounds(part, box) for part in rest)
    box = narrowed(box, linear)
    return None if undecided is FALSE or box.is_empty else Region(box, undecided)


def _gathered(listed: list[ListedBounds], limits: _Limits, input_size: int) -> InputLimits | None:
    """The box of some bounds from one table. A side that they lack comes from `limits`, or else the answer is None."""
    table = listed[0].table
    rows = table.tightest(np.concatenate([each.rows for each in listed]), input_size)
    ends, has_gaps = [], rows.min() == MISSING
    for own, sign in ((rows[0::2], -1), (rows[1::2], 1)):
        missing = np.flatnonzero(own == MISSING).tolist() if has_gaps else []
        if not all((index, sign) in limits for index in missing):
            return None
        ends.append(table.numbers.take(own).replacing({index: sign * limits[index, sign][0] for index in missing}))
    return InputLimits(*ends)


def _cut_down(whole: list[InputLimits], limits: _Limits) -> Box:
    """Where all of `whole` hold, and the `limits` on single inputs too."""
    box = Box(reduce(Ends.maximum, (each.low for each in whole)), reduce(Ends.minimum, (each.high for each in whole)))
    if not limits:
        return box
    tighter = {side: limit for side, limit in limits.items() if limit < _limit_of(box, side)}
    lower = {index: -limit for (index, sign), (limit, _) in tighter.items() if sign < 0}
    upper = {index: limit for (index, sign), (limit, _) in tighter.items() if sign > 0}
    return Box(box.low.replacing(lower), box.high.replacing(upper), *_open_ends(tighter))


def _open_ends(limits: _Limits) -> tuple[frozenset[int], frozenset[int]]:
    """The inputs whose lower limit is strict, and those whose upper limit is."""
    strict = [side for side, (_, is_loose) in limits.items() if not is_loose]
    return frozenset(i for i, sign in strict if sign < 0), frozenset(i for i, sign in strict if sign > 0)


def _limit_of(box: Box, side: _Side) -> _Limit:
    index, sign = side
    if sign > 0:
        return box.high[index], index not in box.open_upper
    return -box.low[index], index not in box.open_lower


def joined(parts: Sequence[Region], input_size: int) -> Region:
    """One region that says the same as several."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return Region(Box.cube(input_size, ZERO, ZERO), X[0] >= 1)
    low = reduce(Ends.minimum, (part.box.low for part in parts))
    high = reduce(Ends.maximum, (part.box.high for part in parts))

    def inside(box: Box) -> Iterator[Property]:
        """The bounds of one part that the whole does not imply."""
        needs_lower, needs_upper = box.low.exceeds(low), high.exceeds(box.high)
        needs_lower[list(box.open_lower)] = needs_upper[list(box.open_upper)] = True
        for i in np.flatnonzero(needs_lower | needs_upper).tolist():
            if needs_lower[i]:
                yield X[i] > box.low[i] if i in box.open_lower else X[i] >= box.low[i]
            if needs_upper[i]:
                yield X[i] < box.high[i] if i in box.open_upper else X[i] <= box.high[i]

    return Region(Box(low, high), any_of(all_of([*inside(part.box), part.rest]) for part in parts))


def reach_of_constants(formula: Property) -> Fraction:
    """A size of inputs that is well beyond all the formula's constants."""
    constants = (abs(each.limit) / max(abs(weight) for _, weight in each.terms) for each in formula.comparisons())
    return min(max(2 * max(constants, default=ZERO), ONE), ONE * 2**100)


def fenced(formula: Property, input_size: int, reach: Fraction) -> Property:
    """The formula on the inputs of at most this size."""
    return all_of([formula, InputLimits(Ends.full(input_size, -reach), Ends.full(input_size, reach))])


def in_box(formula: Property, box: Box | None) -> Property:
    """The formula on the inputs of a box, if there is one."""
    if box is None:
        return formula
    strict = [*(X[i] > box.low[i] for i in box.open_lower), *(X[i] < box.high[i] for i in box.open_upper)]
    return all_of([InputLimits(box.low, box.high), *strict, formula])


def stated_limits(formula: Property, input_size: int) -> tuple[Floats, Floats]:
    """The box that a formula's bounds on single inputs give, rounded outwards. An end that has none is infinite."""
    ends = {sign: np.full(input_size, np.inf) for sign in (-1, 1)}
    for (index, sign), (limit, _) in (_limits(formula) or {}).items():
        ends[sign][index] = round_up(limit)
    return -ends[-1], ends[1]


def on_integers(found: list[Region], integers: tuple[int, ...]) -> list[Region]:
    """The regions, with these inputs confined to integers. Those that have none are left out."""
    if not integers:
        return found
    kept = []
    for region in found:
        box = region.box
        lower = {
            i: math.floor(box.low[i]) + ONE if i in box.open_lower else math.ceil(box.low[i]) * ONE for i in integers
        }
        upper = {
            i: math.ceil(box.high[i]) - ONE if i in box.open_upper else math.floor(box.high[i]) * ONE for i in integers
        }
        open_ends = box.open_lower.difference(integers), box.open_upper.difference(integers)
        box = Box(box.low.replacing(lower), box.high.replacing(upper), *open_ends)
        if not box.is_empty:
            kept.append(replace(region, box=box, integers=integers))
    return kept


def without_outputs(formula: Property) -> Property:
    """The formula with each comparison that names an output taken as true: its input region."""
    if isinstance(formula, Junction):
        return join(formula.needs_all, map(without_outputs, formula.members))
    return TRUE if isinstance(formula, Comparison) and not formula.on_inputs else formula


def _members(formula: Property) -> tuple[Property, ...]:
    return formula.members if isinstance(formula, Junction) and formula.needs_all else (formula,)


def conjuncts(formula: Property) -> tuple[Property, ...]:
    """The comparisons and disjunctions that must all hold."""
    return formula.parts if isinstance(formula, Junction) and formula.needs_all else (formula,)


def gaps(formula: Property) -> Iterator[tuple[Variable, Variable, Fraction, bool]]:
    """Each `a - b <= limit` that must hold: a, b, the limit, and whether it is strict."""
    for part in _members(formula):
        if isinstance(part, Comparison) and len(part.terms) == 2:
            (b, minus), (a, plus) = sorted(part.terms, key=lambda term: term[1])
            if plus == -minus:
                yield a, b, part.limit / plus, part.strict


def _is_bound(part: Property) -> bool:
    return isinstance(part, Comparison) and len(part.terms) == 1 and part.on_inputs


def _as_limit(bound: Comparison) -> tuple[_Side, _Limit]:
    (((_, index), weight),) = bound.terms
    limit = bound.limit if weight.denominator == 1 == abs(weight.numerator) else checked(bound.limit / abs(weight))
    return (index, 1 if weight.numerator > 0 else -1), (limit, not bound.strict)


def cases(formula: Property, most: int = MOST_CASES, is_first: bool = True) -> Iterator[Property]:
    """Split disjunctions that constrain the inputs. One of any length costs only linear work; a product is capped."""
    members = _members(formula)
    for position, member in enumerate(members):
        if not isinstance(member, Junction) or not (is_first or len(member.parts) <= most):
            continue
        if any(comparison.on_inputs for comparison in member.comparisons()):
            for choice in member.parts:
                case = all_of([*members[:position], choice, *members[position + 1 :]])
                yield from cases(case, most // len(member.parts), is_first=False)
            return
    yield formula


def _limits(formula: Property) -> _Limits | None:
    """The bounds that `formula` implies on single inputs, or None if they contradict each other."""
    if isinstance(formula, Comparison):
        return dict([_as_limit(formula)]) if _is_bound(formula) else {}
    assert isinstance(formula, Junction)
    children = [_limits(part) for part in formula.parts]
    possible = [child for child in children if child is not None]
    if not formula.needs_all:
        if not possible:
            return None
        shared = set(possible[0]).intersection(*possible[1:])
        return {side: max(child[side] for child in possible) for side in shared}
    limits: _Limits = {}
    for side, limit in itertools.chain.from_iterable(child.items() for child in possible):
        limits[side] = min(limit, limits[side]) if side in limits else limit
    return limits if len(possible) == len(children) else None


def _decide_bounds(formula: Property, box: Box) -> Property:
    """Replace each bound on one input that the box decides by its truth value."""

    def decided(comparison: Comparison) -> Property:
        if not _is_bound(comparison):
            return comparison
        (index, sign), limit = _as_limit(comparison)
        if _limit_of(box, (index, sign)) <= limit:
            return TRUE
        if -_limit_of(box, (index, -sign))[0] > limit[0]:
            return FALSE
        return comparison

    return mapped(formula, decided)


def _derive_limits(limits: _Limits, linear: list[Comparison], input_size: int, budget: Budget) -> bool:
    """Fill in the bounds that only follow from constraints among inputs. False if those admit no input."""
    for comparison in linear * _PROPAGATION_ROUNDS:
        budget.check()
        _propagate(comparison, limits)
    for index, sign in itertools.product(range(input_size), (-1, 1)):
        if (index, sign) in limits:
            continue
        if not _is_feasible(limits, linear, budget):
            return False
        for reach in (Fraction(2) ** power for power in (0, 2, 4, 8, 16, 32, 64)):
            beyond = Comparison(((("X", index), Fraction(-sign)),), -reach, strict=True)
            if not _is_feasible(limits, [*linear, beyond], budget):
                limits[index, sign] = reach, True
                break
        else:
            raise Unbounded(index, "upper" if sign > 0 else "lower")
    return True


def _propagate(comparison: Comparison, limits: _Limits) -> None:
    """Add each missing limit that follows from this comparison and the limits on its other inputs."""
    sides = [(index, 1 if weight > 0 else -1, abs(weight)) for (_, index), weight in comparison.terms]
    least = {index: -size * limits[index, -sign][0] for index, sign, size in sides if (index, -sign) in limits}
    room = comparison.limit - sum(least.values())
    for index, sign, size in sides:
        if (index, sign) not in limits and len(least) - (index in least) == len(sides) - 1:
            limits[index, sign] = Fraction(round_up(checked((room + least.get(index, 0)) / size))), True


def _is_feasible(limits: _Limits, linear: Iterable[Comparison], budget: Budget) -> bool:
    simplex: Simplex[Variable] = Simplex(budget)
    for (index, sign), (limit, loose) in limits.items():
        simplex.require({("X", index): Fraction(sign)}, limit, strict=not loose)
    for comparison in linear:
        simplex.require(dict(comparison.terms), comparison.limit, comparison.strict)
    return simplex.solve() is not None
