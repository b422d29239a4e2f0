"""Questions about expressions: `variables`, `prove`, `maximize` and `minimize`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.numbers import DEFAULT_TOLERANCE, checked_tolerance
from relucid.api.options import Options, Restated, Runnable, SearchOptions
from relucid.api.query_regions import regions_of
from relucid.api.verification import UNSTARTED, decision, with_certificate
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Answer, Bracket, Result
from relucid.expressions import functions as functions  # which fills the table of NumPy's functions
from relucid.expressions.arithmetic import as_quantity
from relucid.expressions.assembly import Assembly
from relucid.expressions.logic import as_formula, as_statement, comparisons_in
from relucid.expressions.program import Program
from relucid.expressions.quantity import Combined, Condition, Quantity, Unknowns
from relucid.expressions.witness import NamedWitness
from relucid.formats.files import PathLike
from relucid.graph.network import Network
from relucid.search.brackets.optimum import optimum_for
from relucid.search.solve import Decision, Wording
from relucid.spec.box import Box
from relucid.spec.formula import FALSE, TRUE, Junction, Property, all_of, any_of, as_ends, with_integer_inputs
from relucid.spec.regions import Region, on_integers
from relucid.spec.statement import BracketStatement

_WORDING = Wording(
    "The claim is false: these values of the variables break it",
    "The claim holds for all values of the variables",
    "It is not known whether the claim holds",
)


def variables(
    lower: ArrayLike, upper: ArrayLike, names: Sequence[str] | str | None = None, integer: Iterable[int | str] = ()
) -> Quantity:
    """Variables, each of which takes any value between its two bounds.

    Args:
        lower, upper: Arrays of any shape, which the result has too. One may be a single number, and two give a vector
            of one variable.
        names: One for each variable, in row-major order, or a prefix for their numbers. `x["age"]` picks by name.
        integer: The positions or names of those that take only whole values.
    """
    lows, highs = np.asarray(lower), np.asarray(upper)
    try:
        shape = np.broadcast_shapes(lows.shape, highs.shape) or (1,)
    except ValueError:
        raise InputError(f"the bounds have the shapes {lows.shape} and {highs.shape}, which do not fit") from None
    box = Box(as_ends(lows, shape), as_ends(highs, shape))
    if not (size := len(box.low)):
        raise InputError("there must be at least one variable")
    if isinstance(names, str):
        names = [names] if size == 1 else [f"{names}{place}" for place in range(size)]
    listed = None if names is None else tuple(map(str, names))
    if listed is not None and not len(listed) == len(set(listed)) == size:
        raise InputError(f"{size} variables need {size} different names, not {len(set(listed))}")
    if len(crossed := np.flatnonzero(box.low.exceeds(box.high))):
        raise InputError(
            f"the lower bound of variable {listed[crossed[0]] if listed else crossed[0]} is above its upper"
        )
    chosen = [integer] if isinstance(integer, str | numbers.Integral) else integer
    integers = tuple(sorted({_place_of(each, listed or (), size) for each in chosen}))
    if not on_integers([Region(box, TRUE)], integers):
        raise InputError("an integer variable has no whole number between its bounds")
    return Unknowns(shape, box, listed, integers)


def _place_of(variable: object, names: tuple[str, ...], size: int) -> int:
    if isinstance(variable, str) and variable in names:
        return names.index(variable)
    if isinstance(variable, numbers.Integral) and not isinstance(variable, bool) and -size <= int(variable) < size:
        return int(variable) % size
    raise InputError(f"integer lists positions or names of the variables, and {variable!r} is neither")


def _with_names(job: Runnable[Answer], program: Program) -> Runnable[Answer]:
    def named(answer: Answer) -> Answer:
        return replace(answer, witness=answer.witness and NamedWitness.of(answer.witness, program, answer.arithmetic))

    return Restated(job, named)


def _regions(program: Program, network: Network, conditions: Property, budget: Budget) -> list[Region]:
    """The values of the variables that meet some conditions."""
    formula = all_of([program.limits, conditions])
    return on_integers(regions_of(network, formula, formula, budget), program.integers)


def _in_few_cases(unwanted: Property) -> Property:
    """An equivalent formula that makes fewer regions: the alternatives that name no input are grouped into one."""
    if not isinstance(unwanted, Junction) or unwanted.needs_all:
        return unwanted
    on_inputs, others = list[Property](), list[Property]()
    for part in unwanted.members:
        (on_inputs if any(each.on_inputs for each in part.comparisons()) else others).append(part)
    if not on_inputs or len(others) < 2:
        return unwanted
    return any_of([*on_inputs, Junction(True, (any_of(others),), unwanted.levels + 1)])


def prove(
    claim: Any, given: Any = True, *, certificate: PathLike | None = None, **options: Unpack[SearchOptions]
) -> Result:
    """Prove that a claim holds for all values of its variables, or find values that break it.

    The claim is the *wanted* behaviour: `holds` is True, and the verdict `unsat`, if it is proved. A witness is a
    `NamedWitness`. Networks are judged in their own arithmetic, and the expressions around them over the reals.

    Args:
        claim: A comparison of expressions. For an array or a list of them, all must hold.
        given: Likewise, conditions on the values that count.
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `SearchOptions`.
    """
    settings, assumed = with_certificate(Options(**options), certificate), as_statement(given)
    unwanted = Combined(True, (as_statement(claim),), is_negated=True)

    def prepare(budget: Budget) -> Runnable[Result]:
        program = Program.of([each.gap for each in comparisons_in(Combined(True, (assumed, unwanted)))], budget)
        assembly = Assembly(program)
        conditions = as_formula(assumed, assembly.comparison)
        violation = _in_few_cases(as_formula(unwanted, assembly.comparison))
        formula = with_integer_inputs(all_of([program.limits, conditions, violation]), program.integers)
        network = assembly.network(settings.arithmetic)

        def worded(job: Decision) -> Decision:
            job.wording = _WORDING
            if not job.regions:  # the bounds alone may prove the claim, and then it is not for want of values
                admitted = _regions(program, network, conditions, budget)
                job.regions = [replace(region, rest=FALSE) for region in admitted]
            return job

        ordinary = partial(decision, network, formula, formula, settings, budget, worded)
        if settings.certifier is None:
            return _with_names(ordinary(), program)
        from relucid.api.claims import statement_of

        job = settings.certifier.decision(statement_of(network, formula), _WORDING, ordinary, budget)
        return _with_names(job, program)

    return settings.run_alone(prepare, UNSTARTED)


def maximize(
    objective: Any,
    given: Any = True,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    certificate: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Bracket:
    """Bracket the largest value of an expression. The witness attains `lower`, and `upper` is proved.

    Args:
        objective: An expression with one element.
        given: Conditions on the values that count, as for `prove`.
        tolerance: The bracket's width to stop at.
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `SearchOptions`.
    """
    settings = with_certificate(Options(**options), certificate)
    return _optimum(objective, given, checked_tolerance(tolerance), settings, is_least=False)


def minimize(
    objective: Any,
    given: Any = True,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    certificate: PathLike | None = None,
    **options: Unpack[SearchOptions],
) -> Bracket:
    """Like `maximize`, for the least value. The witness attains `upper`, and `lower` is proved."""
    settings = with_certificate(Options(**options), certificate)
    return _optimum(objective, given, checked_tolerance(tolerance), settings, is_least=True)


def _optimum(objective: Any, given: Any, tolerance: float, settings: Options, is_least: bool) -> Bracket:
    if isinstance(objective, Condition):
        raise InputError("the objective is a number, not a comparison; give that to prove")
    quantity, assumed = as_quantity(objective, "the objective"), as_statement(given)
    if quantity.size != 1:
        raise InputError(f"the objective must be one number, and has {quantity.size}; index it, or take its np.max")
    if quantity.largest_of is not None and not is_least:
        quantity = quantity.largest_of

    def prepare(budget: Budget) -> Runnable[Bracket]:
        program = Program.of([quantity, *(each.gap for each in comparisons_in(assumed))], budget)
        assembly = Assembly(program)
        sign = -1 if is_least else 1
        candidates = [sign * assembly.objective(quantity, position) for position in range(quantity.size)]
        conditions = as_formula(assumed, assembly.comparison)
        network = assembly.network(settings.arithmetic)
        regions = _regions(program, network, conditions, budget)
        job = optimum_for(regions)(*settings.basis(network, budget), tolerance, regions, candidates, is_least)
        region = with_integer_inputs(all_of([program.limits, conditions]), program.integers)
        stated = partial(BracketStatement.of_largest, network, region, candidates, is_least)
        return _with_names(settings.certified_bracket(job, stated), program)

    return settings.run_alone(prepare, UNSTARTED_BRACKET)
