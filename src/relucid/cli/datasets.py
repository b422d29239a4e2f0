"""What `robust`, `radius` and `compare` share: the noise around an input, and a run over a data set with its report."""

from __future__ import annotations

import itertools
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import relucid
from relucid.cli import expectations, output
from relucid.cli.data import add_data_options, data_options
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import FROM_START, distance, given, say, search_options, show
from relucid.core.errors import InputError
from relucid.core.options import NORMS
from relucid.core.text import text_down, text_up

if TYPE_CHECKING:
    from relucid.api.datasets import SampleVerdict

Report: TypeAlias = "relucid.RobustnessReport | relucid.AgreementReport"

DATA_HELP = "a data set: IDX, .npz, CSV, or a folder of images by class"
TIMEOUT_HELP = f"{FROM_START}; with --data, seconds for each sample (default: 60)"


def add_extent(parser: ArgumentParser) -> None:
    parser.add_argument("--epsilon", type=distance, metavar="E", help="the largest distance, such as 0.01 or 2/255")
    parser.add_argument("--limit", type=int, metavar="N", help="take only the first N samples of --data")


def add_noise_options(parser: ArgumentParser) -> None:
    parser.add_argument("--norm", choices=NORMS, help="how distance is measured (default: inf)")
    parser.add_argument("--keep-border", type=int, metavar="N", help="N pixels along each edge do not change")
    parser.add_argument("--mask", metavar="FILE", help="an image or array that is nonzero where the input may change")
    parser.add_argument("--smooth", type=float, metavar="G", help="noise on neighbouring pixels differs by at most G")
    add_data_options(parser)


def noise_options(options: Namespace) -> dict[str, Any]:
    return given(options, "norm", "keep_border", "mask", "smooth") | data_options(options)


def refuse_misplaced(misplaced: dict[str, Any], source: str) -> None:
    if misplaced:
        raise InputError(f"--{next(iter(misplaced)).replace('_', '-')} does not go with {source}")


def begin_on_samples(options: Namespace, source: str, *models: str | None) -> None:
    """`expectations.begin`, for a command that reads its samples from `source`."""
    from relucid.formats.samples import files_of_data

    expectations.begin(options, *models, options.mask, *([] if options.junit is None else files_of_data(source)))


def run_over_data(function: Callable[..., Report], options: Namespace, *models: str, **more: object) -> None:
    verdicts: Counter[str] = Counter()

    def on_sample(sample: SampleVerdict, total: int) -> None:
        verdicts[sample.result.verdict] += 1
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} samples, {verdicts['unsat']} certified")

    with ProgressBar("the first sample") as bar:
        settings = noise_options(options) | search_options(options) | given(options, "limit") | more
        report = function(*models, options.data, options.epsilon, on_sample=on_sample, **settings)
    expectations.judge(options, [(f"sample {sample.index}", sample.result) for sample in report.samples])
    show(report, options, _as_json, _as_text)
    for line in (*report.reasons, summary(report)):
        say(line)


def run_radii(options: Namespace, **more: Any) -> None:
    finished = itertools.count(1)

    def on_sample(_: relucid.SampleRadius, total: int) -> None:
        count = next(finished)
        bar.show(count / total, f"{count} of {total} samples")

    with ProgressBar("the first sample") as bar:
        settings = search_options(options) | given(options, "limit") | more
        report = relucid.radius_dataset(options.model, options.data, on_sample=on_sample, **settings)
    reason = (
        f"The median safe radius of {len(report.samples)} samples is between {text_down(report.lower)} and "
        f"{text_up(report.upper)}, in {report.arithmetic} arithmetic."
    )
    if options.json:
        ends = {"lower": output.finite(report.lower), "upper": output.finite(report.upper)}
        samples = [given(each, "index", "label", "predicted") | output.as_json(each.result) for each in report.samples]
        fields = ends | given(report, "seconds", "arithmetic") | {"reason": reason, "samples": samples}
        output.print_json({"format_version": output.JSON_VERSION, **fields})
    else:
        brackets = ((str(each.index), each.result) for each in report.samples)
        rows = ([index, each.verdict, text_down(each.lower), text_up(each.upper)] for index, each in brackets)
        print(output.table(["sample", "verdict", "lower", "upper"], *rows), flush=True)
    say(reason)


def summary(report: Report) -> str:
    if isinstance(report, relucid.RobustnessReport):
        claim, without_noise = "robust", f"; {report.misclassified:.1%} are misclassified with no noise"
        if report.samples[0].label is None:  # the question was about the outputs
            without_noise = ""
    else:
        claim, without_noise = "to agree", f"; the networks differ on {report.differing:.1%} with no noise"
    proviso = ", up to the tolerances of HiGHS" if report.rests_on_tolerances else ""
    return (
        f"Of {len(report.samples)} samples, {report.certified:.1%} are certified {claim}{proviso}, "
        f"{report.attacked:.1%} are attacked and {report.undecided:.1%} are undecided{without_noise}."
    )


def _as_text(report: Report) -> str:
    total = len(report.samples)
    shares = ((name, getattr(report, name)) for name in output.SHARES)
    return "\n".join(f"{name:9} {share:6.1%}  {round(share * total)} of {total}" for name, share in shares)


def _as_json(report: Report) -> dict[str, Any]:
    if isinstance(report, relucid.RobustnessReport):
        of_samples, without_noise = ["label", "predicted"], "misclassified"
    else:
        of_samples, without_noise = ["differs"], "differing"
    samples = [given(each, "index", *of_samples) | output.as_json(each.result) for each in report.samples]
    fields = given(report, *output.SHARES, without_noise, "seconds", "arithmetic", "rests_on_tolerances", "reasons")
    reason = " ".join([summary(report), *report.reasons])
    return {"format_version": output.JSON_VERSION, **fields, "reason": reason, "samples": samples}
