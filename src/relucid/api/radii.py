"""The safe radius of each sample of a data set."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, Unpack

from numpy.typing import ArrayLike

from relucid.api.changes import Changes, RobustOptions
from relucid.api.classifier import UNSTARTED_BRACKET
from relucid.api.datasets import over_samples
from relucid.api.inputs import InputLike
from relucid.api.inquiry import Inquiry
from relucid.api.loading import NetworkLike
from relucid.api.numbers import DEFAULT_TOLERANCE, checked_tolerance
from relucid.core.result import Bracket, BracketVerdict, Result, no_truth_value
from relucid.spec.classes import Label
from relucid.spec.formula import Number


@dataclass(frozen=True)
class SampleRadius:
    """One sample of a `RadiusReport`.

    Attributes:
        index, label, predicted: As in a `SampleResult`.
        result: The `Bracket` on its safe radius.
    """

    index: int
    label: Label | None
    predicted: Label | None
    result: Bracket


@dataclass(frozen=True)
class RadiusReport:
    """What `radius_dataset` found.

    Attributes:
        samples: A `SampleRadius` for each sample.
        seconds, arithmetic: As in a `Result`.
    """

    samples: tuple[SampleRadius, ...]
    seconds: float
    arithmetic: str

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".lower or .upper")

    @property
    def lower(self) -> float:
        """The median of the safe radii is at least this."""
        return statistics.median(sample.result.lower for sample in self.samples)

    @property
    def upper(self) -> float:
        """The median of the safe radii is at most this."""
        return statistics.median(sample.result.upper for sample in self.samples)


def _sample(index: int, label: Label | None, predicted: Label | None, answer: Result | Bracket) -> SampleRadius:
    """A Result stands for a search that never began, or whose worker was lost."""
    if isinstance(answer, Result):
        verdict: BracketVerdict = "timed-out" if answer.verdict == "timed-out" else "unknown"
        answer = replace(UNSTARTED_BRACKET, verdict=verdict, reason=answer.reason, lower=0.0)
    return SampleRadius(index, label, predicted, answer)


def radius_dataset(
    network: NetworkLike,
    data: InputLike,
    *,
    epsilon: Number | None = None,
    labels: ArrayLike | None = None,
    limit: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    on_sample: Callable[[SampleRadius, int], None] | None = None,
    **options: Unpack[RobustOptions],
) -> RadiusReport:
    """Run `radius` on every sample. The other arguments are those of `robust_dataset`."""
    job_of = partial(Inquiry.bracket, tolerance=checked_tolerance(tolerance))
    epsilon = Changes.split(options)[0].unit_of_radius(epsilon)
    return RadiusReport(*over_samples(network, data, epsilon, labels, limit, on_sample, options, job_of, _sample))
