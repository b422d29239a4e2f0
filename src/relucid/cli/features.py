"""`features` and `fair`."""

from argparse import Namespace

import relucid
from relucid.cli import expectations
from relucid.cli.data import add_column_options, add_model_options, column_options, model_options
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import (
    AddCommand,
    add_certificate,
    add_region,
    add_search_options,
    region_of,
    report_answer,
    run_search,
    say,
)


def declare(add: AddCommand) -> None:
    parser = add(features, "draft a features file, with each column's kind and range, from a table")
    parser.add_argument("data", metavar="DATA", help="a CSV file with a header")
    parser.add_argument("--out", metavar="FILE.toml", help="a new file to write (default: print it)")
    add_column_options(parser.add_argument_group("columns"))

    parser = add(fair, "decide whether some features alone can change the class, or move an output")
    parser.add_argument("model", metavar="MODEL", help="an .onnx, .nnet or .rlv network")
    add_region(parser)
    sensitive_help = "the features that may differ; with a QUERY, inputs' positions from 0"
    parser.add_argument("--sensitive", nargs="+", action="extend", required=True, metavar="NAME", help=sensitive_help)
    parser.add_argument("--max-change", type=float, metavar="T", help="can an output move by more than T?")
    add_certificate(parser)
    add_model_options(parser.add_argument_group("model"))
    add_search_options(parser)
    expectations.add_expectations(parser)


def features(options: Namespace) -> None:
    from relucid.formats.features import features_text

    with ProgressBar():
        draft = relucid.draft_features(options.data, options.out, **column_options(options))
    if options.out is None:
        print(features_text(draft), end="")
    say(f"Drafted {len(draft.members)} features. The kinds are guesses and the ranges are the data's, so check them.")


def fair(options: Namespace) -> None:
    expectations.begin(options, options.model, options.query, options.features)
    arguments = options.model, region_of(options), options.sensitive, options.max_change
    result = run_search(relucid.fair, options, *arguments, **model_options(options))
    expectations.judge(options, [(f"{options.model} {' '.join(options.sensitive)}", result)])
    report_answer(result, options, may_shorten=False)
