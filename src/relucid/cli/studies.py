"""`study` and `tune`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import relucid
from relucid.cli.data import add_data_options, class_name, data_options
from relucid.cli.output import JSON_VERSION, SHARES, finite, table
from relucid.cli.progress import StageBar
from relucid.cli.reduction import add_method_options
from relucid.cli.shared import (
    AddCommand,
    add_search_options,
    distance,
    given,
    list_of,
    lists,
    say,
    search_options,
    seconds,
    show,
    time_left,
)
from relucid.core.options import NORMS
from relucid.core.text import short
from relucid.reduction.methods import METHODS, ReduceOptions

if TYPE_CHECKING:
    from relucid.api.studies import Study
    from relucid.api.tuning import Tuning
    from relucid.studies.candidates import Candidate
    from relucid.studies.findings import Score
    from relucid.studies.measurements import Measurement

_LISTS = "methods", "amounts", "bits", "seeds", "deltas", "epsilons"


def declare(add: AddCommand) -> None:
    parser = add(study, "time a family of queries on a network and on its reductions, and report")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="an ONNX or .rlv network (default: a bundled LeNet)")
    parser.add_argument("--data", metavar="PATH", help="inputs to learn from and to measure accuracy on")
    parser.add_argument("--out", metavar="DIR", help="the folder to fill, or to resume in (default: relucid-study)")
    parser.add_argument("--restart", action="store_true", help="discard the rows that the folder holds")
    method_help = f"any of {', '.join(METHODS)}; A+B applies two in turn (default: prune-weights dropout)"
    parser.add_argument("--methods", **list_of(str, "NAME"), help=method_help)
    parser.add_argument("--amounts", **list_of(float, "A"), help="shares in [0,1) to try with each method")
    parser.add_argument("--bits", **list_of(int, "B"), help="widths to try with quantize (default: 8 4 2)")
    parser.add_argument("--seeds", **list_of(int, "N"), help="seeds to try with each (default: 0)")
    add_method_options(parser)
    group = parser.add_argument_group("queries")
    group.add_argument("--sweep", choices=("delta", "epsilon"), help="default: delta, unless an option implies another")
    group.add_argument(
        "--class", dest="label", type=class_name, metavar="K", help="the class that should lead (default: the third)"
    )
    group.add_argument("--deltas", **list_of(float, "D"), help="default: around the original's largest lead")
    group.add_argument("--epsilons", **list_of(distance, "E"), help="default: around the original's median radius")
    group.add_argument("--images", type=int, metavar="N", help="how many to sweep epsilon over (default: 5)")
    group.add_argument("--norm", choices=NORMS, help="how distance is measured (default: inf)")
    group.add_argument("--target", type=class_name, metavar="K", help="count only this class winning")
    group.add_argument("--keep-border", type=int, metavar="N", help="N pixels along each edge do not change")
    group.add_argument("--instances", metavar="INSTANCES.csv", help="take the queries from this file")
    add_data_options(parser)
    add_search_options(parser, "seconds for each query (default: 3, or the instances' own limits)")

    parser = add(tune, "find the reduction of a classifier whose robustness is quickest to verify")
    parser.add_argument("model", metavar="MODEL", help="an ONNX classifier with a score for each class")
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="inputs to learn from, to choose by and to confirm on"
    )
    parser.add_argument("--max-accuracy-loss", type=float, required=True, metavar="P", help="in percentage points")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for tuned.onnx and report.html")
    parser.add_argument(
        "--epsilon", type=distance, metavar="E", help="the queries' radius (default: where search begins)"
    )
    parser.add_argument("--max-certified-loss", type=float, metavar="P", help="in percentage points (default: 0)")
    parser.add_argument("--max-size", type=int, metavar="BYTES", help="of the file")
    parser.add_argument("--max-latency", type=float, metavar="R", help="of one run, as a multiple of the original's")
    parser.add_argument("--bits", type=int, metavar="B", help="quantize the weights and activations, as in 8 for int8")
    work_help = "how much to do, in seconds of a typical core; it is counted, not timed (default: half of --timeout)"
    parser.add_argument("--work", type=seconds, metavar="S", help=work_help)
    parser.add_argument("--query-timeout", type=seconds, metavar="S", help="default: a fiftieth of --work")
    parser.add_argument("--seed", type=int, metavar="N", help="for the split and for training (default: 0)")
    add_data_options(parser)
    add_search_options(
        parser, "cut the work short this many seconds after the start (default: 540, or none with --work)"
    )


def study(options: Namespace) -> None:
    names = "data", "out", "restart", "sweep", "label", "images", "norm", "target", "keep_border", "instances"
    settings = given(options, *names, "lowest_wins", *ReduceOptions.__annotations__) | search_options(options)
    settings |= lists(options, *_LISTS) | data_options(options)
    with StageBar() as bar:
        result = relucid.study(options.model, on_status=bar.show_stage, **settings)
    show(result, options, _study_as_json, _study_as_text)
    if len(result.scores) == 1:
        say("A quantized network cannot be reduced further, so it is timed alone.")
    if result.measure != "accuracy":
        say("With no labels, agreement with the original stands in for accuracy; see --data.")
    for line in result.reasons:
        say(line)
    kept = f", {result.resumed} of them from an earlier run," if result.resumed else ""
    say(f"Wrote {len(result.rows)} rows{kept} to {result.results}, and {result.report}.")
    say("Each verdict is about the network in its own row; those of a reduced one say nothing about the original.")


def _study_as_text(result: Study) -> str:
    lines = [
        (
            "network",
            "seed",
            "units",
            result.measure,
            "seconds",
            "speed-up",
            "95% interval",
            "median",
            "decided",
            "flips",
            "RNE",
        )
    ]
    for score in result.scores:
        variant, recipe = score.variant, score.variant.recipe
        sizes = recipe.name, "" if recipe.seed is None else str(recipe.seed), str(variant.units)
        times = f"{variant.accuracy:.2f}%", short(score.seconds), f"{short(score.speed_up)}x"
        interval = "" if score.interval is None else " to ".join(map(short, score.interval))
        value = "" if score.rne is None else short(score.rne)
        if score.is_floored:
            value += "*"
        counts = f"{score.decided}/{len(score.rows)}", str(score.flips)
        lines.append((*sizes, *times, interval, f"{short(score.median_speed_up)}x", *counts, value))
    note = f"* the {result.measure} did not fall, so the loss is taken as one sample"
    return f"{table(*lines)}\n{note}" if any(score.is_floored for score in result.scores) else table(*lines)


def _study_as_json(result: Study) -> dict[str, Any]:
    def network(score: Score) -> dict[str, Any]:
        variant = asdict(score.variant)
        figures = given(score, "seconds", "speed_up", "median_speed_up", "decided", "flips", "is_floored")
        figures |= {"interval": score.interval, "rne": score.rne}
        recipe = variant.pop("recipe")
        boundary = None if score.boundary is None else [finite(end) for end in score.boundary]
        return recipe | variant | figures | {"boundary": boundary}

    fields = given(result, "sweep", "measure", "samples", "resumed", "reasons") | {"rows": len(result.rows)}
    files = {"results": str(result.results), "report": str(result.report)}
    return {"format_version": JSON_VERSION, **fields, **files, "networks": list(map(network, result.scores))}


def tune(options: Namespace) -> None:
    from relucid.api.tuning import WORK_PER_SECOND  # importing it takes time, which the limit includes

    names = "max_accuracy_loss", "out", "epsilon", "max_certified_loss", "query_timeout", "seed"
    settings = given(options, *names, "max_size", "max_latency", "bits", "work")
    settings |= search_options(options) | data_options(options)
    if options.timeout is not None:  # the whole of it, since the time that is left differs from run to run
        settings.setdefault("work", WORK_PER_SECOND * options.timeout)
    settings["timeout"] = time_left(options)
    with StageBar() as bar:
        result = relucid.tune(options.model, options.data, on_status=bar.show_stage, **settings)
    show(result, options, _tuning_as_json, _tuning_as_text)
    written = f"Wrote {result.report} and {result.network}."
    if result.is_reduced:
        written += " It is another network: its verdicts say nothing about the original."
    for sentence in (*result.reasons, result.summary, *result.remarks, written):
        say(sentence)


def _tuning_as_text(result: Tuning) -> str:
    comparison, before, after = result.confirmation, result.confirmation.original, result.confirmation.reduced
    rows = [
        ("", "original", "chosen", ""),
        ("units", result.original.units, result.chosen.units, ""),
        ("parameters", result.original.parameters, result.chosen.parameters, ""),
        ("bytes", result.original.size, result.chosen.size, ""),
        ("latency", *(short(1e3 * each) for each in result.latencies), "ms for one input in onnxruntime"),
        (result.measure, f"{before.accuracy:.2f}%", f"{after.accuracy:.2f}%", f"on {result.samples} unseen samples"),
        ("seconds", short(before.seconds), short(after.seconds), f"on average, on {comparison.queries} unseen queries"),
        ("median", short(before.median_seconds), short(after.median_seconds), ""),
        *((name, before.in_words(name), after.in_words(name), "") for name in SHARES),
    ]
    return "\n".join(f"{name:10} {old:>10} {new:>10}  {note}".rstrip() for name, old, new, note in rows)


def _tuning_as_json(result: Tuning) -> dict[str, Any]:
    confirmation = result.confirmation

    def side(candidate: Candidate, measured: Measurement, latency: float) -> dict[str, Any]:
        figures = {
            name: getattr(measured, name) for name in ("accuracy", "seconds", "median_seconds", "counts", *SHARES)
        }
        return given(candidate, "description", "units", "parameters", "size") | figures | {"latency": latency}

    return {
        "format_version": JSON_VERSION,
        **given(result, "is_reduced", "epsilon", "query_timeout", "measure", "samples", "seconds", "work"),
        **given(result, "was_cut_short", "remarks", "reasons"),
        **given(confirmation, "speed_up", "median_speed_up", "fair_speed_up", "queries"),
        "interval": confirmation.interval,
        "network": str(result.network),
        "report": str(result.report),
        "original": side(result.original, confirmation.original, result.latencies[0]),
        "chosen": side(result.chosen, confirmation.reduced, result.latencies[1]),
    }
