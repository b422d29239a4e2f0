"""Each command: options in, one call of the API, text out."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from typing import Any

import relucid
from relucid.basics.errors import InputError
from relucid.cli import output
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import (
    announce_compiling,
    given,
    networks_of,
    report_answer,
    run_search,
    say,
    search_options,
    time_left,
)

_DOMAIN_OPTIONS = ("splits", "keep", "optimise")


def _noise(options: Namespace) -> dict[str, Any]:
    named = {name: getattr(options, name) for name in ("norm", "target", "keep_border", "mask", "smooth")}
    return named | {"value_range": options.range}


def _plot(kind: str, domain: str, options: Namespace) -> None:
    query = networks_of(options), options.query
    settings = given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic") | {"out": options.plot}
    settings["timeout"] = options.timeout if domain == "all" and kind != "bisection" else time_left(options)
    if kind == "bisection":
        settings |= {} if domain == "all" else {"domain": domain}
        relucid.plot_bisection(*query, inputs=options.axes, **settings)
    else:
        settings |= {} if domain == "all" else {"domains": [domain]}
        if kind == "sets":
            relucid.plot_sets(*query, outputs=options.axes or (0, 1), **settings)
        else:
            relucid.plot_relaxation(*query, **settings)
    say(f"The picture is in {options.plot}.")


def verify(options: Namespace) -> None:
    more = given(options, "domain", *_DOMAIN_OPTIONS) if options.domain or not options.plot else {}
    more |= given(options, "via", "certificate", "serialise_assignments")
    result = run_search(relucid.verify, options, networks_of(options), options.query, **more)
    report_answer(result, options, may_shorten=False)
    if options.certificate is not None and result.verdict in ("sat", "unsat"):
        say(f"The certificate is in {options.certificate}.")
    if options.plot:
        _plot("bisection", options.domain or "all", options)


def bounds(options: Namespace) -> None:
    query, settings = (
        (networks_of(options), options.query),
        given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic"),
    )
    if options.domain == "all":
        results = relucid.compare_domains(*query, timeout=options.timeout, **settings)
        print(
            json.dumps(output.domains_as_json(results)) if options.json else output.domains_as_text(results), flush=True
        )
    else:
        run = relucid.bounds  # importing it takes time, which the limit includes
        result = run(*query, options.domain, timeout=time_left(options), **settings)
        print(json.dumps(output.ranges_as_json(result)) if options.json else output.ranges_as_text(result), flush=True)
        say(result.reason)
    if options.plot:
        _plot(options.show, options.domain, options)


def robust(options: Namespace) -> None:
    single = given(options, "index", "label", "picture")
    misplaced = given(options, "limit") if options.data is None else single
    if misplaced:
        raise InputError(
            f"--{next(iter(misplaced))} does not go with {'--input' if options.data is None else '--data'}"
        )
    if options.data is None:
        arguments = options.model, options.input, options.epsilon
        report_answer(run_search(relucid.robust, options, *arguments, **single, **_noise(options)), options)
        return
    verdicts: Counter[str] = Counter()

    def on_sample(sample: relucid.SampleResult, total: int) -> None:
        verdicts[sample.result.verdict] += 1
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} samples, {verdicts['unsat']} certified")

    with ProgressBar() as bar:
        settings = _noise(options) | search_options(options) | given(options, "limit")
        report = relucid.robust_dataset(options.model, options.data, options.epsilon, on_sample=on_sample, **settings)
    print(json.dumps(output.report_as_json(report)) if options.json else output.report_as_text(report), flush=True)
    say(output.summary(report))


def radius(options: Namespace) -> None:
    more = given(options, "index", "label", "picture", "tolerance") | _noise(options)
    report_answer(run_search(relucid.radius, options, options.model, options.input, **more), options)


def reach(options: Namespace) -> None:
    more = given(options, "margin", "picture", "tolerance") | {"value_range": options.range}
    report_answer(run_search(relucid.reach, options, options.model, options.label, **more), options)


def batch(options: Namespace) -> None:
    verdicts: Counter[str] = Counter()

    def on_row(row: relucid.BatchRow, total: int) -> None:
        verdicts[row.verdict] += 1
        if row.result is None:
            say(f"relucid: row {verdicts.total()}: {row.reason}")
        bar.show(verdicts.total() / total, f"{verdicts.total()} of {total} rows")

    with ProgressBar() as bar:
        rows = relucid.batch(options.instances, options.out, on_row=on_row, **search_options(options))
    if options.json:
        print(json.dumps({"format_version": output.JSON_VERSION, "rows": [output.row_as_json(row) for row in rows]}))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    if resumed := sum(row.is_resumed for row in rows):
        say(f"Took over {resumed} of {len(rows)} rows from a run that was cut short.")
    say(f"Wrote {len(rows)} row{'s' * (len(rows) > 1)} to {options.out}: {tally}.")


def export(options: Namespace) -> None:
    written = relucid.export(networks_of(options), options.query, to=options.to, out=options.out)
    say(f"Wrote {' and '.join(map(str, written))}.")


def planet(options: Namespace) -> None:
    from relucid.api.planet import solve_rlv, translate_rlv

    if options.form:
        print(translate_rlv(options.file, *options.form), end="")
        return
    result, values = run_search(solve_rlv, options, options.file)
    print(json.dumps(output.as_json(result)) if options.json else output.as_planet_text(result, values), flush=True)
    if result.verdict not in ("sat", "unsat") or result.rests_on_tolerances:
        say(result.reason)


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
    relucid.warmup(announce_compiling)
    say("The kernels are ready.")
