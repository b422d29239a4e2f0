"""`robust`, `radius` and `reach`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import relucid
from relucid.cli import changes, datasets, expectations
from relucid.cli.data import add_data_options, class_name, data_options
from relucid.cli.shared import (
    AddCommand,
    add_certificate,
    add_search_options,
    given,
    report_answer,
    run_search,
)

_INPUT_HELP = "an image, or a .npy or CSV file"


def declare(add: AddCommand) -> None:
    parser = add(robust, "decide whether small changes to an input can change its class, or move an output")
    _add_inputs(parser, brackets=False)
    expectations.add_expectations(parser, over_data=True)

    parser = add(radius, "bracket the largest change at which an input keeps its class, or its outputs")
    _add_inputs(parser, brackets=True)

    parser = add(reach, "decide whether a class can lead by a margin, or bracket its largest lead")
    parser.add_argument(
        "--class", dest="label", type=class_name, required=True, metavar="K", help="the class that should lead"
    )
    parser.add_argument("--margin", type=float, metavar="D", help="by how much (default: find the largest)")
    _add_classifier(parser, brackets=True)
    add_data_options(parser, reads_files=False)
    add_search_options(parser)
    expectations.add_expectations(parser)


def _add_classifier(parser: ArgumentParser, brackets: bool) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX model; a classifier has a score for each class")
    parser.add_argument("--picture", metavar="FILE", help="draw the witness, as .png, .pdf or .svg")
    add_certificate(parser)
    if brackets:
        parser.add_argument(
            "--tolerance", type=float, metavar="T", help="the bracket's width to stop at (default: 1e-4)"
        )


def _add_inputs(parser: ArgumentParser, brackets: bool) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", metavar="FILE", help=_INPUT_HELP)
    source.add_argument("--data", metavar="PATH", help=datasets.DATA_HELP)
    datasets.add_extent(parser)
    _add_classifier(parser, brackets)
    parser.add_argument("--index", type=int, metavar="I", help="which input of a file that holds several, from 0")
    parser.add_argument(
        "--label", type=class_name, metavar="K", help="the class to defend (default: the one the model gives)"
    )
    parser.add_argument("--target", type=class_name, metavar="K", help="count only this class winning")
    changes.add_changes(parser)
    datasets.add_noise_options(parser)
    add_search_options(parser, datasets.TIMEOUT_HELP)


def robust(options: Namespace) -> None:
    datasets.begin_on_samples(options, options.data or options.input, options.model, options.features)
    for_one_input, more = given(options, "index", "label", "picture"), given(options, "target") | changes.of(options)
    if options.data is not None:
        datasets.refuse_misplaced(for_one_input | given(options, "certificate"), "--data")
        datasets.run_over_data(relucid.robust_dataset, options, options.model, **more)
        return
    datasets.refuse_misplaced(given(options, "limit", "min_certified"), "--input")
    more |= for_one_input | datasets.noise_options(options)
    result = run_search(relucid.robust, options, options.model, options.input, options.epsilon, **more)
    expectations.judge(options, [(options.input, result)])
    report_answer(result, options)


def radius(options: Namespace) -> None:
    for_one_input = given(options, "index", "label", "picture")
    more = given(options, "epsilon", "target", "tolerance") | changes.of(options) | datasets.noise_options(options)
    if options.data is not None:
        datasets.refuse_misplaced(for_one_input | given(options, "certificate"), "--data")
        datasets.run_radii(options, **more)
        return
    datasets.refuse_misplaced(given(options, "limit"), "--input")
    report_answer(run_search(relucid.radius, options, options.model, options.input, **for_one_input, **more), options)


def reach(options: Namespace) -> None:
    if options.margin is None:
        expectations.refuse(options, "so give --margin")
    expectations.begin(options, options.model)
    more = given(options, "margin", "picture", "tolerance") | data_options(options)
    answer = run_search(relucid.reach, options, options.model, options.label, **more)
    expectations.judge(options, [(f"class {options.label}", answer)])
    report_answer(answer, options)
