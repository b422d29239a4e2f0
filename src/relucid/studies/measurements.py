"""What `tune` measures on a network, and the limits that it holds those figures to."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from relucid.core.errors import InputError
from relucid.studies.rows import Timing
from relucid.studies.speed_ups import confidence_interval, median_speed_up

LEAST_FOR_A_SHARE = 20  # queries; of fewer, only the counts are reported
_LEAST_GAIN = 1.1  # a smaller speed-up may be noise
_ROUNDING = 1e-9  # of a percentage


@dataclass(frozen=True)
class Measurement:
    """A network on one part of the data. `accuracy` is in percent, and a share is None if the queries are too few."""

    accuracy: float
    timings: tuple[Timing, ...] = field(default=(), repr=False)

    @property
    def costs(self) -> list[float]:
        """The seconds of each query. One that is not decided counts as the limit."""
        return [timing.cost for timing in self.timings]

    @property
    def seconds(self) -> float:
        return fmean(self.costs)

    @property
    def median_seconds(self) -> float:
        return median(self.costs)

    @property
    def counts(self) -> dict[str, int]:
        """How many queries are certified, attacked and undecided."""
        verdicts = [timing.verdict for timing in self.timings]
        certified, attacked = verdicts.count("unsat"), verdicts.count("sat")
        return {"certified": certified, "attacked": attacked, "undecided": len(verdicts) - certified - attacked}

    def _share(self, outcome: str) -> float | None:
        return self.counts[outcome] / len(self.timings) if len(self.timings) >= LEAST_FOR_A_SHARE else None

    @property
    def certified(self) -> float | None:
        return self._share("certified")

    @property
    def attacked(self) -> float | None:
        return self._share("attacked")

    @property
    def undecided(self) -> float | None:
        return self._share("undecided")

    def in_words(self, outcome: str) -> str:
        share = self._share(outcome)
        return f"{self.counts[outcome]} of {len(self.timings)}" if share is None else f"{share:.1%}"

    @property
    def seconds_per_proof(self) -> float:
        """What ranks candidates, so that one which is merely easy to attack gains nothing."""
        return sum(self.costs) / max(self.counts["certified"], 1)

    def beats(self, other: Measurement) -> bool:
        shared = HeadToHead.on_shared_queries(other, self)
        return shared.reduced.seconds_per_proof < shared.original.seconds_per_proof


@dataclass(frozen=True)
class HeadToHead:
    """The same samples and queries on two networks."""

    original: Measurement
    reduced: Measurement

    @staticmethod
    def on_shared_queries(original: Measurement, reduced: Measurement) -> HeadToHead:
        count = min(len(original.timings), len(reduced.timings))
        return HeadToHead(*(replace(each, timings=each.timings[:count]) for each in (original, reduced)))

    @property
    def queries(self) -> int:
        return len(self.original.timings)

    @property
    def speed_up(self) -> float:
        """The speed-up of all the queries together."""
        return self.original.seconds / self.reduced.seconds

    @property
    def interval(self) -> tuple[float, float] | None:
        return confidence_interval(self.original.costs, self.reduced.costs)

    @property
    def median_speed_up(self) -> float:
        return median_speed_up(self.original.costs, self.reduced.costs)

    @property
    def fair_speed_up(self) -> float:
        """Without the time that is saved only because more queries have a counterexample."""
        rise = (self.reduced.counts["attacked"] - self.original.counts["attacked"]) / self.queries
        if rise <= 0:
            return self.speed_up
        pairs = zip(self.original.timings, self.reduced.timings, strict=True)
        saved = fmean(old.cost - new.cost for old, new in pairs if new.verdict == "sat" and old.verdict != "sat")
        return self.original.seconds / (self.reduced.seconds + rise * max(saved, 0))


@dataclass(frozen=True)
class TuningLimits:
    """The losses are in percentage points."""

    accuracy_loss: float
    certified_loss: float
    size: float = math.inf  # of the file, in bytes
    latency: float = math.inf  # as a multiple of the original's
    bits: int | None = None  # that the weights and activations must be quantized to

    def __post_init__(self) -> None:
        if not (0 <= self.accuracy_loss <= 100 and 0 <= self.certified_loss <= 100):
            raise InputError("a loss is in percentage points, from 0 to 100")
        if not (self.size > 0 and self.latency > 0):
            raise InputError("a limit on the size or the latency must be above 0")

    def keeps_accuracy(self, before: float, after: float, share: float = 1.0) -> bool:
        """Whether at most this share of the allowed loss is used."""
        return before - after <= share * self.accuracy_loss + _ROUNDING

    def keeps_certified(self, comparison: HeadToHead, more_before: int = 0) -> bool:
        """Whether few enough proofs are lost, had the original so many more."""
        lost = comparison.original.counts["certified"] + more_before - comparison.reduced.counts["certified"]
        return 100 * lost / comparison.queries <= self.certified_loss + _ROUNDING

    def objection(self, comparison: HeadToHead, must_be_quicker: bool) -> str | None:
        if not self.keeps_certified(comparison):
            return "its certified share falls"
        if must_be_quicker and comparison.speed_up < _LEAST_GAIN:
            return "it is not clearly quicker"
        if must_be_quicker and comparison.fair_speed_up < _LEAST_GAIN:
            return "it is quick only because it is easier to attack"
        return None
