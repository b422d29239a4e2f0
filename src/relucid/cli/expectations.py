"""`--expect`, `--min-certified` and `--junit`: what makes a command a check that can fail.

`options.unmet` says why the check has not passed. It is set before the work and cleared only by `judge`, so a command
that ends early, as when its output is closed, does not pass.
"""

from __future__ import annotations

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Protocol

from relucid.core.errors import InputError


class Answer(Protocol):
    @property
    def verdict(self) -> str: ...

    @property
    def seconds(self) -> float: ...

    @property
    def reason(self) -> str: ...


def share(text: str) -> Decimal:
    """A decimal, so that 7 of 100 samples meet 0.07."""
    with suppress(ArithmeticError):
        number = Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= number <= 1:
            return number
    raise ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.95 or 95%")


def add_expectations(parser: ArgumentParser, over_data: bool = False) -> None:
    group = parser.add_argument_group("checks")
    group.add_argument("--expect", choices=("sat", "unsat"), help="exit with status 3 on any other verdict")
    if over_data:
        share_help = "exit with status 3 if a smaller share of --data is certified"
        group.add_argument("--min-certified", type=share, metavar="SHARE", help=share_help)
    group.add_argument("--junit", metavar="FILE", help="write a JUnit report, with a test for each verdict")
    parser.set_defaults(min_certified=None)


def begin(options: Namespace, *inputs: object) -> None:
    """Refuse a report that could not be written, before the work. `inputs` are the files that it must leave alone."""
    if options.expect is not None or options.min_certified is not None:
        options.unmet = "the command ended before its verdict"
    if options.junit is None:
        return
    from relucid.formats.outputs import check_not_an_input

    check_not_an_input(options.junit, inputs)
    if os.path.isdir(options.junit) or not os.path.isdir(os.path.dirname(options.junit) or "."):
        raise InputError(f"{options.junit}: the report (--junit) is a file, in a folder that exists")
    for name in ("out", "certificate", "picture", "plot"):
        other = getattr(options, name, None)
        if other is not None and os.path.realpath(other) == os.path.realpath(options.junit):
            raise InputError(f"--junit and --{name} name the same file")


def refuse(options: Namespace, cause: str) -> None:
    """Refuse `--expect` and `--junit`, for a form of a command that gives no verdict."""
    if options.expect is not None or options.junit is not None:
        raise InputError(f"--expect and --junit need a verdict of sat or unsat, {cause}")


def judge(options: Namespace, answers: Sequence[tuple[str, Answer]], more_inputs: Iterable[object] = ()) -> None:
    """Settle the check and write the report. Each answer comes with the name of its query."""
    verdicts, unmet = Counter(answer.verdict for _, answer in answers), []
    if options.expect is not None and verdicts[options.expect] < len(answers):
        others = [f"{count} {verdict}" for verdict, count in sorted(verdicts.items()) if verdict != options.expect]
        found = answers[0][1].verdict if len(answers) == 1 else f"{', '.join(others)} among {len(answers)}"
        unmet.append(f"expected {options.expect}, and got {found}")
    if options.min_certified is not None and verdicts["unsat"] < options.min_certified * len(answers):
        unmet.append(
            f"{verdicts['unsat']} of {len(answers)} samples are certified, a share below {options.min_certified}"
        )
    if options.junit is not None:
        _write_report(options, answers, more_inputs)
    options.unmet = "; ".join(unmet)


def _write_report(options: Namespace, answers: Sequence[tuple[str, Answer]], inputs: Iterable[object]) -> None:
    from relucid.formats.junit import Case, junit_report
    from relucid.formats.outputs import check_not_an_input, write_whole

    check_not_an_input(options.junit, inputs)
    cases = [Case(name, answer.verdict, answer.seconds, answer.reason) for name, answer in answers]
    properties = {} if options.min_certified is None else {"min-certified": str(options.min_certified)}
    suite = f"relucid.{options.command.__name__}"
    write_whole(options.junit, junit_report(suite, cases, options.expect or "unsat", properties))
