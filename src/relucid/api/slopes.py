"""Questions about a network's slopes over a region: `monotone` and `lipschitz`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, Unpack, overload

import numpy as np

from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.features import with_table
from relucid.api.loading import NetworkLike, as_network
from relucid.api.numbers import as_decimal, checked_tolerance
from relucid.api.options import Options, Restated, Runnable, SearchOptions
from relucid.api.query_regions import RegionLike, features_in, region_and_integers, regions_of
from relucid.api.verification import UNSTARTED
from relucid.core.budget import Budget
from relucid.core.errors import InputError, quoted
from relucid.core.result import Answer, Bracket, Result, Verdict
from relucid.core.text import in_full
from relucid.expressions.logic import as_statement
from relucid.expressions.quantity import Combined, Quantity, Unknowns
from relucid.graph.execution import as_executed, check_arithmetic
from relucid.graph.network import Network
from relucid.search.slopes.lipschitz import NORM_NAMES, Lipschitz
from relucid.search.slopes.monotone import Monotonicity, Trend
from relucid.search.slopes.pairs import InputSpace
from relucid.spec.box import Box
from relucid.spec.classes import Classes, Label, spoken
from relucid.spec.formula import TRUE, Comparison, InputLimits, Junction, Property
from relucid.spec.regions import Region, on_integers

Names: TypeAlias = Iterable[int | str] | int | str


@dataclass(frozen=True, eq=False)
class _Question:
    """What both functions read from their arguments."""

    space: InputSpace
    executed: Network | None  # the network with a runtime's rounding, unless the question is about the reals
    names: tuple[str, ...]  # of the inputs, if they have any

    @staticmethod
    def of(source: NetworkLike, region: RegionLike | Quantity, options: Options, budget: Budget) -> _Question:
        network = as_network(source, budget)
        check_arithmetic(network, options.arithmetic)
        if isinstance(region, Quantity):
            if not isinstance(region, Unknowns) or region.size != network.graph.input_size:
                raise InputError(
                    f"the region must be the {network.graph.input_size} variables of one call of variables"
                )
            formula: Property = InputLimits(region.box.low, region.box.high)
            features = None
            names = region.names or ()
            integers = region.integers
        else:
            features = features_in(region, network)
            formula, integers = region_and_integers(features or region, network, budget)
            names = features.columns if features else ()
        regions = on_integers(regions_of(network, formula, region, budget), integers)
        if not regions:
            raise InputError("the input region is empty")
        if options.arithmetic == "as-written" and network.runs_quantized:
            executed = options.in_arithmetic(network)
            return _Question(InputSpace(replace(network, replay=executed.replay), regions, features), executed, names)
        is_real = network.replay is None or (options.arithmetic == "real" and not network.is_quantized)
        return _Question(InputSpace(network, regions, features), None if is_real else as_executed(network), names)

    def trend(self, given: object, sign: int) -> Trend:
        size, features = self.space.network.graph.input_size, self.space.features
        if isinstance(given, str) and features:
            position = features.position(given)
        elif isinstance(given, str) and given in self.names:
            position = self.names.index(given)
        elif isinstance(given, str):
            raise InputError(f"no input is named {quoted(given)}; give its number, or a features file")
        else:
            position = _index(given, size, "input")
        if features:
            features.position(self.names[position])  # which refuses a column of a one-hot group
        return Trend(position, sign, self.names[position] if self.names else f"X_{position}")

    def output(self, number: int | None, label: Label | None) -> int | None:
        """The position of the output that is asked about, if one is."""
        network = self.space.network
        if number is not None and label is not None:
            raise InputError("give either an output's number (--output) or a class (--class)")
        if label is not None:
            return Classes.of(network).position(label, "the class")
        return None if number is None else _index(number, len(network.variables["Y"]), "output")

    def with_table(self, answer: Answer) -> Answer:
        return with_table(answer, self.space.features, self.space.network)

    def subject(self, output: int) -> str:
        """An output, as the closing sentence names it."""
        network, count = self.space.network, len(self.space.network.variables["Y"])
        if network.classes and len(network.classes) == count:
            return f"the output for class {spoken(network.classes[output])}"
        return f"Y_{output}" if count > 1 else "the output"


def _index(given: object, size: int, what: str) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not -size <= int(given) < size:
        raise InputError(f"the network's {what}s are numbered from 0 to {size - 1}, so {given!r} is none")
    return int(given) % size


def _each(names: Names) -> list[int | str]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def monotone(
    network: NetworkLike,
    region: RegionLike | Quantity,
    increasing: Names = (),
    decreasing: Names = (),
    *,
    output: int | None = None,
    label: Label | None = None,
    **options: Unpack[SearchOptions],
) -> Result:
    """Prove that an output only rises, or only falls, as one input rises and the others stay as they are.

    `holds` is True, and the verdict `unsat`, if that is so over the real numbers, with no slack. In the model's own
    arithmetic, the result's `slack` is the most by which rounding can take the output the other way. A witness has two
    inputs, in rows 0 and 1, that differ in one place.

    Args:
        region: A query file or a `Property`, of which only the conditions on inputs count; features or their file; or
            the result of `variables`.
        increasing, decreasing: The inputs, by number or by name, with which the output never falls, or never rises.
        output, label: Its position, or else the model's own name for its class. One is needed if there are several.
        options: See `SearchOptions`.

    Raises:
        InputError: The input is bad or unsupported.
    """
    settings = Options(**options)
    asked = [(each, sign) for sign, names in ((1, increasing), (-1, decreasing)) for each in _each(names)]
    if not asked:
        raise InputError("name at least one input, as increasing or as decreasing")

    def prepare(budget: Budget) -> Runnable[Result]:
        question = _Question.of(network, region, settings, budget)
        space, outputs = question.space, len(question.space.network.variables["Y"])
        chosen = question.output(output, label)
        if chosen is None and outputs > 1:
            raise InputError(f"the network has {outputs} outputs; choose one with --output or --class")
        chosen = chosen or 0
        trends = list(dict.fromkeys(question.trend(*each) for each in asked))
        by_copies = partial(_by_copies, space, {**options, "within": budget})
        basis, subject = settings.basis(space.network, budget), question.subject(chosen)
        job = Monotonicity(*basis, space, question.executed, chosen, trends, subject, by_copies)
        return Restated(job, question.with_table)

    return settings.run_alone(prepare, UNSTARTED)


def _by_copies(
    space: InputSpace, options: dict[str, Any], network: Network, output: int, trend: Trend, is_executed: bool
) -> Result:
    """`prove` a trend on two calls of a network. A witness's inputs are those of both calls."""
    from relucid.api.expressions import prove

    place, box = trend.position, space.box
    first: Any = Unknowns((len(box.low),), box, None, tuple(np.flatnonzero(space.is_whole).tolist()))
    own_range = Box(box.low.take(np.array([place])), box.high.take(np.array([place])))
    raised = Unknowns((1,), own_range, None, (0,) if space.is_whole[place] else ())
    second = np.concatenate([first[:place], raised, first[place + 1 :]])
    is_higher = raised[0] >= first[place] + 1 if space.is_whole[place] else raised[0] > first[place]
    given = [is_higher, _within(space.regions, first), _within(space.regions, second)]
    before, after = (np.ravel(network(each))[output] for each in (first, second))
    options = options | {"timeout": None, "on_progress": None} | ({} if is_executed else {"arithmetic": "real"})
    result = prove(trend.sign * (after - before) >= 0, given, **options)
    if result.witness is None:
        return result
    inputs = np.array([result.witness[each] for each in (first, second)])  # type: ignore[index]
    return replace(result, witness=replace(result.witness, inputs=inputs))


def _within(regions: list[Region], x: Any) -> Any:
    """The statement that `x` is in one of the regions, given that it is in the box around them. Balls are left out."""

    def stated(formula: Property) -> Any:
        if isinstance(formula, Comparison):
            left = sum(weight * x[index] for (_, index), weight in formula.terms)
            return left < formula.limit if formula.strict else left <= formula.limit
        assert isinstance(formula, Junction)
        return Combined(formula.needs_all, tuple(as_statement(stated(part)) for part in formula.parts))

    if len(regions) == 1:
        return regions[0].rest is TRUE or stated(regions[0].rest)
    cases = ([x >= each.box.outer[0], x <= each.box.outer[1], stated(each.rest)] for each in regions)
    return Combined(False, tuple(map(as_statement, cases)))


@overload
def lipschitz(
    network: NetworkLike,
    region: RegionLike | Quantity,
    norm: float = ...,
    *,
    output: int | None = ...,
    label: Label | None = ...,
    tolerance: float | None = ...,
    **options: Unpack[SearchOptions],
) -> Bracket: ...


@overload
def lipschitz(
    network: NetworkLike,
    region: RegionLike | Quantity,
    norm: float = ...,
    *,
    output: int | None = ...,
    label: Label | None = ...,
    limit: float,
    **options: Unpack[SearchOptions],
) -> Result: ...


def lipschitz(
    network: NetworkLike,
    region: RegionLike | Quantity,
    norm: float = math.inf,
    *,
    output: int | None = None,
    label: Label | None = None,
    tolerance: float | None = None,
    limit: float | None = None,
    **options: Unpack[SearchOptions],
) -> Bracket | Result:
    """Bracket the largest `|f(a) - f(b)| / |a - b|` for two inputs of a region, with both distances in one norm.

    The witness has `a` and `b` in rows 0 and 1, and attains `lower`. `upper` is proved over the real numbers. In the
    model's own arithmetic, `|f(a) - f(b)|` is at most `upper |a - b|` plus the result's `slack`.

    Args:
        region: As for `monotone`.
        norm: `np.inf`, 2 or 1.
        output, label: As for `monotone`. By default, `f` is the vector of all the outputs.
        tolerance: The bracket's width to stop at; by default, a thousandth of the constant.
        limit: Decide instead whether some pair's quotient is above this, and return a `Result`.
        options: See `SearchOptions`.

    Raises:
        InputError: The input is bad or unsupported.
    """
    settings = Options(**options)
    width = 0.0 if tolerance is None else checked_tolerance(tolerance)
    order = {"inf": math.inf, "2": 2, "1": 1}.get(norm) if isinstance(norm, str) else norm
    if not isinstance(order, numbers.Real) or order not in NORM_NAMES:
        raise InputError(f"the norm is inf, 2 or 1, not {norm!r}")

    if limit is not None:
        limit = float(as_decimal(limit, "the limit", least=0))

    def prepare(budget: Budget) -> Runnable[Bracket]:
        question = _Question.of(network, region, settings, budget)
        space, count = question.space, len(question.space.network.variables["Y"])
        chosen = question.output(output, label)
        outputs = np.arange(count) if chosen is None else np.array([chosen])
        basis = settings.basis(space.network, budget)
        job = Lipschitz(*basis, width, space, question.executed, outputs, float(order), limit)
        return Restated(job, question.with_table)

    bracket = settings.run_alone(prepare, replace(UNSTARTED_BRACKET, lower=0.0))
    return bracket if limit is None else _against_limit(bracket, limit)


def _against_limit(bracket: Bracket, limit: float) -> Result:
    verdict: Verdict = "timed-out" if bracket.verdict == "timed-out" else "unknown"
    opening, witness = "It is not known whether the slope exceeds", None
    if bracket.lower > limit:
        verdict, opening, witness = "sat", "The slope can exceed", bracket.witness
    elif bracket.verdict == "converged" and bracket.upper <= limit:
        verdict, opening = "unsat", "Over the real numbers, the slope never exceeds"
    reason = f"{opening} {in_full(limit)}. {bracket.reason}"
    details = bracket.arithmetic, bracket.rests_on_tolerances
    return Result(verdict, reason, bracket.seconds, witness, *details, bracket.statistics, slack=bracket.slack)
