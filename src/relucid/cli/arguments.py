"""The command line's grammar."""

import argparse
import math
from typing import NoReturn

import relucid
from relucid.basics.errors import InputError
from relucid.basics.options import ENGINES
from relucid.cli import commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def seconds(text: str) -> float:
    if not 0 <= float(text) <= math.inf:
        raise ValueError(text)
    return float(text)


def _add_search_options(parser: argparse.ArgumentParser, timeout_help: str) -> None:
    parser.add_argument("--timeout", type=seconds, metavar="S", help=timeout_help)
    parser.add_argument("--engine", choices=ENGINES, default="auto", help="how to search (default: auto)")
    parser.add_argument("--no-attack", dest="attack", action="store_false", help="do not run the gradient attack")
    parser.add_argument("--threads", type=int, metavar="N", help="the most cores to use (default: all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="relucid", description=relucid.__doc__)
    parser.add_argument("--version", action="version", version=relucid.__version__)
    parser.add_argument("--name", action="version", version="relucid", help="show the verifier's name and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=getattr(commands, name))
        return subparser

    verify = add("verify", "decide whether any input has the unwanted behaviour that a query describes")
    verify.add_argument("query", metavar="QUERY", help="a .vnnlib or .rlv file, which may be gzipped")
    verify.add_argument("--network", action="append", default=[], metavar="[NAME=]FILE", help="the ONNX model")
    _add_search_options(verify, "give up this many seconds after the start of the process")

    batch = add("batch", "verify every row of a VNN-COMP instances.csv, with one start-up for all")
    batch.add_argument("instances", metavar="INSTANCES.csv", help="rows of network,property,timeout")
    batch.add_argument("--out", required=True, metavar="RESULTS.csv", help="the file to write")
    _add_search_options(batch, "seconds for each row, in place of the file's own limits")

    add("warmup", "compile the kernels now, so that no query has to")
    return parser.parse_args(arguments)
