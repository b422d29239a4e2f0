"""Agreement of two networks around each sample of a data set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Unpack

from relucid.api.classifier import as_classifier, with_normalised_witness
from relucid.api.comparison import Agreement, NetworkPair
from relucid.api.datasets import DatasetReport, PosedSample, SampleVerdict, decide_samples, first_indices
from relucid.api.inputs import InputLike
from relucid.api.loading import NetworkLike, is_one_file, origin
from relucid.api.noise import Noise, NoiseOptions, centre_of, radius_of
from relucid.api.options import Options
from relucid.core.budget import Budget
from relucid.core.errors import InputError, located
from relucid.core.result import Result
from relucid.search.solve import Decision
from relucid.spec.classifier import Neighbourhood
from relucid.spec.formula import TRUE, Number


@dataclass(frozen=True)
class SampleAgreement(SampleVerdict):
    """One sample of an `AgreementReport`.

    Attributes:
        index: Its position in the data set.
        differs: Whether the networks disagree on the sample itself.
        result: The `Result` of its query.
    """

    index: int
    differs: bool
    result: Result


class AgreementReport(DatasetReport[SampleAgreement]):
    """What `compare_dataset` found. The shares `certified`, `attacked` and `undecided` add up to 1.

    The networks provably agree around a certified sample, and an attacked one has a witness that they do not.

    Attributes:
        samples: A `SampleAgreement` for each sample.
        seconds, arithmetic: As in a `Result`.
    """

    @property
    def differing(self) -> float:
        """The share on which they disagree with no noise at all."""
        return sum(sample.differs for sample in self.samples) / len(self.samples)


def _decision(
    pair: NetworkPair,
    agreement: Agreement,
    around: Neighbourhood,
    radius: Fraction,
    sample: PosedSample[SampleAgreement],
    options: Options,
    budget: Budget,
) -> Decision:
    region = replace(around, centre=centre_of(pair.joined, around, sample.alone, 0)).region(radius, TRUE)
    return agreement.decision(pair, [region], f"within {float(radius):g}", options, budget)


def compare_dataset(
    first: NetworkLike,
    second: NetworkLike,
    data: InputLike,
    epsilon: Number,
    tolerance: Number | None = None,
    *,
    top_class: bool = False,
    lowest_wins: bool = False,
    limit: int | None = None,
    on_sample: Callable[[SampleAgreement, int], None] | None = None,
    **options: Unpack[NoiseOptions],
) -> AgreementReport:
    """Run `compare` within `epsilon` of every sample, for 60 seconds each unless `timeout` says otherwise.

    Give either a `tolerance` or `top_class`, as for `compare`. The other arguments are those of `robust_dataset`, but
    the data's labels are not read, and there is no `target`.
    """
    noise, reading, settings = Noise.split(options)
    if top_class == (tolerance is not None):
        raise InputError("over a data set, give either --tolerance or --top-class")
    if noise.target is not None:
        raise InputError("a target class does not go with a comparison")
    agreement, radius = Agreement.of(tolerance, top_class, lowest_wins), radius_of(epsilon)
    sources = [first] if is_one_file(first, second) else [first, second]
    pair = NetworkPair.of([as_classifier(source, data, reading, settings, Budget()) for source in sources])
    joined, original = pair.joined, pair.members[0]
    around, samples = noise.around(original, reading), reading.inputs(data, original, noise.value_range)

    def sample(index: int) -> PosedSample[SampleAgreement]:
        with origin(data), located(f"sample {index}"):
            outputs = joined.run(centre_of(joined, around, samples, index)).reshape(joined.output_shape)
        answered = partial(SampleAgreement, index, agreement.is_broken_by(outputs))
        return PosedSample(samples.take(slice(index, index + 1)), answered)

    # Looking at every sample first means that a bad one is refused at once.
    posed = list(map(sample, first_indices(samples, limit)))
    pose = partial(_decision, pair, agreement, around, radius)
    restated = partial(with_normalised_witness, reading=reading, network=original)
    return AgreementReport(*decide_samples(pose, posed, around, restated, on_sample, settings), joined.arithmetic)
