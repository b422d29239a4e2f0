"""What the commands share: options, running a search, and reporting its answer."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import relucid
from relucid.cli import expectations, output
from relucid.cli.progress import ProgressBar
from relucid.core.errors import InputError, quoted
from relucid.core.options import ARITHMETICS, ENGINES

T = TypeVar("T")
# Adds the command that is named after the function, with a one-line summary.
AddCommand: TypeAlias = Callable[[Callable[[Namespace], None], str], argparse.ArgumentParser]

FROM_START = "give up this many seconds after the start of the process"
FEATURES_HELP = "a .toml file with each input's name, kind and range"
_MOST_VALUES_ON_A_TERMINAL = 40
_MEGABYTES_IN = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


def seconds(text: str) -> float:
    if not 0 <= float(text) <= math.inf:
        raise ValueError(text)
    return float(text)


def distance(text: str) -> float:
    """A number, or a quotient such as 2/255. That is the float that Python gives for `2 / 255`."""
    numerator, slash, denominator = text.partition("/")
    if slash and not float(denominator) > 0:
        raise ValueError(text)
    return float(numerator) / float(denominator) if slash else float(text)


def megabytes(text: str) -> float:
    """A plain number is in megabytes."""
    number = text.upper().removesuffix("B").removesuffix("I")
    for unit, size in _MEGABYTES_IN.items():
        if number.endswith(unit):
            return float(number.removesuffix(unit)) * size
    return float(number)


def add_search_options(parser: argparse.ArgumentParser, timeout_help: str = FROM_START, engines: bool = True) -> None:
    group = parser.add_argument_group("search")
    group.add_argument("--timeout", type=seconds, metavar="S", help=timeout_help)
    if engines:
        group.add_argument("--engine", choices=ENGINES, default="auto", help="how to search (default: auto)")
        group.add_argument("--no-attack", dest="attack", action="store_false", help="do not run the gradient attack")
        group.add_argument(
            "--device", default="cpu", help="where bounds are computed: cpu (the default), cuda or cuda:N"
        )
        group.add_argument("--scheduler", metavar="ADDRESS", help="use a Dask cluster, such as tcp://HOST:8786")
    group.add_argument("--memory", type=megabytes, metavar="SIZE", help="working memory, such as 500M or 4G")
    group.add_argument("--threads", type=int, metavar="N", help="the most cores to use (default: all)")
    group.add_argument("--arithmetic", choices=ARITHMETICS, help="whether a proof also covers floating-point execution")
    group.add_argument("--json", action="store_true", help="print one JSON object")


def add_certificate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--certificate", metavar="FILE", help="write the proof or the witness, for check")


def add_query(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="a .vnnlib or .rlv file, which may be gzipped")
    parser.add_argument(
        "--network",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="the ONNX model; one for each network that a VNN-LIB 2.0 query declares",
    )


def add_optional_query(parser: argparse.ArgumentParser, alternative: str) -> None:
    """A query whose input region counts, unless the option `alternative` is given."""
    query_help = f"without {alternative}: a .vnnlib or .rlv file, of which only the input region counts"
    # With nargs="?", argparse would take it for missing if an option comes before it.
    parser.add_argument("query", metavar="QUERY", help=query_help).required = False


def add_region(parser: argparse.ArgumentParser) -> None:
    """Where a question about a model is asked: a query's input region or a features file. `region_of` gives it."""
    add_optional_query(parser, "--features")
    parser.add_argument("--features", metavar="FILE", help=FEATURES_HELP)


def region_of(options: Namespace) -> str | relucid.Features:
    if (options.query is None) == (options.features is None):
        raise InputError("give either a QUERY or --features")
    return options.query or relucid.load_features(options.features)


def list_of(kind: Callable[[str], T], metavar: str) -> dict[str, Any]:
    """The arguments of `add_argument` for a list whose values are separated by commas or spaces. `lists` reads it."""

    def values(text: str) -> list[T]:
        return [kind(part.strip()) for part in text.split(",") if part.strip()]

    return {"type": values, "nargs": "+", "action": "extend", "metavar": metavar}


def lists(options: Namespace, *names: str) -> dict[str, list[Any]]:
    """The options of these names that were declared with `list_of` and given, each as one list."""
    return {name: [each for part in parts for each in part] for name, parts in given(options, *names).items()}


def say(message: str) -> None:
    print(message, file=sys.stderr)


def show(result: T, options: Namespace, as_json: Callable[[T], object], as_text: Callable[[T], str]) -> None:
    if options.json:
        output.print_json(as_json(result))
    else:
        print(as_text(result), flush=True)


def announce_compiling() -> None:
    say("Compiling the search kernels, once. If a time limit cuts that short, run `relucid warmup`.")


def search_options(options: Namespace) -> dict[str, Any]:
    if options.scheduler is not None:
        import logging

        logging.disable()  # Dask logs a traceback for each lost connection, which we report in a line
    named = {
        name: getattr(options, name)
        for name in ("timeout", "engine", "attack", "threads", "arithmetic", "memory", "device", "scheduler")
    }
    return named | {"on_compile": announce_compiling}


def time_left(options: Namespace) -> float | None:
    return None if options.timeout is None else options.timeout - (time.monotonic() - options.started)


class Stated(Exception):
    """Ends a command that `check` has run only to learn its question: a function, its arguments and its options."""


def run_search(function: Callable[..., T], options: Namespace, *arguments: object, **more: object) -> T:
    """One query, with a progress bar and with the time limit counted from the start of the process."""
    if options.is_checking:
        raise Stated(function, arguments, more)
    if options.certificate is not None:
        more["certificate"] = options.certificate
    with ProgressBar("preparing the search") as bar:
        return function(
            *arguments,
            **search_options(options) | more | {"timeout": time_left(options), "on_progress": bar.show_search},
        )


def report_answer(answer: relucid.Result | relucid.Bracket, options: Namespace, may_shorten: bool = True) -> None:
    witness = answer.witness
    is_long = witness is not None and witness.table is None and witness.inputs.size > _MOST_VALUES_ON_A_TERMINAL
    is_shortened = may_shorten and is_long and sys.stdout.isatty() and not options.json
    folder = getattr(options, "serialise_assignments", None)
    with_witness = not is_shortened and folder is None
    show(answer, options, output.as_json, lambda answer: output.as_text(answer, with_witness))
    say(answer.reason)
    if answer.witness and folder is not None:
        say(f"The witness is in {folder}.")
    elif answer.witness and getattr(options, "picture", None):
        say(f"The witness is drawn in {options.picture}.")
    elif is_shortened:
        say("To see the witness, add --picture FILE or --json, or send the output to a file.")
    # A pipe exists either way, and a bracket that has not converged may have a certificate.
    is_decided = answer.verdict in ("sat", "unsat", "converged")
    if options.certificate is not None and (is_decided or os.path.isfile(options.certificate)):
        say(f"The certificate is in {options.certificate}.")


def ask_about_region(
    function: Callable[..., relucid.Result | relucid.Bracket], options: Namespace, **question: object
) -> None:
    """Run a command that has a model, `add_region`'s options and `--expect`, and report its answer."""
    expectations.begin(options, options.model, options.query, options.features)
    answer = run_search(function, options, options.model, region_of(options), **question)
    expectations.judge(options, [(f"{options.model} {options.query or options.features}", answer)])
    report_answer(answer, options, may_shorten=False)


def networks_of(options: Namespace) -> str | dict[str, str] | None:
    named = {}
    for text in options.network:
        name, separator, path = text.partition("=")
        is_named = bool(separator and name) and not os.path.dirname(name) and not os.path.exists(text)
        if not is_named:  # a path may hold "=" too
            if len(options.network) > 1:
                raise InputError("only a VNN-LIB 2.0 query takes more than one --network, and then each as NAME=FILE")
            return text
        if name in named:
            raise InputError(f"--network gives {quoted(name)} twice")
        named[name] = path
    return named or None


def given(options: object, *names: str) -> dict[str, Any]:
    """The attributes of these names that are not None, so that a function's own defaults stand for the others."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}
