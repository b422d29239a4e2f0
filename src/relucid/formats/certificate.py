"""The certificate file: a line that names the version, a line of JSON, and three tables. See docs/certificates.md."""

from __future__ import annotations

import gzip
import json
import math
import os
import re
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import FLOAT_TYPES, Array, Floats, Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_CERTIFICATE_BYTES, MAX_CERTIFICATE_DIGITS, MAX_TEXT_BYTES
from relucid.formats.files import PathLike, read_bytes, reading

VERSION = 2
_TITLE = "relucid-certificate"
MOST_ROUNDS = 200  # of clipping, in one BOUND step
_INTEGERS = ("kind", "subject", "children", "count", "slots", "values")
STEP = np.dtype([*((name, "<i4") for name in _INTEGERS), ("cut", "<f8")])
_TABLES = {"steps": STEP, "slots": np.dtype("<i4"), "values": np.dtype("<f8")}
_TEXTS = ("verdict", "arithmetic", "network", "query", "witness_type")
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


_CHILDREN = {
    Kind.SPLIT: 2,
    Kind.POOL: 2,
    Kind.EXACT: 0,
    Kind.LEAF: 0,
    Kind.BOUND: 1,
    Kind.WHOLE: 2,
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
class Certificate:
    """For `sat`, the proof has no steps, and its rationals are the witness."""

    verdict: str
    arithmetic: str
    network: str  # hashes
    query: str
    witness_type: str  # the type in which a runtime shows the witness, or "real"; empty for `unsat`
    proof: Proof
    guide: tuple[float, ...] = ()  # the lower and then the upper ends of the box that the graph was rewritten for


def as_bytes(certificate: Certificate) -> bytes:
    proof = certificate.proof
    header = {name: getattr(certificate, name) for name in _TEXTS}
    header |= {name: len(getattr(proof, name)) for name in _TABLES}
    header["rationals"] = [f"{number.numerator:x}/{number.denominator:x}" for number in proof.rationals]
    header["guide"] = list(certificate.guide)
    tables = (np.ascontiguousarray(getattr(proof, name), dtype).data for name, dtype in _TABLES.items())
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
    is_tree = children.sum() == len(kind) - 1 and (proof.first_child > np.arange(len(kind))).all()
    _require(is_tree, "its steps are not a tree")


def parse_certificate(data: bytes) -> Certificate:
    title = re.match(rf"{_TITLE} (\d{{1,9}})\n".encode(), data)
    _require(title, f"its first line is not '{_TITLE}' and a version")
    assert title
    if not 1 <= (version := int(title[1])) <= VERSION:
        raise InputError(f"the certificate has version {version}, and this relucid reads versions 1 to {VERSION}")
    at = data.find(b"\n", title.end(), MAX_TEXT_BYTES) + 1
    try:
        header = json.loads(data[title.end() : at])
    except (ValueError, RecursionError):
        header = None
    types = dict.fromkeys(_TEXTS, str) | dict.fromkeys(_TABLES, int) | {"rationals": list, "guide": list}
    if version == 1 and isinstance(header, dict):
        header["guide"] = []
    _require(isinstance(header, dict) and {key: type(each) for key, each in header.items()} == types, "a bad header")
    _require(header["verdict"] in ("sat", "unsat") and header["arithmetic"] in ("real", *FLOAT_TYPES), "a bad header")
    _require(all(type(end) is float and math.isfinite(end) for end in header["guide"]), "a bad header")
    sizes = [header[name] * dtype.itemsize for name, dtype in _TABLES.items()]
    _require(min(sizes) >= 0 and at + sum(sizes) == len(data), "it is cut short, or has bytes to spare")
    steps, slots, values = (
        np.frombuffer(data, dtype, header[name], at + sum(sizes[:number])).copy()
        for number, (name, dtype) in enumerate(_TABLES.items())
    )
    proof = Proof(steps, slots, values, tuple(map(_rational, header["rationals"])))
    if header["verdict"] == "unsat":
        _validate(proof)
    return Certificate(**{name: header[name] for name in _TEXTS}, proof=proof, guide=tuple(header["guide"]))


def is_certificate(path: PathLike) -> bool:
    """By its first word."""
    with reading(path), (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
        return file.read(len(_TITLE)) == _TITLE.encode()


def read_certificate(path: PathLike) -> Certificate:
    with reading(path):
        return parse_certificate(read_bytes(path, MAX_CERTIFICATE_BYTES))
