"""`compare`."""

from argparse import Namespace

import relucid
from relucid.cli import expectations
from relucid.cli.shared import AddCommand, add_search_options, given, report_answer, run_search


def compare(options: Namespace) -> None:
    if options.tolerance is None and not options.top_class:
        expectations.refuse(options, "so give --tolerance or --top-class")
    expectations.begin(options, options.first, options.second, options.query)
    more = given(options, "tolerance", "top_class", "lowest_wins", "precision")
    answer = run_search(relucid.compare, options, options.first, options.second, options.query, **more)
    expectations.judge(options, [(f"{options.first} {options.second} {options.query}", answer)])
    report_answer(answer, options, may_shorten=False)


def declare(add: AddCommand) -> None:
    parser = add(compare, "decide whether two networks agree over a region, or bracket their largest difference")
    parser.add_argument("first", metavar="MODEL_A", help="an .onnx, .nnet or .rlv network")
    parser.add_argument("second", metavar="MODEL_B", help="another, with as many inputs and outputs")
    parser.add_argument("query", metavar="QUERY", help="a .vnnlib or .rlv file; only its input region counts")
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--tolerance", type=float, metavar="T", help="can an output differ by more than T?")
    question.add_argument("--top-class", action="store_true", help="can their top classes differ?")
    question.add_argument("--precision", type=float, metavar="P", help="the bracket's width to stop at (default: 1e-4)")
    parser.add_argument("--lowest-wins", action="store_true", help="the lowest output names the class, as in ACAS Xu")
    add_search_options(parser)
    expectations.add_expectations(parser)
