"""The named choices that the command line and the API share."""

from typing import Literal, TypeAlias, get_args

Engine: TypeAlias = Literal["auto", "bisect", "branch", "planet", "star", "milp"]
DomainName: TypeAlias = Literal[
    "interval", "symbolic", "relaxed", "zonotope", "zonotope-join", "backsub", "star", "exact"
]
Arithmetic: TypeAlias = Literal["real", "float16", "float32", "float64", "as-written"]
Norm: TypeAlias = Literal["inf", "2", "1"]
ExportFormat: TypeAlias = Literal["smt2", "lp", "rlv", "vnnlib"]

ENGINES: tuple[Engine, ...] = get_args(Engine)
DOMAINS: tuple[DomainName, ...] = get_args(DomainName)
ARITHMETICS: tuple[Arithmetic, ...] = get_args(Arithmetic)
NORMS: tuple[Norm, ...] = get_args(Norm)
EXPORT_FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)
