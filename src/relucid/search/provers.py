"""The searches that can prove a region. Each imports its engine late, so that a query pays only for those that run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relucid.graph.graph import product_of
from relucid.graph.switches import Switch
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.spec.formula import all_of
from relucid.spec.regions import Region

if TYPE_CHECKING:
    from relucid.domains.choice import DomainChoice
    from relucid.search.transformers import TransformerSearch


def by_domain(context: Context, choice: DomainChoice) -> Search:
    from relucid.domains.inputs import InputSet
    from relucid.search.ranges import Bisector

    problem = context.problem
    linear = [problem.comparisons[margin] for margin in problem.goal.margins]
    inputs = InputSet.of_region(Region(problem.box, all_of(linear), None))
    return Bisector(inputs.feeding(problem.graph), choice, context.budget, problem.goal).refuting(inputs.predicate, [])


def by_branching(context: Context) -> Search:
    """The `branch` engine, whose modules are imported only for a query that bounds alone do not settle."""

    def search() -> Search:
        from relucid.search.branch.engine import in_rounds

        yield from in_rounds(context)

    return unless_bounds_refute(context, search())


def by_bisection(context: Context) -> Search:
    graph = context.problem.graph
    is_beyond_the_kernel = graph.has_coupled or (context.ladder.is_large and not graph.has_steps)
    if is_beyond_the_kernel and not context.problem.decoding:
        yield from by_halving(context)
    elif graph.has_steps:
        yield from by_steps(context)
    else:
        from relucid.search.bisect.engine import bisect

        yield from bisect(context)


def by_halving(context: Context) -> Search:
    from relucid.search.bisect.halving import Halving

    yield from Halving(context).search()


def in_batches(context: Context) -> Search:
    from relucid.search.boxes.few_inputs import halved_in_batches

    yield from halved_in_batches(context)


def transformer_search(context: Context) -> TransformerSearch | None:
    """None unless the graph has attention or a normalisation, and suits the search for those."""
    if context.problem.ball or not any(map(product_of, context.problem.graph.nodes)):
        return None
    from relucid.search.transformers import TransformerSearch

    search = TransformerSearch(context)
    return search if search.suits_its_problem else None


def by_steps(context: Context) -> Search:
    from relucid.search.quantized.cells import cell_search
    from relucid.search.quantized.codes import grid_search

    return grid_search(context) if context.problem.decoding else cell_search(context)


def by_clauses(context: Context, switches: list[Switch], otherwise: Search) -> Search:
    from relucid.search.planet.booleans import unless_clauses_refute

    yield from unless_clauses_refute(context, switches, otherwise)
