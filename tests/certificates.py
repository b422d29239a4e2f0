"""Making, forging and mutating certificates."""

from dataclasses import replace

import numpy as np
import pytest

import relucid
from relucid import InputError
from relucid.api.claims import claim_to_refute, query_statement
from relucid.api.options import Options
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import Checker
from relucid.core.budget import Budget
from relucid.formats.certificate import Proof, as_bytes, parse_certificate, read_certificate


def _if_it_covers_less(arithmetic):
    """`check` must be asked for such an arithmetic."""
    return arithmetic if arithmetic == "as-written" else None


def certified(path, network, formula, verdict="unsat", **options):
    """The result, and the kinds of step in its certificate."""
    result = relucid.verify(
        network, formula, certificate=path, timeout=60, **{"attack": False, "arithmetic": "real"} | options
    )
    assert result.verdict == verdict, result.reason
    checked = relucid.check(path, network, formula, arithmetic=_if_it_covers_less(result.arithmetic))
    assert checked and (checked.verdict, checked.arithmetic) == (verdict, result.arithmetic), checked.reason
    return result, {kind for part in read_certificate(path).parts for kind in part.proof.steps["kind"].tolist()}


def proof_in(path):
    """The proof or the witness of a certificate that has only one."""
    (part,) = (part for part in read_certificate(path).parts if not part.way)
    return part.proof


def claim(network, formula, arithmetic=None, **choices):
    arithmetic = None if arithmetic == "quantized" else arithmetic  # no option has that name
    statement = query_statement(relucid.load_network(network), formula, None, Options(arithmetic=arithmetic), "real")
    return claim_to_refute(statement, choices)


def forge(path, network, formula, arithmetic=None, **changes):
    """Check a certificate of one part against another claim, with its hashes repaired and `changes` to that part."""
    own, original = claim(network, formula, arithmetic), read_certificate(path)
    (part,) = original.parts
    part = replace(part, network=own.network_hash(), query=own.query_hash(), **changes)
    forged = replace(original, arithmetic=arithmetic or original.arithmetic, parts=(part,))
    path.with_suffix(".forged").write_bytes(as_bytes(forged))
    return relucid.check(
        path.with_suffix(".forged"), network, formula, arithmetic=_if_it_covers_less(forged.arithmetic)
    )


def mutated(certificate, random):
    """The certificate's bytes, with a few of the steps or of the numbers of its last part changed."""
    *others, part = certificate.parts
    proof = part.proof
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
    return as_bytes(
        replace(certificate, parts=(*others, replace(part, proof=Proof(steps, slots, values, tuple(rationals)))))
    )


def assert_no_mutation_proves(path, network, false_formula, random, count=20):
    """Neither the proof in this file, nor any of so many mutations of it, proves a claim that is false."""
    assert not forge(path, network, false_formula)
    original, rejected = read_certificate(path), 0
    target = claim(network, false_formula, original.arithmetic, **original.parts[-1].choices)
    for _ in range(count):
        with pytest.raises((Rejected, InputError)) as failure, np.errstate(all="ignore"):
            Checker(target, parse_certificate(mutated(original, random)).parts[-1].proof, Budget()).check()
        rejected += failure.type is Rejected
    assert rejected >= count // 8  # or else only the reader was tested
