"""The command line's grammar."""

import argparse
from collections.abc import Callable
from typing import NoReturn

import relucid
from relucid.basics.errors import InputError
from relucid.basics.options import DOMAINS, EXPORT_FORMATS, NORMS
from relucid.cli import certificates, commands, comparison, reduction, standard, studies
from relucid.cli.shared import FROM_START, add_query, add_range, add_search_options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def _with_plain_range(arguments: list[str]) -> list[str]:
    """Accept LOW,HIGH too. argparse takes a word such as -1e-3 for an option, unless it starts with a space."""
    if "--range" not in arguments[:-1]:
        return arguments
    at = arguments.index("--range") + 1
    low, high, *rest = [*arguments[at].split(",", 1), *arguments[at + 1 :], ""]
    return [*arguments[:at], f" {low}", f" {high}", *rest[:-1]]


def _add_domain_options(parser: argparse.ArgumentParser, plot_help: str) -> None:
    parser.add_argument("--splits", type=int, metavar="N", help="refine the domain by bisecting the input N times")
    parser.add_argument("--keep", type=int, metavar="K", help="zonotopes that zonotope-join keeps apart (default: 1)")
    parser.add_argument("--optimise", action="store_const", const=True, help="tune backsub's slopes for each output")
    parser.add_argument("--plot", metavar="FILE", help=plot_help)
    parser.add_argument("--axes", type=int, nargs=2, metavar=("I", "J"), help="the two outputs, or inputs, to plot")


def _add_classifier(parser: argparse.ArgumentParser, brackets: bool) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX classifier with a score for each class")
    add_range(parser)
    parser.add_argument("--picture", metavar="FILE", help="draw the witness, as .png, .pdf or .svg")
    if brackets:
        parser.add_argument(
            "--tolerance", type=float, metavar="T", help="the bracket's width to stop at (default: 1e-4)"
        )


def _add_noise(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--index", type=int, metavar="I", help="which input of a file that holds several, from 0")
    parser.add_argument("--label", type=int, metavar="K", help="the class to defend (default: the one the model gives)")
    parser.add_argument("--target", type=int, metavar="K", help="count only this class winning")
    parser.add_argument("--norm", choices=NORMS, default="inf", help="how distance is measured (default: inf)")
    parser.add_argument(
        "--keep-border", type=int, default=0, metavar="N", help="N pixels along each edge do not change"
    )
    parser.add_argument("--mask", metavar="FILE", help="an image or array that is nonzero where the input may change")
    parser.add_argument("--smooth", type=float, metavar="G", help="noise on neighbouring pixels differs by at most G")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="relucid", description=relucid.__doc__)
    parser.add_argument("--version", action="version", version=relucid.__version__)
    parser.add_argument("--name", action="version", version="relucid", help="show the verifier's name and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    input_help = "an image, or a .npy or CSV file"

    def add(command: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    demo = add(commands.demo, "prove and refute properties of a bundled digit classifier, with pictures")
    demo.add_argument("--out", default="relucid-demo", metavar="DIR", help="the folder to fill (default: relucid-demo)")

    verify = add(commands.verify, "decide whether any input has the unwanted behaviour that a query describes")
    add_query(verify)
    add_search_options(verify)
    verify.add_argument(
        "--via", metavar="REDUCED", help="try a reduced network first; the verdict is about the original"
    )
    verify.add_argument(
        "--serialise-assignments", metavar="DIR", help="write a witness as DIR/VARIABLE.pb, in place of printing it"
    )
    verify.add_argument("--certificate", metavar="FILE", help="write the proof or the witness, for check")
    verify.add_argument("--domain", choices=DOMAINS, help="answer with this abstract domain alone: unsat or unknown")
    _add_domain_options(verify, "draw a slice of the input region as bisection settles it")

    bounds = add(commands.bounds, "print each output's range over a query's input region")
    add_query(bounds)
    bounds.add_argument("--domain", choices=(*DOMAINS, "all"), default="backsub", help="default: backsub")
    _add_domain_options(bounds, "draw what --show names")
    bounds.add_argument("--show", choices=("sets", "relaxation", "bisection"), default="sets", help="default: sets")
    add_search_options(bounds, f"{FROM_START}; with all, seconds for each domain (default: 10)", engines=False)

    robust = add(commands.robust, "decide whether noise up to epsilon can change an input's class")
    source = robust.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", metavar="FILE", help=input_help)
    source.add_argument("--data", metavar="PATH", help="a data set: IDX, .npz, CSV, or a folder of images by class")
    robust.add_argument("--epsilon", type=float, required=True, metavar="E", help="the largest distance")
    robust.add_argument("--limit", type=int, metavar="N", help="take only the first N samples of --data")
    _add_classifier(robust, brackets=False)
    _add_noise(robust)
    add_search_options(robust, f"{FROM_START}; with --data, seconds for each sample (default: 60)")

    radius = add(commands.radius, "bracket the largest epsilon at which an input keeps its class")
    radius.add_argument("--input", required=True, metavar="FILE", help=input_help)
    _add_classifier(radius, brackets=True)
    _add_noise(radius)
    add_search_options(radius)

    reach = add(commands.reach, "decide whether a class can lead by a margin, or bracket its largest lead")
    reach.add_argument("--class", dest="label", type=int, required=True, metavar="K", help="the class that should lead")
    reach.add_argument("--margin", type=float, metavar="D", help="by how much (default: find the largest)")
    _add_classifier(reach, brackets=True)
    add_search_options(reach)

    for module in (certificates, comparison, reduction, studies):
        module.declare(add)

    batch = add(commands.batch, "verify every row of a VNN-COMP instances.csv, with one start-up for all")
    batch.add_argument("instances", metavar="INSTANCES.csv", help="rows of network,property,timeout")
    batch.add_argument("--out", required=True, metavar="RESULTS.csv", help="the file to write")
    add_search_options(batch, "seconds for each row, in place of the file's own limits")

    export = add(commands.export, "write a query for another solver")
    add_query(export)
    export.add_argument("--to", choices=EXPORT_FORMATS, required=True, help="the format")
    export.add_argument("--out", required=True, metavar="FILE", help="the file to write")

    planet = add(commands.planet, "stand in for the Planet verifier, with its flags and its output")
    planet.add_argument("file", metavar="FILE", help="a .rlv query, or /dev/stdin")
    forms = planet.add_mutually_exclusive_group()
    for flag, to, form in (("smtlib", "smt2", "SMT-LIB"), ("ilp", "lp", "an LP file")):
        forms.add_argument(
            f"--{flag}", dest="form", action="store_const", const=(to, False), help=f"print it as {form}"
        )
        approx_help = "the same, with the linear relaxation"
        forms.add_argument(f"--{flag}Approx", dest="form", action="store_const", const=(to, True), help=approx_help)
    add_search_options(planet)

    standard.declare(add)
    add(commands.warmup, "compile the kernels now, so that no query has to")
    return parser.parse_args(_with_plain_range(arguments))
