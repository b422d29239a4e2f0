"""Making, forging and mutating certificates."""

from dataclasses import replace

import numpy as np
import pytest

import relucid
from relucid import InputError
from relucid.api.checking import claim_of
from relucid.api.options import Options
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.core.budget import Budget
from relucid.formats.certificate import Proof, as_bytes, parse_certificate, read_certificate


def certified(path, network, formula, verdict="unsat", **options):
    """The result, and the kinds of step in its certificate."""
    result = relucid.verify(
        network, formula, certificate=path, timeout=60, **{"attack": False, "arithmetic": "real"} | options
    )
    assert result.verdict == verdict, result.reason
    checked = relucid.check(path, network, formula)
    assert checked and (checked.verdict, checked.arithmetic) == (verdict, result.arithmetic), checked.reason
    return result, set(read_certificate(path).proof.steps["kind"].tolist())


def claim(network, formula, arithmetic=None, guide=()):
    return claim_of(relucid.load_network(network), formula, None, Options(arithmetic=arithmetic), "real", guide)


def forge(path, network, formula, **changes):
    """Check the certificate against another claim, with its hashes repaired."""
    own = claim(network, formula, changes.get("arithmetic"))
    forged = replace(read_certificate(path), network=own.network_hash(), query=own.query_hash(), **changes)
    path.with_suffix(".forged").write_bytes(as_bytes(forged))
    return relucid.check(path.with_suffix(".forged"), network, formula)


def mutated(certificate, random):
    """The certificate's bytes, with a few of its steps or of the numbers in its tables changed."""
    proof = certificate.proof
    steps, slots, values = proof.steps.copy(), proof.slots.copy(), proof.values.copy()
    rationals = list(proof.rationals)
    for _ in range(random.integers(1, 4)):
        name = random.choice(["kind", "subject", "count", "slots", "values", "cut", "tables", "tables", "tables"])
        if name != "tables":
            steps[name][random.integers(len(steps))] += random.choice([-2, -1, 1, 3])
            continue
        if len(values):
            values[random.integers(len(values), size=2)] = random.choice([0, -1, 1, 1e-300, 1e9, 1e308, -1e308], 2)
        if len(slots):
            slots[random.integers(len(slots))] += random.choice([-1, 1, 1000])
        if rationals:
            rationals[random.integers(len(rationals))] *= int(random.choice([0, -1, 2]))
    return as_bytes(replace(certificate, proof=Proof(steps, slots, values, tuple(rationals))))


def assert_no_mutation_proves(path, network, false_formula, random, count=20):
    """Neither the proof in this file, nor any of so many mutations of it, proves a claim that is false."""
    assert not forge(path, network, false_formula)
    original, rejected = read_certificate(path), 0
    target = claim(network, false_formula, original.arithmetic, original.guide)
    for _ in range(count):
        with pytest.raises((Rejected, InputError)) as failure, np.errstate(all="ignore"):
            Checker(target, parse_certificate(mutated(original, random)).proof, Budget()).check()
        rejected += failure.type is Rejected
    assert rejected >= count // 8  # or else only the reader was tested
