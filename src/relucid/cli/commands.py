"""Each command: options in, one call of the API, text out."""

from __future__ import annotations

import json
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import relucid
from relucid.basics.errors import InputError
from relucid.cli import output
from relucid.cli.progress import ProgressBar

T = TypeVar("T")

_MOST_VALUES_ON_A_TERMINAL = 40
_DOMAIN_OPTIONS = ("splits", "keep", "optimise")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _announce_compiling() -> None:
    _say("Compiling the search kernels, once. If a time limit cuts that short, run `relucid warmup`.")


def _search_options(options: Namespace) -> dict[str, Any]:
    named = {name: getattr(options, name) for name in ("timeout", "engine", "attack", "threads", "arithmetic")}
    return named | {"on_compile": _announce_compiling}


def _time_left(options: Namespace) -> float | None:
    return None if options.timeout is None else options.timeout - (time.monotonic() - options.started)


def _search(function: Callable[..., T], options: Namespace, *arguments: object, **more: object) -> T:
    """One query, with a progress bar and with the time limit counted from the start of the process."""
    with ProgressBar() as bar:
        return function(
            *arguments,
            **_search_options(options) | more | {"timeout": _time_left(options), "on_progress": bar.show_search},
        )


def _report(answer: relucid.Result | relucid.Bracket, options: Namespace, may_shorten: bool = True) -> None:
    is_long = answer.witness is not None and answer.witness.inputs.size > _MOST_VALUES_ON_A_TERMINAL
    is_shortened = may_shorten and is_long and sys.stdout.isatty() and not options.json
    print(json.dumps(output.as_json(answer)) if options.json else output.as_text(answer, not is_shortened), flush=True)
    _say(answer.reason)
    if answer.witness and getattr(options, "picture", None):
        _say(f"The witness is drawn in {options.picture}.")
    elif is_shortened:
        _say("To see the witness, add --picture FILE or --json, or send the output to a file.")


def _network_path(given: list[str]) -> str | None:
    if len(given) > 1:
        raise InputError("a VNN-LIB 1.0 query takes one --network")
    for text in given:
        name, separator, path = text.partition("=")
        has_name = separator and name and not os.path.dirname(name) and not os.path.exists(text)
        return path if has_name else text
    return None


def _noise(options: Namespace) -> dict[str, Any]:
    named = {name: getattr(options, name) for name in ("norm", "target", "keep_border", "mask", "smooth")}
    return named | {"value_range": options.range}


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _plot(kind: str, domain: str, options: Namespace) -> None:
    query = _network_path(options.network), options.query
    settings = _given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic") | {"out": options.plot}
    settings["timeout"] = options.timeout if domain == "all" and kind != "bisection" else _time_left(options)
    if kind == "bisection":
        settings |= {} if domain == "all" else {"domain": domain}
        relucid.plot_bisection(*query, inputs=options.axes, **settings)
    else:
        settings |= {} if domain == "all" else {"domains": [domain]}
        if kind == "sets":
            relucid.plot_sets(*query, outputs=options.axes or (0, 1), **settings)
        else:
            relucid.plot_relaxation(*query, **settings)
    _say(f"The picture is in {options.plot}.")


def verify(options: Namespace) -> None:
    more = _given(options, "domain", *_DOMAIN_OPTIONS) if options.domain or not options.plot else {}
    result = _search(relucid.verify, options, _network_path(options.network), options.query, **more)
    _report(result, options, may_shorten=False)
    if options.plot:
        _plot("bisection", options.domain or "all", options)


def bounds(options: Namespace) -> None:
    query, settings = (
        (_network_path(options.network), options.query),
        _given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic"),
    )
    if options.domain == "all":
        results = relucid.compare_domains(*query, timeout=options.timeout, **settings)
        print(
            json.dumps(output.domains_as_json(results)) if options.json else output.domains_as_text(results), flush=True
        )
    else:
        run = relucid.bounds  # importing it takes time, which the limit includes
        result = run(*query, options.domain, timeout=_time_left(options), **settings)
        print(json.dumps(output.ranges_as_json(result)) if options.json else output.ranges_as_text(result), flush=True)
        _say(result.reason)
    if options.plot:
        _plot(options.show, options.domain, options)


def robust(options: Namespace) -> None:
    single = _given(options, "index", "label", "picture")
    misplaced = _given(options, "limit") if options.data is None else single
    if misplaced:
        raise InputError(
            f"--{next(iter(misplaced))} does not go with {'--input' if options.data is None else '--data'}"
        )
    if options.data is None:
        arguments = options.model, options.input, options.epsilon
        _report(_search(relucid.robust, options, *arguments, **single, **_noise(options)), options)
        return
    verdicts: Counter[str] = Counter()

    def on_sample(sample: relucid.SampleResult, total: int) -> None:
        verdicts[sample.result.verdict] += 1
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} samples, {verdicts['unsat']} certified")

    with ProgressBar() as bar:
        settings = _noise(options) | _search_options(options) | _given(options, "limit")
        report = relucid.robust_dataset(options.model, options.data, options.epsilon, on_sample=on_sample, **settings)
    print(json.dumps(output.report_as_json(report)) if options.json else output.report_as_text(report), flush=True)
    _say(output.summary(report))


def radius(options: Namespace) -> None:
    more = _given(options, "index", "label", "picture", "tolerance") | _noise(options)
    _report(_search(relucid.radius, options, options.model, options.input, **more), options)


def reach(options: Namespace) -> None:
    more = _given(options, "margin", "picture", "tolerance") | {"value_range": options.range}
    _report(_search(relucid.reach, options, options.model, options.label, **more), options)


def batch(options: Namespace) -> None:
    verdicts: Counter[str] = Counter()

    def on_row(row: relucid.BatchRow, total: int) -> None:
        verdicts[row.verdict] += 1
        if row.result is None:
            _say(f"relucid: row {verdicts.total()}: {row.reason}")
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} rows")

    with ProgressBar() as bar:
        rows = relucid.batch(options.instances, options.out, on_row=on_row, **_search_options(options))
    if options.json:
        print(json.dumps({"format_version": output.JSON_VERSION, "rows": [output.row_as_json(row) for row in rows]}))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    _say(f"Wrote {len(rows)} row{'s' * (len(rows) > 1)} to {options.out}: {tally}.")


def export(options: Namespace) -> None:
    written = relucid.export(_network_path(options.network), options.query, to=options.to, out=options.out)
    _say(f"Wrote {' and '.join(map(str, written))}.")


def planet(options: Namespace) -> None:
    from relucid.api.planet import solve_rlv, translate_rlv

    if options.form:
        print(translate_rlv(options.file, *options.form), end="")
        return
    result, values = _search(solve_rlv, options, options.file)
    print(json.dumps(output.as_json(result)) if options.json else output.as_planet_text(result, values), flush=True)
    if result.verdict not in ("sat", "unsat") or result.rests_on_tolerances:
        _say(result.reason)


def demo(options: Namespace) -> None:
    print("A small convolutional network reads handwritten digits from MNIST (LeCun, Cortes and Burges).", flush=True)
    for step in relucid.demo(options.out):
        answer = step.answer
        sentence = (
            output.summary(answer)
            if isinstance(answer, relucid.RobustnessReport)
            else f"{answer.verdict}. {answer.reason}"
        )
        print(f"\n{step.question}\n  $ relucid {step.command}\n  {sentence} ({answer.seconds:.2f} s)", flush=True)
        if step.picture and step.picture.exists():
            print(f"  Picture: {step.picture}", flush=True)
    print(f"\nThe network and the digits are in {options.out}, so each command above runs from there.")


def warmup(options: Namespace) -> None:
    relucid.warmup(_announce_compiling)
    _say("The kernels are ready.")
