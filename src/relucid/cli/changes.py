"""The options of `robust` and `radius` for tables, regressors, lighting and patches."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from relucid.cli.expectations import share
from relucid.cli.shared import FEATURES_HELP, given
from relucid.core.errors import InputError, quoted


def _sides(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise ArgumentTypeError(f"{text!r} is not a size in pixels, such as 3 or 2x5")
    return int(match[1]), int(match[2] or match[1])


def add_changes(parser: ArgumentParser) -> None:
    change_help = "can an output move by more than T? (default: can the class change?)"
    parser.add_argument("--max-change", type=float, metavar="T", help=change_help)
    group = parser.add_argument_group("tables")
    group.add_argument("--features", metavar="FILE", help=FEATURES_HELP)
    vary_help = "a feature's tolerance: a number, a percentage of its value, or any; with no name, all other numbers'"
    group.add_argument("--vary", nargs="+", action="extend", metavar="[NAME=]AMOUNT", help=vary_help)
    group = parser.add_argument_group("pictures")
    group.add_argument(
        "--brightness", type=share, metavar="B", help="shift all pixels by up to this share of the range"
    )
    group.add_argument("--contrast", type=share, metavar="C", help="change the contrast by up to this share, as in 0.2")
    patch_help = "the noise is in one patch of N x N or HxW pixels, anywhere; without --epsilon, it has any values"
    group.add_argument("--patch", type=_sides, metavar="N|HxW", help=patch_help)


def of(options: Namespace) -> dict[str, Any]:
    """The changes that the command line asks for, as keyword arguments."""
    named = given(options, "max_change", "features", "brightness", "contrast", "patch")
    for text in options.vary or ():
        name, _, amount = text.rpartition("=")
        if (name := name or "*") in named.setdefault("vary", {}):
            raise InputError(f"--vary gives {quoted(name)} twice")
        named["vary"][name] = amount
    return named
