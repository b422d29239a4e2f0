"""`monotone` and `lipschitz`."""

from argparse import ArgumentParser, Namespace

import relucid
from relucid.cli import expectations
from relucid.cli.data import class_name
from relucid.cli.shared import (
    AddCommand,
    add_region,
    add_search_options,
    ask_about_region,
    given,
    list_of,
    lists,
)


def _number_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def monotone(options: Namespace) -> None:
    trends = lists(options, "increasing", "decreasing")
    ask_about_region(relucid.monotone, options, **trends, **given(options, "output", "label"))


def lipschitz(options: Namespace) -> None:
    if options.limit is None:
        expectations.refuse(options, "so give --limit")
    ask_about_region(relucid.lipschitz, options, **given(options, "norm", "output", "label", "tolerance", "limit"))


def _add_subject(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx, .nnet or .rlv network")
    add_region(parser)
    parser.add_argument("--output", type=int, metavar="N", help="the one output that counts, from 0")
    parser.add_argument("--class", dest="label", type=class_name, metavar="K", help="the same, by its class")


def declare(add: AddCommand) -> None:
    parser = add(monotone, "prove that an output only rises, or only falls, with some inputs")
    _add_subject(parser)
    for name, verb in (("increasing", "falls"), ("decreasing", "rises")):
        trend_help = f"inputs, by name or number, with which the output never {verb}"
        parser.add_argument(f"--{name}", **list_of(_number_or_name, "INPUT"), help=trend_help)
    add_search_options(parser)
    expectations.add_expectations(parser)

    parser = add(lipschitz, "bracket how much the outputs can change for each unit of change in the inputs")
    _add_subject(parser)
    parser.add_argument("--norm", choices=("inf", "2", "1"), default="inf", help="of both changes (default: inf)")
    tolerance_help = "the bracket's width to stop at (default: a thousandth of the constant)"
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--tolerance", type=float, metavar="T", help=tolerance_help)
    question.add_argument("--limit", type=float, metavar="L", help="decide instead: can the slope be above L?")
    add_search_options(parser)
    expectations.add_expectations(parser)
