"""What `robust` and `radius` ask of a network, for any one input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from relucid.api.changes import Changes, checked_change
from relucid.api.inputs import Reading
from relucid.api.noise import Defence, Noise, Robustness, SteadyOutputs
from relucid.api.options import Options, Restated, Runnable
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Answer, Bracket, Result
from relucid.formats.samples import Samples
from relucid.graph.network import Network
from relucid.search.brackets import SafeRadius
from relucid.spec.formula import Number
from relucid.spec.statement import BracketStatement
from relucid.spec.surroundings import Surroundings


@dataclass(frozen=True, eq=False)
class Inquiry:
    network: Network
    as_read: Network  # a certificate speaks of this one; the other may have tables for categories
    reading: Reading  # with the features, if there are any
    around: Surroundings  # of an input that is still to be filled in
    epsilon: Number | None
    target: int | None  # the position of a class's score
    limit: Fraction | None  # on each output's change; with None, the class must stay

    @staticmethod
    def of(network: Network, changes: Changes, noise: Noise, reading: Reading, epsilon: Number | None) -> Inquiry:
        as_read, limit = network, checked_change(changes.max_change, network)
        if limit is not None and noise.target is not None:
            raise InputError("--max-change is about the outputs, so it goes with no --target")
        if changes.features is not None:
            from relucid.api.features import features_for
            from relucid.spec.rows import on_valid_rows

            features = features_for(changes.features, network)
            network, reading = on_valid_rows(network, features), replace(reading, features=features)
        around, target = changes.around(network, noise, reading, epsilon), noise.target_in(network)
        return Inquiry(network, as_read, reading, around, epsilon, target, limit)

    def about(self, samples: Samples, index: int, label: int | None) -> Robustness:
        if self.limit is None:
            return Defence.of(self.network, self.around, samples, index, label, self.target)
        return SteadyOutputs.of(self.network, self.around, samples, index, self.limit)

    def decision(self, question: Robustness, options: Options, budget: Budget) -> Runnable[Result]:
        job = question.decision(self.network, self.epsilon, options, budget)
        certified = options.certified(job, lambda: question.statement(self.as_read, question.size_for(self.epsilon)))
        return Restated(certified, partial(self._explained, question))

    def bracket(self, question: Robustness, options: Options, budget: Budget, tolerance: float) -> Runnable[Bracket]:
        around = question.neighbourhood
        basis = options.basis(around.in_front_of(self.network), budget)
        job = SafeRadius(*basis, tolerance, around, question.unwanted, question.change)
        within = partial(question.statement, self.as_read)
        certified = options.certified_bracket(
            job, lambda: BracketStatement(within, within, proves_upper=False, least=0.0)
        )
        return Restated(certified, partial(self._explained, question))

    def _explained(self, question: Robustness, answer: Answer) -> Answer:
        if answer.witness is None:
            return answer
        witness = question.neighbourhood.explained(answer.witness)
        answer = replace(answer, witness=witness, reason=answer.reason + _in_words(witness.changes))
        if self.reading.features is None:
            return answer
        from relucid.api.features import with_table

        return with_table(answer, self.reading.features, self.network, question.original)


def _in_words(changes: dict[str, float]) -> str:
    """A sentence on a picture's changes, if it has any."""
    parts = [f"{name} {100 * changes[name]:+.4g}%" for name in ("brightness", "contrast") if name in changes]
    if "patch_row" in changes:
        parts.append(f"the patch's top left pixel in row {changes['patch_row']} and column {changes['patch_column']}")
    return f" The witness has {', '.join(parts)}." if parts else ""
