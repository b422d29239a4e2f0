"""`check`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

import relucid
from relucid.cli import expectations, output
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import FROM_START, AddCommand, Stated, add_query, networks_of, say, seconds, time_left
from relucid.core.errors import InputError
from relucid.core.options import ARITHMETICS
from relucid.core.text import text_down, text_up

_QUESTIONS = ("verify", "robust", "radius", "reach", "compare", "maximize", "minimize", "fair")


def _run(options: Namespace, name: str, *question: object, **more: object) -> None:
    """`question` and `more` are the arguments of `relucid.check`, and `name` is the test's in a report."""
    run: Callable[..., relucid.Check] = relucid.check  # importing it takes time, which the limit includes
    with ProgressBar() as bar:
        result = run(
            options.certificate,
            *question,
            **more,
            arithmetic=options.arithmetic,
            timeout=time_left(options),
            threads=options.threads,
            on_progress=bar.show_search,
        )
    claimed, fields = result.verdict, asdict(result)
    if result.lower is not None and result.upper is not None:
        claimed = f"{text_down(result.lower)} to {text_up(result.upper)}"
        fields |= {"lower": output.finite(result.lower), "upper": output.finite(result.upper)}
    if "expect" in options:
        expectations.judge(options, [(name, result if result.holds else replace(result, verdict="invalid"))])
    with suppress(BrokenPipeError):  # the exit status must not depend on the reader
        if options.json:
            output.print_json({"format_version": output.JSON_VERSION} | fields)
        else:
            print(f"valid: {claimed}, {result.arithmetic}" if result.holds else "invalid", flush=True)
        say(result.reason)
    if not result.holds:
        raise SystemExit(1)


def check(options: Namespace) -> None:
    expectations.begin(options, options.certificate, networks_of(options), options.query)
    _run(options, options.query, networks_of(options), options.query)


def check_instead(options: Namespace, certificate: str) -> None:
    """Change the options of another command, so that its question is not searched but checked against a certificate."""
    command = options.command
    if command.__name__ not in _QUESTIONS:
        raise InputError(f"{command.__name__} has no certificates; they are for {', '.join(_QUESTIONS)}")

    def check(options: Namespace) -> None:
        try:
            command(options)
        except Stated as stated:
            function, arguments, more = stated.args
            _run(options, certificate, function, *arguments, **more, memory=options.memory)

    options.command, options.certificate, options.is_checking = check, certificate, True


def declare(add: AddCommand) -> None:
    parser = add(check, "check a certificate; exit 0 only if it holds")
    parser.epilog = (
        "For a certificate of another command than verify, give that command and its arguments in place of QUERY, as in"
        " 'relucid check CERTIFICATE robust MODEL --input FILE --epsilon E'."
    )
    parser.add_argument("certificate", metavar="CERTIFICATE", help="the file that --certificate wrote")
    add_query(parser)
    parser.add_argument("--arithmetic", choices=ARITHMETICS, help="the one that it must hold in (default: the query's)")
    parser.add_argument("--timeout", type=seconds, metavar="S", help=FROM_START)
    parser.add_argument("--threads", type=int, metavar="N", help="the most cores to use (default: all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    expectations.add_expectations(parser)
