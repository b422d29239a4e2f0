"""A question as it was asked, in the plain terms that a certificate can speak of."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TypeAlias

from relucid.graph.network import Network
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.formula import Expression, Property, any_of, with_integer_inputs
from relucid.spec.regions import Region

# It gives statements such that, if none of them has a witness, the one that they replace has none.
Way: TypeAlias = "Callable[[], Iterable[Statement]]"

MEMBERS = "members"  # the way to the members of a union, which may be very many
EXECUTIONS = "executions"
BOUNDED = "bounded"  # the way from a statement with unbounded inputs to statements that have none


@dataclass(frozen=True, eq=False)
class Statement:
    """Some input of `network`, in `box` and in `ball` where they are given, makes `formula` hold.

    A certificate shows it with a witness. It refutes it with a proof, or by refuting all that one of its ways gives.
    The names of the ways, and the order of what they give, are a part of the certificate's format.
    """

    network: Network  # in the arithmetic that is asked for
    formula: Property
    box: Box | None = None
    ball: Ball | None = None
    asks_for_the_winner: bool = False  # as for a `Region`
    own_ways: Mapping[str, Way] = field(default_factory=dict)
    unlikely_ways: Container[str] = ()  # the writer tries the others
    # For a union, which the fields above only enclose: its members that may hold a point.
    members_at: Callable[[Sequence[Fraction]], Iterable[Statement]] | None = None
    has_own_graph: bool = True  # or else each member has another, and the union can have no proof of its own
    source: object = None  # where the formula came from, for messages

    @staticmethod
    def of_region(network: Network, region: Region) -> Statement:
        formula = with_integer_inputs(region.rest, region.integers)
        whole = Statement(network, formula, region.box, region.ball, region.asks_for_the_winner)
        if (cover := region.cover) is None:
            return whole

        def members() -> list[Statement]:
            return [Statement.of_region(network, part) for part in cover.parts()]

        return replace(whole, own_ways={MEMBERS: members}, members_at=lambda _: members())

    @property
    def ways(self) -> Mapping[str, Way]:
        if self.network.optimised is None:
            return self.own_ways
        graphs = [replace(each, optimised=None, is_one_of_two=True) for each in reversed(self.network.executions)]
        return {**self.own_ways, EXECUTIONS: lambda: [replace(self, network=each, own_ways={}) for each in graphs]}

    @property
    def can_have_a_proof(self) -> bool:
        """Whether its graph covers all that is asked for."""
        return self.has_own_graph and self.network.optimised is None and not self.network.uncovered

    def around(self, point: Sequence[Fraction]) -> Iterator[Statement]:
        """The statements that a witness at this point may be shown for. They are no unions."""
        if self.members_at is None:
            yield self
        elif len(point) == self.network.graph.input_size:
            for member in self.members_at(point):
                if member.box is None or all(map(member.box.contains, range(len(point)), point)):
                    yield from member.around(point)


@dataclass(frozen=True)
class BracketStatement:
    """A question about a number. One end of its bracket has a witness, and the other a proof."""

    reached: Callable[[Fraction], Statement]  # a witness of it shows this end
    passed: Callable[[Fraction], Statement]  # refuting it proves this end
    proves_upper: bool
    least: float = -math.inf  # the lower end that needs no certificate

    @staticmethod
    def of_largest(
        network: Network, region: Property, candidates: Sequence[Expression], is_negated: bool = False
    ) -> BracketStatement:
        """The largest value that any of the candidates has in a region, or minus that."""
        sign = -1 if is_negated else 1

        def reached(end: Fraction) -> Statement:
            return Statement(network, region & any_of(each >= sign * end for each in candidates))

        def passed(end: Fraction) -> Statement:
            return Statement(network, region & any_of(each > sign * end for each in candidates))

        return BracketStatement(reached, passed, proves_upper=not is_negated)

    @property
    def witnessed_end(self) -> str:
        return "lower" if self.proves_upper else "upper"

    @property
    def proved_end(self) -> str:
        return "upper" if self.proves_upper else "lower"

    def filled(self, ends: Mapping[str, float]) -> tuple[float, float]:
        """The lower and the upper end of a bracket in which only these are certified."""
        return ends.get("lower", self.least), ends.get("upper", math.inf)
