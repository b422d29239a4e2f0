"""`reduce`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

import relucid
from relucid.cli.data import add_data_options, data_options
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import AddCommand, distance, given, say
from relucid.reduction.methods import CHOICES, METHODS, ReduceOptions

if TYPE_CHECKING:
    from relucid.reduction.reducer import Reduction

_REMOVING_UNITS = {"prune-units", "prune-correlation", "dropout", "distill"}


def amounts(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def declare(add: AddCommand) -> None:
    parser = add(reduce, "make a network smaller, or easier to verify")
    parser.add_argument("model", metavar="MODEL", help="an ONNX or .rlv network")
    method_help = f"{', '.join(METHODS)}; give several, joined by commas or repeated, to apply them in turn"
    parser.add_argument("--method", action="append", required=True, metavar="NAME", help=method_help)
    amount_help = "a share in [0,1): one for all methods, or one for each"
    parser.add_argument("--amount", action="extend", type=amounts, metavar="A", help=amount_help)
    parser.add_argument("--data", metavar="PATH", help="inputs to learn from and to measure accuracy on")
    parser.add_argument("--query", metavar="QUERY", help="the input region; it is sampled if there is no data")
    parser.add_argument("--out", required=True, metavar="FILE.onnx", help="where to write the network")
    parser.add_argument("--epsilon", type=distance, metavar="E", help="for stabilize, the radius around each input")
    parser.add_argument("--seed", type=int, metavar="N", help="for every random choice (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--bits", type=int, metavar="B", help="for quantize, from 1 to 8 (default: 8)")
    add_data_options(parser)
    add_method_options(parser)


def add_method_options(parser: ArgumentParser) -> None:
    parser.add_argument("--refit", action="store_true", help="after pruning, refit the layers by least squares")
    parser.add_argument("--units", choices=CHOICES["units"], help="what goes from a pooled layer (default: auto)")
    parser.add_argument("--steps", type=int, metavar="N", help="the length of training")
    parser.add_argument("--lowest-wins", action="store_true", help="the lowest output names the class, as in ACAS Xu")
    group = parser.add_argument_group("quantize")
    group.add_argument("--activations", choices=CHOICES["activations"], help="their ranges (default: they stay float)")
    group.add_argument("--scheme", choices=CHOICES["scheme"], help="where the levels lie (default: asymmetric)")
    group.add_argument("--calibration", choices=CHOICES["calibration"], help="how to find ranges (default: min-max)")
    group.add_argument("--percentile", type=float, metavar="P", help="of values kept in range (default: 99.9)")
    group.add_argument("--per-channel", action="store_true", help="levels for each output channel of the weights")
    group.add_argument(
        "--signed-weights",
        action="store_true",
        help="store symmetric weights as int8, which can saturate",
    )
    group.add_argument("--qdq", action="store_true", help="use DequantizeLinear for weights beside float activations")


def reduce(options: Namespace) -> None:
    names = "amount", "bits", "data", "query", "epsilon", "seed", "out", "lowest_wins", *ReduceOptions.__annotations__
    with ProgressBar() as bar:
        result = relucid.reduce(
            options.model,
            options.method,
            on_progress=lambda name, share: bar.show(share or None, name),
            **given(options, *names) | data_options(options),
        )
    if options.json:
        fields = {name: value for name, value in vars(result).items() if name != "model"}
        print(json.dumps(fields | {"out": options.out}, default=asdict))
    else:
        print(_table(result))
    if result.after.units == result.before.units and _REMOVING_UNITS.intersection(",".join(options.method).split(",")):
        say("No unit was removed: either the amount is too small for these layers, or their units cannot be cut out.")
    say(f"Wrote {options.out} ({result.description}). {_caveat(result.proved_difference)}")


def _table(result: Reduction) -> str:
    before, after = result.before, result.after
    counts = {"units": (before.units, after.units), "parameters": (before.parameters, after.parameters)}
    if (stored := (before.stored_parameters, after.stored_parameters)) != counts["parameters"]:
        counts["with zeros"] = stored
    counts["bytes"] = before.size, after.size
    rows = [f"{'':10} {'before':>10} {'after':>10}"]
    rows += [f"{name:10} {old:10} {new:10}" for name, (old, new) in counts.items()]
    rows.append(f"{'latency':10} {_duration(before.latency):>10} {_duration(after.latency):>10}  in onnxruntime")
    if result.measure is None:
        return "\n".join([*rows, f"{'accuracy':10} not measured: give --data or --query"])
    rows.append(f"{result.measure:10} {before.accuracy:10.2%} {after.accuracy:10.2%}  on {result.samples} samples")
    return "\n".join([*rows, f"Outputs differ by up to {result.difference:.3g} on those samples."])


def _duration(seconds: float | None) -> str:
    assert seconds is not None
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _caveat(proved_difference: float | None) -> str:
    if proved_difference is None:
        return "It is another network: its verdicts say nothing about the original (see `relucid compare`)."
    if proved_difference == 0:
        return "On the query's region it is the same real function as the original, so verdicts carry over."
    return (
        "The original has constants that float32 cannot hold. On the query's region no output moves by more than "
        f"{proved_difference * 1.01:.3g}, so verdicts with more room than that carry over."
    )
