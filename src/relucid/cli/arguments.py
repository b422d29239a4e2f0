"""The command line's grammar. Each module that `_COMMANDS` names declares its own part of it."""

import argparse
import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import relucid
from relucid.core.errors import InputError

# What a user may want to do, and the commands for it, each with its module. This is the order of --help.
_COMMANDS = {
    "decide a property in a file": {"verify": "queries", "batch": "batches", "check": "certificates"},
    "ask what can change a prediction": {
        "robust": "classifiers",
        "radius": "classifiers",
        "fair": "features",
        "features": "features",
    },
    "ask how the outputs behave over a region": {
        "bounds": "queries",
        "maximize": "extremes",
        "minimize": "extremes",
        "reach": "classifiers",
    },
    "ask how the outputs change with the inputs": {"monotone": "slopes", "lipschitz": "slopes"},
    "make a network smaller, and compare it with the original": {
        "reduce": "reduction",
        "compare": "comparison",
        "study": "studies",
        "tune": "studies",
    },
    "work with other tools": {
        "export": "exporting",
        "planet": "exporting",
        "supports": "standard",
        "vnncomp": "standard",
    },
    "get started": {"demo": "first_run", "warmup": "first_run"},
}
_MODULES = {command: module for group in _COMMANDS.values() for command, module in group.items()}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Each `add_argument` makes a formatter. Without a width, that imports shutil to measure the terminal.
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=80), **settings)
        self.summaries: dict[str, str] = {}  # of its commands

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_help() + (self._grouped_commands() if self.summaries else "")

    def _grouped_commands(self) -> str:
        """A parser that is never run lays them out, because argparse has no groups of commands."""
        import textwrap  # only --help needs it

        listing = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
        for purpose, commands in _COMMANDS.items():
            group = listing.add_argument_group(f"to {purpose}")
            for command in commands:
                group.add_argument(command, help=self.summaries[command])
        return "\ncommands:\n" + textwrap.indent(listing.format_help(), "  ")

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
    """`--traceback` may come before the command or after it, so neither parser has a default."""
    traceback_help = "show where an internal failure arose"
    parser.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help=traceback_help)


def parse(arguments: list[str], options: argparse.Namespace) -> None:
    """Fill in `options`."""
    options.certificate, options.is_checking = None, False
    if arguments[:1] == ["check"] and arguments[2:] and arguments[2] in _MODULES and not os.path.isfile(arguments[2]):
        from relucid.cli.certificates import check_instead

        parse(arguments[2:], options)
        check_instead(options, arguments[1])
        return
    parser = _Parser(prog="relucid", description=relucid.__doc__)
    parser.add_argument("--version", action="version", version=relucid.__version__)
    parser.add_argument("--name", action="version", version="relucid", help="show the verifier's name and exit")
    _add_traceback(parser)
    commands_help = "one of those below; each has its own --help"
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", help=commands_help)

    def add(command: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(command.__name__, description=summary)
        parser.summaries[command.__name__] = summary
        subparser.set_defaults(command=command)
        _add_traceback(subparser)
        return subparser

    # Declaring the other commands would add to the start-up of every query.
    needed = [_MODULES[name] for name in arguments[:1] if name in _MODULES]
    for module in needed or dict.fromkeys(_MODULES.values()):
        importlib.import_module(f"relucid.cli.{module}").declare(add)
    _, left_over = parser.parse_known_args(_with_plain_range(arguments), options)
    if left_over:
        lacks_a_network = getattr(options, "network", None) == [] and not left_over[0].startswith("-")
        hint = "; the model goes after --network" if lacks_a_network else ""
        raise InputError(
            f"unrecognized arguments: {' '.join(left_over)}{hint} (see 'relucid {options.command.__name__} --help')"
        )
