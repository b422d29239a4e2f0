"""The domains by name."""

from dataclasses import dataclass
from typing import Any

from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.options import DOMAINS, DomainName
from relucid.domains.intervals import BacksubDomain, IntervalDomain
from relucid.domains.stars import ExactDomain, JoinDomain, StarDomain, ZonotopeDomain
from relucid.domains.symbolic import RelaxedDomain, SymbolicDomain
from relucid.domains.walk import Domain
from relucid.graph.graph import Graph

_PLAIN: dict[str, type[Domain[Any]]] = {
    "interval": IntervalDomain,
    "symbolic": SymbolicDomain,
    "relaxed": RelaxedDomain,
    "zonotope": ZonotopeDomain,
    "star": StarDomain,
    "exact": ExactDomain,
}


@dataclass(frozen=True)
class DomainChoice:
    name: DomainName = "backsub"
    splits: int = 0  # of the input region
    keep: int = 1  # zonotopes that `zonotope-join` keeps apart
    optimise: bool = False  # the slopes of `backsub`
    cores: int = 1  # that `backsub` may use on a large network

    def __post_init__(self) -> None:
        if self.name not in DOMAINS:
            raise InputError(f"the domain is one of {', '.join(DOMAINS)}, not {self.name!r}")
        if self.splits < 0 or self.keep < 1:
            raise InputError("splits must be at least 0, and keep at least 1")

    @property
    def keeps_forms(self) -> bool:
        """Whether the domain's matrices have a column for each input, so that it pays to leave out the pinned ones."""
        return self.name not in ("interval", "backsub")

    def on(self, graph: Graph, budget: Budget, is_mirrored: bool = False) -> Domain[Any]:
        """`is_mirrored` says that the second half of the graph's last node is the negation of the first."""
        if self.name == "backsub":
            return BacksubDomain(graph, budget, optimise=self.optimise, cores=self.cores, is_mirrored=is_mirrored)
        if self.name == "zonotope-join":
            return JoinDomain(graph, budget, self.keep)
        return _PLAIN[self.name](graph, budget)
