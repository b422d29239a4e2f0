"""`compare`."""

from argparse import Namespace

import relucid
from relucid.cli import datasets, expectations
from relucid.cli.shared import (
    AddCommand,
    add_certificate,
    add_optional_query,
    add_search_options,
    given,
    report_answer,
    run_search,
)
from relucid.core.errors import InputError


def compare(options: Namespace) -> None:
    if (options.query is None) == (options.data is None):
        raise InputError("give either a QUERY, or --data with --epsilon")
    if options.data is None:
        _over_a_region(options)
        return
    datasets.refuse_misplaced(given(options, "precision", "certificate"), "--data")
    if options.epsilon is None:
        raise InputError("--data needs --epsilon")
    models, question = (options.first, options.second), given(options, "tolerance", "top_class", "lowest_wins")
    datasets.begin_on_samples(options, options.data, *models)
    datasets.run_over_data(relucid.compare_dataset, options, *models, **question)


def _over_a_region(options: Namespace) -> None:
    for_data = given(options, "epsilon", "limit", "min_certified") | datasets.noise_options(options)
    if (value_range := for_data.pop("value_range")) != (0, 1):
        for_data["range"] = value_range
    datasets.refuse_misplaced(for_data, "a QUERY")
    if options.tolerance is None and not options.top_class:
        expectations.refuse(options, "so give --tolerance or --top-class")
    expectations.begin(options, options.first, options.second, options.query)
    more = given(options, "tolerance", "top_class", "lowest_wins", "precision")
    answer = run_search(relucid.compare, options, options.first, options.second, options.query, **more)
    expectations.judge(options, [(f"{options.first} {options.second} {options.query}", answer)])
    report_answer(answer, options, may_shorten=False)


def declare(add: AddCommand) -> None:
    parser = add(compare, "decide whether two networks agree over a region or a data set, or bracket their difference")
    parser.add_argument("first", metavar="MODEL_A", help="an .onnx, .nnet or .rlv network")
    parser.add_argument("second", metavar="MODEL_B", help="another, with as many inputs and outputs")
    add_optional_query(parser, "--data")
    parser.add_argument("--data", metavar="PATH", help=datasets.DATA_HELP)
    datasets.add_extent(parser)
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--tolerance", type=float, metavar="T", help="can an output differ by more than T?")
    question.add_argument("--top-class", action="store_true", help="can their top classes differ?")
    question.add_argument("--precision", type=float, metavar="P", help="the bracket's width to stop at (default: 1e-4)")
    parser.add_argument("--lowest-wins", action="store_true", help="the lowest output names the class, as in ACAS Xu")
    add_certificate(parser)
    datasets.add_noise_options(parser)
    add_search_options(parser, datasets.TIMEOUT_HELP)
    expectations.add_expectations(parser, over_data=True)
