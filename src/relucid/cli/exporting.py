"""`export` and `planet`."""

from __future__ import annotations

from argparse import Namespace

import relucid
from relucid.cli import expectations, output
from relucid.cli.progress import ProgressBar
from relucid.cli.shared import AddCommand, add_query, add_search_options, networks_of, run_search, say, show
from relucid.core.options import EXPORT_FORMATS


def declare(add: AddCommand) -> None:
    parser = add(export, "write a query for another solver")
    add_query(parser)
    parser.add_argument("--to", choices=EXPORT_FORMATS, required=True, help="the format")
    parser.add_argument("--out", required=True, metavar="FILE", help="the file to write")

    parser = add(planet, "stand in for the Planet verifier, with its flags and its output")
    parser.add_argument("file", metavar="FILE", help="a .rlv query, or /dev/stdin")
    forms = parser.add_mutually_exclusive_group()
    for flag, to, form in (("smtlib", "smt2", "SMT-LIB"), ("ilp", "lp", "an LP file")):
        forms.add_argument(
            f"--{flag}", dest="form", action="store_const", const=(to, False), help=f"print it as {form}"
        )
        approx_help = "the same, with the linear relaxation"
        forms.add_argument(f"--{flag}Approx", dest="form", action="store_const", const=(to, True), help=approx_help)
    add_search_options(parser)
    expectations.add_expectations(parser)


def export(options: Namespace) -> None:
    with ProgressBar() as bar:
        query = networks_of(options), options.query
        written = relucid.export(*query, to=options.to, out=options.out, on_progress=bar.show_search)
    say(f"Wrote {' and '.join(map(str, written))}.")


def planet(options: Namespace) -> None:
    from relucid.api.planet import solve_rlv, translate_rlv

    if options.form:
        expectations.refuse(options, "which a translation does not give")
        with ProgressBar("translating"):
            text = translate_rlv(options.file, *options.form)
        print(text, end="")
        return
    expectations.begin(options, options.file)
    result, values = run_search(solve_rlv, options, options.file)
    expectations.judge(options, [(options.file, result)])
    show(result, options, output.as_json, lambda result: output.as_planet_text(result, values))
    if result.verdict not in ("sat", "unsat") or result.rests_on_tolerances:
        say(result.reason)
