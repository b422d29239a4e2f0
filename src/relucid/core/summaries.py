"""What many verdicts say, with each sentence said once."""

import re
from collections import Counter
from collections.abc import Iterable

_NUMBER = r"-?[0-9.]+(?:e[+-][0-9]+)?"
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# What differs from one query of a family to the next. The rest of a sentence is kept, whatever it says.
_PARTICULARS = (
    (rf"takes the lead from class (?:-?[0-9]+|{_QUOTED})", "takes the lead from its class"),
    (rf"input within {_NUMBER} ", "input within epsilon "),
    (rf" lead by {_NUMBER}(?=[,:] | over)", " lead by delta"),
    (r" The best bound on the margin is \S+, and a proof needs one above 0\.", ""),
)


def generalised(reason: str) -> str:
    """A verdict's closing sentence, as it holds for any sample, epsilon and delta."""
    for particular, general in _PARTICULARS:
        reason = re.sub(particular, general, reason)
    return reason


def without_reduction(reason: str) -> str:
    """The same for any reduced network."""
    return re.sub(rf"the reduced network \({_QUOTED}\)", "a reduced network", reason)


def tally(answers: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """A line such as "3 unknown: ..." for each different pair of a verdict and its closing sentence."""
    counts = Counter(answers)
    ordered = sorted(counts, key=lambda answer: (answer[0], -counts[answer]))
    return tuple(f"{counts[verdict, reason]} {verdict}: {reason}" for verdict, reason in ordered)
