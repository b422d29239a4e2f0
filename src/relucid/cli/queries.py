"""`verify` and `bounds`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import relucid
from relucid.cli import expectations, output
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import (
    FROM_START,
    AddCommand,
    add_certificate,
    add_query,
    add_search_options,
    given,
    networks_of,
    report_answer,
    run_search,
    say,
    show,
    time_left,
)
from relucid.core.options import DOMAINS

_DOMAIN_OPTIONS = ("splits", "keep", "optimise")


def declare(add: AddCommand) -> None:
    parser = add(verify, "decide whether any input has the unwanted behaviour that a query describes")
    add_query(parser)
    add_search_options(parser)
    parser.add_argument(
        "--via", metavar="REDUCED", help="try a reduced network first; the verdict is about the original"
    )
    parser.add_argument(
        "--serialise-assignments", metavar="DIR", help="write a witness as DIR/VARIABLE.pb, in place of printing it"
    )
    add_certificate(parser)
    parser.add_argument("--domain", choices=DOMAINS, help="answer with this abstract domain alone: unsat or unknown")
    _add_domain_options(parser, "draw a slice of the input region as bisection settles it")
    expectations.add_expectations(parser)

    parser = add(bounds, "print each output's range over a query's input region")
    add_query(parser)
    parser.add_argument(
        "--domain",
        choices=(*DOMAINS, "all"),
        default="backsub",
        help="the abstract domain, or all to compare them (default: backsub)",
    )
    _add_domain_options(parser, "draw what --show names")
    parser.add_argument(
        "--show", choices=("sets", "relaxation", "bisection"), default="sets", help="what --plot draws (default: sets)"
    )
    add_search_options(parser, f"{FROM_START}; with all, seconds for each domain (default: 10)", engines=False)


def _add_domain_options(parser: ArgumentParser, plot_help: str) -> None:
    parser.add_argument("--splits", type=int, metavar="N", help="refine the domain by bisecting the input N times")
    parser.add_argument("--keep", type=int, metavar="K", help="zonotopes that zonotope-join keeps apart (default: 1)")
    parser.add_argument("--optimise", action="store_const", const=True, help="tune backsub's slopes for each output")
    parser.add_argument("--plot", metavar="FILE", help=plot_help)
    parser.add_argument("--axes", type=int, nargs=2, metavar=("I", "J"), help="the two outputs, or inputs, to plot")


def verify(options: Namespace) -> None:
    more = given(options, "via", "serialise_assignments")
    are_only_for_the_plot = options.plot and not options.domain
    if not are_only_for_the_plot:
        more |= given(options, "domain", *_DOMAIN_OPTIONS)
    expectations.begin(options, networks_of(options), options.query, options.via)
    result = run_search(relucid.verify, options, networks_of(options), options.query, **more)
    expectations.judge(options, [(options.query, result)])
    report_answer(result, options, may_shorten=False)
    if options.plot:
        _plot("bisection", options.domain or "all", options)


def bounds(options: Namespace) -> None:
    query = networks_of(options), options.query
    settings = given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic", "memory")
    if options.domain == "all":
        with ProgressBar() as bar:
            results = relucid.compare_domains(*query, timeout=options.timeout, on_progress=bar.show_search, **settings)
        show(results, options, output.domains_as_json, output.domains_as_text)
    else:
        run = relucid.bounds  # importing it takes time, which the limit includes
        with ProgressBar() as bar:
            result = run(*query, options.domain, timeout=time_left(options), on_progress=bar.show_search, **settings)
        show(result, options, output.ranges_as_json, output.ranges_as_text)
        say(result.reason)
    if options.plot:
        _plot(options.show, options.domain, options)


def _plot(kind: str, domain: str, options: Namespace) -> None:
    query = networks_of(options), options.query
    settings = given(options, *_DOMAIN_OPTIONS, "threads", "arithmetic", "memory") | {"out": options.plot}
    settings["timeout"] = options.timeout if domain == "all" and kind != "bisection" else time_left(options)
    if domain != "all":
        settings |= {"domain": domain} if kind == "bisection" else {"domains": [domain]}
    with ProgressBar("drawing") as bar:
        settings["on_progress"] = bar.show_search
        if kind == "bisection":
            relucid.plot_bisection(*query, inputs=options.axes, **settings)
        elif kind == "sets":
            relucid.plot_sets(*query, outputs=options.axes or (0, 1), **settings)
        else:
            relucid.plot_relaxation(*query, **settings)
    say(f"The picture is in {options.plot}.")
