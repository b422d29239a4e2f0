"""`robust`, `radius` and `reach`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

import relucid
from relucid.cli import expectations, output
from relucid.cli.data import add_data_options, class_name, data_options
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import (
    FROM_START,
    AddCommand,
    add_search_options,
    given,
    report_answer,
    run_search,
    say,
    search_options,
    show,
)
from relucid.core.errors import InputError
from relucid.core.options import NORMS

_INPUT_HELP = "an image, or a .npy or CSV file"


def declare(add: AddCommand) -> None:
    parser = add(robust, "decide whether noise up to epsilon can change an input's class")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", metavar="FILE", help=_INPUT_HELP)
    source.add_argument("--data", metavar="PATH", help="a data set: IDX, .npz, CSV, or a folder of images by class")
    parser.add_argument("--epsilon", type=float, required=True, metavar="E", help="the largest distance")
    parser.add_argument("--limit", type=int, metavar="N", help="take only the first N samples of --data")
    _add_classifier(parser, brackets=False)
    _add_noise(parser)
    add_search_options(parser, f"{FROM_START}; with --data, seconds for each sample (default: 60)")
    expectations.add_expectations(parser, over_data=True)

    parser = add(radius, "bracket the largest epsilon at which an input keeps its class")
    parser.add_argument("--input", required=True, metavar="FILE", help=_INPUT_HELP)
    _add_classifier(parser, brackets=True)
    _add_noise(parser)
    add_search_options(parser)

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
    parser.add_argument("model", metavar="MODEL", help="an ONNX classifier with a score for each class")
    parser.add_argument("--picture", metavar="FILE", help="draw the witness, as .png, .pdf or .svg")
    if brackets:
        parser.add_argument(
            "--tolerance", type=float, metavar="T", help="the bracket's width to stop at (default: 1e-4)"
        )


def _add_noise(parser: ArgumentParser) -> None:
    parser.add_argument("--index", type=int, metavar="I", help="which input of a file that holds several, from 0")
    parser.add_argument(
        "--label", type=class_name, metavar="K", help="the class to defend (default: the one the model gives)"
    )
    parser.add_argument("--target", type=class_name, metavar="K", help="count only this class winning")
    parser.add_argument("--norm", choices=NORMS, default="inf", help="how distance is measured (default: inf)")
    parser.add_argument(
        "--keep-border", type=int, default=0, metavar="N", help="N pixels along each edge do not change"
    )
    parser.add_argument("--mask", metavar="FILE", help="an image or array that is nonzero where the input may change")
    parser.add_argument("--smooth", type=float, metavar="G", help="noise on neighbouring pixels differs by at most G")
    add_data_options(parser)


def _noise(options: Namespace) -> dict[str, Any]:
    named = {name: getattr(options, name) for name in ("norm", "target", "keep_border", "mask", "smooth")}
    return named | data_options(options)


def _refuse(misplaced: dict[str, Any], source: str) -> None:
    if misplaced:
        raise InputError(f"--{next(iter(misplaced)).replace('_', '-')} does not go with {source}")


def robust(options: Namespace) -> None:
    from relucid.formats.samples import files_of_data

    samples = [] if options.junit is None else files_of_data(options.data or options.input)
    expectations.begin(options, options.model, options.mask, *samples)
    for_one_input = given(options, "index", "label", "picture")
    if options.data is None:
        _refuse(given(options, "limit", "min_certified"), "--input")
        arguments = options.model, options.input, options.epsilon
        result = run_search(relucid.robust, options, *arguments, **for_one_input, **_noise(options))
        expectations.judge(options, [(options.input, result)])
        report_answer(result, options)
    else:
        _refuse(for_one_input, "--data")
        _robust_dataset(options)


def _robust_dataset(options: Namespace) -> None:
    verdicts: Counter[str] = Counter()

    def on_sample(sample: relucid.SampleResult, total: int) -> None:
        verdicts[sample.result.verdict] += 1
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} samples, {verdicts['unsat']} certified")

    with ProgressBar() as bar:
        settings = _noise(options) | search_options(options) | given(options, "limit")
        report = relucid.robust_dataset(options.model, options.data, options.epsilon, on_sample=on_sample, **settings)
    expectations.judge(options, [(f"sample {sample.index}", sample.result) for sample in report.samples])
    show(report, options, output.report_as_json, output.report_as_text)
    for line in (*report.reasons, output.summary(report)):
        say(line)


def radius(options: Namespace) -> None:
    more = given(options, "index", "label", "picture", "tolerance") | _noise(options)
    report_answer(run_search(relucid.radius, options, options.model, options.input, **more), options)


def reach(options: Namespace) -> None:
    if options.margin is None:
        expectations.refuse(options, "so give --margin")
    expectations.begin(options, options.model)
    more = given(options, "margin", "picture", "tolerance") | data_options(options)
    answer = run_search(relucid.reach, options, options.model, options.label, **more)
    expectations.judge(options, [(f"class {options.label}", answer)])
    report_answer(answer, options)
