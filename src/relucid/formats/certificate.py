"""The certificate file: a line that names the version, a line of JSON, and the tables of each part."""

from __future__ import annotations

import gzip
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_CERTIFICATE_BYTES, MAX_CERTIFICATE_DIGITS, MAX_TEXT_BYTES
from relucid.core.options import ARITHMETICS
from relucid.formats.files import PathLike, read_bytes, reading

VERSION = 5
_TITLE = "relucid-certificate"
MOST_ROUNDS = 200  # of clipping, in one BOUND step
_MOST_SPLITS = 2**20  # of one COVER step, since each of its nogoods takes a bit for every split
_INTEGERS = ("kind", "subject", "children", "count", "slots", "values")
STEP = np.dtype([*((name, "<i4") for name in _INTEGERS), ("cut", "<f8")])
_TABLES = {"steps": STEP, "slots": np.dtype("<i4"), "values": np.dtype("<f8")}
_TEXTS = ("way", "network", "query", "witness_type")
_PART_TYPES = dict.fromkeys(_TEXTS, str) | dict.fromkeys(_TABLES, int) | {"rationals": list, "choices": dict}
_HEADER_TYPES = {"verdict": str, "arithmetic": str, "ends": dict, "parts": list}
# Hexadecimal, because Python is slow to read long decimals, and refuses them.
_RATIONAL = re.compile(rf"(-?[0-9a-f]{{1,{MAX_CERTIFICATE_DIGITS}}})/([1-9a-f][0-9a-f]{{0,{MAX_CERTIFICATE_DIGITS}}})")


class Kind(IntEnum):
    CASES = 0
    SPLIT = 1
    POOL = 2
    LEMMAS = 3
    EXACT = 4
    LEAF = 5
    BOUND = 6
    WHOLE = 7
    COVER = 8
    NOGOOD = 9
    CODES = 10
    TIES = 11
    UNSATURATED = 12
    CLIP = 13
    FORWARDS = 14
    BACKWARDS = 15
    BOXES = 16
    CELLS = 17
    EXACT_CENTRES = 18
    TRANSFORMER = 19


_CHILDREN = {
    Kind.SPLIT: 2,
    Kind.POOL: 2,
    Kind.EXACT: 0,
    Kind.LEAF: 0,
    Kind.BOUND: 1,
    Kind.WHOLE: 2,
    Kind.CODES: 0,
    Kind.TIES: 1,
    Kind.UNSATURATED: 0,
    Kind.CLIP: 1,
    Kind.FORWARDS: 1,
    Kind.BACKWARDS: 1,
    Kind.CELLS: 1,
    Kind.EXACT_CENTRES: 1,
    Kind.TRANSFORMER: 1,
}  # where that is fixed


@dataclass(frozen=True, eq=False)
class Proof:
    """A tree of steps, breadth first. Each has `count` entries of `slots`, and of `values` or `rationals`."""

    steps: Array = field(default_factory=lambda: np.zeros(0, STEP))
    slots: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    values: Floats = field(default_factory=lambda: np.zeros(0))
    rationals: tuple[Fraction, ...] = ()

    @cached_property
    def first_child(self) -> Indices:
        children = self.steps["children"].astype(np.intp)
        return len(children) - np.cumsum(children[::-1])[::-1]

    def entries(self, steps: Indices) -> tuple[Indices, Indices, Indices]:
        """For all the entries of these steps: which of them owns it, its slot, and where its value is."""
        own = self.steps[steps]
        owners = np.repeat(np.arange(len(own)), own["count"])
        ranks = np.arange(len(owners)) - (np.cumsum(own["count"]) - own["count"])[owners]
        return owners, self.slots[own["slots"][owners] + ranks].astype(np.intp), own["values"][owners] + ranks


@dataclass(frozen=True, eq=False)
class CertificatePart:
    """What a certificate has for one claim: a proof, a witness, or a way to replace the claim by others."""

    way: str = ""  # if it has one, the parts for those other claims come next
    network: str = ""  # hashes
    query: str = ""
    witness_type: str = ""  # for a witness: the type in which a runtime shows it, or "real"
    proof: Proof = field(default_factory=Proof)  # a witness has no steps, and its inputs are the rationals
    # Among forms of the claim that all say the same, such as the scales of the factors in its products.
    choices: Mapping[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Certificate:
    """Its verdict is "sat", "unsat" or "bracket". A bracket's witness, if it has one, comes before its proof."""

    verdict: str
    arithmetic: str
    parts: tuple[CertificatePart, ...]
    ends: Mapping[str, float] = field(default_factory=dict)  # of a bracket: "lower" and "upper", where certified


def _entry_of(part: CertificatePart) -> dict[str, object]:
    entry = {name: getattr(part, name) for name in _TEXTS} | {name: len(getattr(part.proof, name)) for name in _TABLES}
    entry["rationals"] = [f"{number.numerator:x}/{number.denominator:x}" for number in part.proof.rationals]
    entry["choices"] = {name: list(map(float, numbers)) for name, numbers in part.choices.items()}
    return entry


def as_bytes(certificate: Certificate) -> bytes:
    header = {
        "verdict": certificate.verdict,
        "arithmetic": certificate.arithmetic,
        "ends": {name: float(end) for name, end in certificate.ends.items()},
        "parts": list(map(_entry_of, certificate.parts)),
    }
    tables = (
        np.ascontiguousarray(getattr(part.proof, name), dtype).data
        for part in certificate.parts
        for name, dtype in _TABLES.items()
    )
    return b"".join([f"{_TITLE} {VERSION}\n{json.dumps(header)}\n".encode(), *tables])


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InputError(f"not a valid certificate: {fault}")


def _rational(text: object) -> Fraction:
    match = _RATIONAL.fullmatch(text) if isinstance(text, str) else None
    _require(match, "a rational is malformed or too long")
    assert match
    return Fraction(int(match[1], 16), int(match[2], 16))


def _validate(proof: Proof) -> None:
    kind, subject, children, count, slots, values = (proof.steps[name].astype(np.int64) for name in _INTEGERS)
    _require(all((proof.steps[name] >= 0).all() for name in _INTEGERS) and (proof.slots >= 0).all(), "a negative index")
    _require((kind <= max(Kind)).all(), "a step is of an unknown kind")
    _require(np.isfinite(proof.values).all() and np.isfinite(proof.steps["cut"]).all(), "a number is not finite")
    available = np.where(kind == Kind.EXACT, len(proof.rationals), len(proof.values))
    _require(((slots + count <= len(proof.slots)) & (values + count <= available)).all(), "a step points past a table")
    _require((subject[kind == Kind.BOUND] <= MOST_ROUNDS).all(), f"a step clips more than {MOST_ROUNDS} times")
    _require(all((children[kind == each] == own).all() for each, own in _CHILDREN.items()), "a step lacks a child")
    _require((children == count + 1)[kind == Kind.LEMMAS].all(), "a step lacks a child")
    _require((count[kind == Kind.COVER] <= _MOST_SPLITS).all(), f"a cover has more than {_MOST_SPLITS:,} splits")
    _require((children <= 1)[kind == Kind.NOGOOD].all(), "a nogood has several children")
    is_tree = children.sum() == len(kind) - 1 and (proof.first_child > np.arange(len(kind))).all()
    _require(is_tree, "its steps are not a tree")


def _has_types(entry: object, types: Mapping[str, type]) -> bool:
    return isinstance(entry, dict) and {key: type(each) for key, each in entry.items()} == types


def _are_floats(numbers: object) -> bool:
    return isinstance(numbers, list) and all(type(each) is float and math.isfinite(each) for each in numbers)


def _header(line: bytes, version: int) -> dict[str, Any]:
    """In the form of the latest version. Version 1 has a single part, whose keys stand in the header itself."""
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if version == 1 and isinstance(header, dict):
        own = {name: header.pop(name, None) for name in ("verdict", "arithmetic")}
        header = own | {"ends": {}, "parts": [header | {"way": "", "choices": {}}]}
    _require(_has_types(header, _HEADER_TYPES), "a bad header")
    verdict, ends, parts = header["verdict"], header["ends"], header["parts"]
    _require(verdict in ("sat", "unsat", "bracket"), "a bad header")
    _require(header["arithmetic"] in (*ARITHMETICS, "quantized"), "a bad header")
    _require(ends.keys() <= {"lower", "upper"} and _are_floats([*ends.values()]), "a bad header")
    _require(
        bool(ends) == (verdict == "bracket") and all(_has_types(each, _PART_TYPES) for each in parts), "a bad header"
    )
    _require(all(_are_floats(numbers) for each in parts for numbers in each["choices"].values()), "a bad header")
    return dict(header)


def _part(entry: dict[str, Any], data: bytes, starts: list[int]) -> CertificatePart:
    """`starts` has the place in `data` of each of its tables."""
    steps, slots, values = (
        np.frombuffer(data, dtype, entry[name], start).copy()
        for start, (name, dtype) in zip(starts, _TABLES.items(), strict=True)
    )
    proof = Proof(steps, slots, values, tuple(map(_rational, entry["rationals"])))
    if not (entry["way"] or entry["witness_type"]):
        _validate(proof)
    choices = {name: tuple(numbers) for name, numbers in entry["choices"].items()}
    return CertificatePart(**{name: entry[name] for name in _TEXTS}, proof=proof, choices=choices)


def parse_certificate(data: bytes) -> Certificate:
    title = re.match(rf"{_TITLE} (\d{{1,9}})\n".encode(), data)
    _require(title, f"its first line is not '{_TITLE}' and a version")
    assert title
    if not 1 <= (version := int(title[1])) <= VERSION:
        raise InputError(f"the certificate has version {version}, and this relucid reads versions 1 to {VERSION}")
    at = data.find(b"\n", title.end(), MAX_TEXT_BYTES) + 1
    header, count = _header(data[title.end() : at], version), len(_TABLES)
    sizes = [entry[name] * dtype.itemsize for entry in header["parts"] for name, dtype in _TABLES.items()]
    _require(min(sizes, default=0) >= 0 and at + sum(sizes) == len(data), "it is cut short, or has bytes to spare")
    starts = list(accumulate(sizes, initial=at))
    parts = (_part(entry, data, starts[count * k : count * (k + 1)]) for k, entry in enumerate(header["parts"]))
    return Certificate(header["verdict"], header["arithmetic"], tuple(parts), header["ends"])


def is_certificate(path: PathLike) -> bool:
    """By its first word."""
    with reading(path), (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
        return file.read(len(_TITLE)) == _TITLE.encode()


def read_certificate(path: PathLike) -> Certificate:
    with reading(path):
        return parse_certificate(read_bytes(path, MAX_CERTIFICATE_BYTES))
