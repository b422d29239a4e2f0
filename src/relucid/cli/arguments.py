"""The command line's grammar. Each module that `_COMMANDS` names declares its own part of it."""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import relucid
from relucid.core.errors import InputError

_COMMANDS = {  # by module, in the order of --help
    "queries": ("verify", "bounds"),
    "certificates": ("check",),
    "classifiers": ("robust", "radius", "reach"),
    "comparison": ("compare",),
    "reduction": ("reduce",),
    "studies": ("study", "tune"),
    "batches": ("batch",),
    "exporting": ("export", "planet"),
    "standard": ("supports", "vnncomp"),
    "first_run": ("demo", "warmup"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Each `add_argument` makes a formatter. Without a width, that imports shutil to measure the terminal.
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=80), **settings)

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def _with_plain_range(arguments: list[str]) -> list[str]:
    """Accept LOW,HIGH too. argparse takes a word such as -1e-3 for an option, unless it starts with a space."""
    if "--range" not in arguments[:-1]:
        return arguments
    at = arguments.index("--range") + 1
    words = [*arguments[at].split(",", 1), *arguments[at + 1 :]]
    return [*arguments[:at], *(f" {end}" for end in words[:2]), *words[2:]]


def _add_traceback(parser: argparse.ArgumentParser) -> None:
    """It may come before the command or after it, so neither parser has a default."""
    traceback_help = "show where an internal failure arose"
    parser.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help=traceback_help)


def parse(arguments: list[str], options: argparse.Namespace) -> None:
    """Fill in `options`."""
    parser = _Parser(prog="relucid", description=relucid.__doc__)
    parser.add_argument("--version", action="version", version=relucid.__version__)
    parser.add_argument("--name", action="version", version="relucid", help="show the verifier's name and exit")
    _add_traceback(parser)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        _add_traceback(subparser)
        return subparser

    # Declaring the other commands would add to the start-up of every query.
    needed = [module for module, commands in _COMMANDS.items() if arguments and arguments[0] in commands]
    for module in needed or _COMMANDS:
        importlib.import_module(f"relucid.cli.{module}").declare(add)
    parser.parse_args(_with_plain_range(arguments), options)
