"""`monotone` and `lipschitz`."""

from argparse import Namespace

import relucid
from relucid.cli import expectations
from relucid.cli.shared import (
    AddCommand,
    add_region,
    add_search_options,
    list_of,
    lists,
    region_of,
    report_answer,
    run_search,
)

_MODEL_HELP = "an .onnx, .nnet or .rlv network"
_OUTPUT_HELP = "an output's number, or its class if the model names them"


def _number_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def monotone(options: Namespace) -> None:
    region, trends = region_of(options), lists(options, "increasing", "decreasing")
    expectations.begin(options, options.model, options.query, options.features)
    answer = run_search(relucid.monotone, options, options.model, region, output=options.output, **trends)
    expectations.judge(options, [(f"{options.model} {options.query or options.features}", answer)])
    report_answer(answer, options, may_shorten=False)


def lipschitz(options: Namespace) -> None:
    question = {"norm": float(options.norm), "output": options.output, "tolerance": options.tolerance}
    answer = run_search(relucid.lipschitz, options, options.model, region_of(options), **question)
    report_answer(answer, options, may_shorten=False)


def declare(add: AddCommand) -> None:
    parser = add(monotone, "prove that an output only rises, or only falls, with some inputs")
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    add_region(parser)
    for name, verb in (("increasing", "falls"), ("decreasing", "rises")):
        trend_help = f"inputs, by name or number, with which the output never {verb}"
        parser.add_argument(f"--{name}", **list_of(_number_or_name, "INPUT"), help=trend_help)
    parser.add_argument("--output", type=_number_or_name, metavar="K", help=f"{_OUTPUT_HELP}, if there are several")
    add_search_options(parser)
    expectations.add_expectations(parser)

    parser = add(lipschitz, "bracket how much the outputs can change for each unit of change in the inputs")
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    add_region(parser)
    parser.add_argument("--norm", choices=("inf", "2", "1"), default="inf", help="of both changes (default: inf)")
    parser.add_argument("--output", type=_number_or_name, metavar="K", help=f"{_OUTPUT_HELP} (default: all)")
    tolerance_help = "the bracket's width to stop at (default: a thousandth of the constant)"
    parser.add_argument("--tolerance", type=float, metavar="T", help=tolerance_help)
    add_search_options(parser)
