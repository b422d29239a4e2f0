"""The options that say how data is read, and what a model's file does not say."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace, _ArgumentGroup
from typing import Any

from relucid.cli.shared import given, list_of, lists


def class_name(text: str) -> int | str:
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def add_data_options(parser: ArgumentParser, reads_files: bool = True) -> None:
    group = parser.add_argument_group("inputs")
    range_help = "the least and greatest value of any input, before --mean and --std (default: 0 1)"
    group.add_argument("--range", nargs=2, type=float, default=(0, 1), metavar=("LOW", "HIGH"), help=range_help)
    add_model_options(group)
    if not reads_files:
        parser.set_defaults(divide_by=None, label_column=None, ignore_columns=None, decimal=None)
        return
    group.add_argument("--divide-by", type=float, metavar="N", help="divide every value (default: only pixels, by 255)")
    add_column_options(group)


def add_model_options(group: _ArgumentGroup) -> None:
    mean_help = "the model takes (x - M) / S: one number, or one for each channel or input"
    group.add_argument("--mean", **list_of(float, "M"), help=mean_help)
    group.add_argument("--std", **list_of(float, "S"), help="see --mean")
    group.add_argument("--channels", choices=("first", "last"), help="where a model with a flat input has its colours")
    group.add_argument("--class-names", **list_of(class_name, "NAME"), help="one for each score (default: the model's)")
    threshold_help = "a model with one output gives its second class above T, such as 0.5, or 0 for a logit"
    group.add_argument("--threshold", type=float, metavar="T", help=threshold_help)


def add_column_options(group: _ArgumentGroup) -> None:
    column_help = "a table's column of labels: its name, its position from 0, first, last or none"
    group.add_argument("--label-column", metavar="NAME", help=column_help)
    group.add_argument("--ignore-columns", **list_of(str, "NAME"), help="those that are neither inputs nor labels")
    group.add_argument("--decimal", choices=("point", "comma"), help="a table's decimal mark, if it could be either")


def model_options(options: Namespace) -> dict[str, Any]:
    return given(options, "channels", "threshold") | lists(options, "mean", "std", "class_names")


def column_options(options: Namespace) -> dict[str, Any]:
    return given(options, "label_column", "decimal") | lists(options, "ignore_columns")


def data_options(options: Namespace) -> dict[str, Any]:
    scale = given(options, "divide_by") | {"value_range": tuple(options.range)}
    return model_options(options) | column_options(options) | scale
