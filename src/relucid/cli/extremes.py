"""`maximize` and `minimize`."""

from argparse import Namespace
from collections.abc import Callable

import relucid
from relucid.cli import expectations
from relucid.cli.shared import (
    AddCommand,
    add_certificate,
    add_region,
    add_search_options,
    ask_about_region,
    given,
)


def declare(add: AddCommand) -> None:
    for command, extreme, beyond in ((maximize, "largest", "above"), (minimize, "least", "below")):
        parser = add(command, f"bracket the {extreme} value of an output over a region")
        parser.add_argument("model", metavar="MODEL", help="an .onnx, .nnet or .rlv network")
        add_region(parser)
        output_help = "its position from 0, or a weighted sum such as 'Y_0 - 0.5 * Y_1' (default: the only one)"
        parser.add_argument("--output", metavar="SUM", help=output_help)
        question = parser.add_mutually_exclusive_group()
        question.add_argument("--tolerance", type=float, metavar="T", help="the width to stop at (default: 1e-4)")
        question.add_argument("--limit", type=float, metavar="L", help=f"decide instead: can it be {beyond} L?")
        add_certificate(parser)
        add_search_options(parser)
        expectations.add_expectations(parser)


def maximize(options: Namespace) -> None:
    _extreme(relucid.maximize_output, options)


def minimize(options: Namespace) -> None:
    _extreme(relucid.minimize_output, options)


def _extreme(function: Callable[..., "relucid.Result | relucid.Bracket"], options: Namespace) -> None:
    if options.limit is None:
        expectations.refuse(options, "so give --limit")
    ask_about_region(function, options, **given(options, "output", "limit", "tolerance"))
