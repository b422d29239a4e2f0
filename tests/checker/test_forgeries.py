"""Files that no writer makes. Each false claim here is contradicted by onnxruntime."""

from fractions import Fraction

import numpy as np
import pytest
from certificates import certified, claim
from models import IDENTITY, RELU, chain, dense, node, parsed
from search.test_quantized import rounded

import relucid
from relucid import X, Y, box
from relucid.api.claims import claim_to_refute, proof_part, statement_of, witness_part
from relucid.api.queries import as_query
from relucid.checker.arithmetic import Cases
from relucid.core.budget import Budget
from relucid.formats.certificate import Certificate, CertificatePart, Kind, as_bytes
from relucid.search.proofs.steps import ProofStep, bounded, flattened
from relucid.spec.formula import TRUE
from relucid.spec.statement import BOUNDED

FACTOR = "<int32 large = {1000000000}, int32 one = {1}>"


@pytest.fixture
def checked(tmp_path):
    def check(network, formula, part, named="real", **options):
        verdict, path = "sat" if part.witness_type else "unsat", tmp_path / "forged"
        path.write_bytes(as_bytes(Certificate(verdict, named, (part,))))
        return relucid.check(path, network, formula, **options)

    return check


def with_steps(own, step):
    return proof_part(own, flattened([step])[0], {})


def exact(multipliers):
    values = np.array(list(map(Fraction, multipliers.values())))
    return ProofStep(Kind.EXACT, slots=np.array(list(multipliers)), values=values)


def test_a_witness_over_the_reals_must_not_wrap_an_integer(checked):
    nodes = "product = Mul(X, large) is_positive = Greater(product, one) Y = Cast<to = 1>(is_positive)"
    network = relucid.load_network(parsed(f"g (int32[1] X) => (float[1] Y) {FACTOR} {{{nodes}}}"))
    formula = box([2], [3]) & (Y[0] >= 0.5)
    for x in (2, 3):
        part = witness_part(claim(network, formula), (Fraction(x),), "real")
        assert bool(checked(network, formula, part)) == (network(x)[0] >= 0.5) == (x == 2)


def test_a_witness_over_the_reals_must_not_stop_the_runtime(checked):
    nodes = "index = Cast<to = 7>(X) Y = Gather(table, index)"
    network = relucid.load_network(parsed(f"g (float[1] X) => (float[1] Y) <float[2] table = {{3, 4}}> {{{nodes}}}"))
    formula = box([0], [9]) & (Y[0] <= 3.5)
    for x in (0.5, 5):
        part = witness_part(claim(network, formula), (Fraction(x),), "real")
        assert bool(checked(network, formula, part)) == (network(x)[0] <= 3.5) == (x == 0.5)


def test_an_unbounded_integer_may_wrap(checked):
    network = relucid.load_network(parsed(f"g (int32[1] X) => (int32[1] Y) {FACTOR} {{Y = Mul(X, large)}}"))
    assert network(3)[0] <= -1
    assert "wrap around" in checked(network, (X[0] >= 0) & (Y[0] <= -1), CertificatePart(BOUNDED)).reason


def test_a_runtimes_nan_is_in_no_interval_with_one_end(checked):
    network = relucid.load_network(chain([1, 1, 1, 2], node("Sqrt"), RELU, node("MaxPool", kernel_shape=[1, 2])))
    formula = box([-1, -1], 1) & (Y[0] <= -1)
    assert not network([-1, -1])[0] >= 0
    for arithmetic in ("real", "float32"):
        own = claim(network, formula, arithmetic)
        part = with_steps(own, exact({own.margins.stop - 1: 1, own.margins.start - 1: -1}))
        assert bool(checked(network, formula, part, arithmetic)) == (arithmetic == "real")


def test_rationals_do_not_drop_the_allowance_of_a_mask(checked):
    network = relucid.load_network(chain([1, 2], node("Add", np.array([0, -(2.0**101)])), node("Softmax")))
    region = box([0, 2**115], [1, 2**116])
    assert network([0, 2**115]).tolist() == [0, 1]
    own = claim(network, formula := region & (Y[1] >= 0.5))
    assert "mask" in checked(network, formula, with_steps(own, exact({own.margins.stop - 1: 1}))).reason
    own = claim(network, formula := region & (Y[0] >= 0.5))
    assert "mask" in checked(network, formula, witness_part(own, (Fraction(0), Fraction(2**115)), "real")).reason


def test_a_pin_is_fed_as_its_nearest_float_even_at_the_end_of_a_wider_box(checked, tmp_path):
    network, pin = relucid.load_network(chain([1, 1], *rounded(1.4))), Fraction(7, 10) + Fraction(1, 10**9)
    assert network(float(pin))[0] == 0 < network(0.70000005)[0]
    formula = (X[0] >= pin) & (X[0] <= 6) & ((X[0] <= pin) | (X[0] >= 5)) & (Y[0] <= 0.5)
    certified(tmp_path / "witness", network, formula, "sat")
    settled = ProofStep(Kind.TIES, 0, (bounded(ProofStep()),), slots=np.zeros(1, int))
    for step in (ProofStep(Kind.CODES), settled):
        part = with_steps(claim(network, formula, "as-written"), step)
        assert "does not rule out" in checked(network, formula, part, "as-written", arithmetic="as-written").reason


@pytest.mark.parametrize(("bound", "verdict"), [("0.700000001", "unknown"), ("0.70000004", "unsat")])
def test_vnnlib_2_rounds_a_closed_bound_into_the_next_step(tmp_path, bound, verdict):
    """float32 has 0.69999999, whose code is 0, and then 0.70000005."""
    network, query, path = relucid.load_network(chain([1, 1], *rounded(1.4))), tmp_path / "q.vnnlib", tmp_path / "proof"
    assert (network(float(bound))[0] > 0.5) == (verdict == "unsat")
    ports = "(declare-network N (declare-input X float32 [1,1]) (declare-output Y float32 [1,1]))"
    query.write_text(f"(vnnlib-version <2.0>) {ports} (assert (<= {bound} X[0,0] 6)) (assert (<= Y[0,0] 0.5))")
    assert relucid.verify(network, query, timeout=60).verdict == verdict
    own = claim_to_refute(statement_of(*as_query(network, query, Budget(), "as-written")), {})
    path.write_bytes(as_bytes(Certificate("unsat", "as-written", (with_steps(own, ProofStep(Kind.CODES)),))))
    assert bool(relucid.check(path, network, query, arithmetic="as-written")) == (verdict == "unsat")
    ports += "(declare-network M (declare-input U float32 [1,1]) (declare-output V float32 [1,1]))"
    chained = f"(assert (<= {bound} X[0,0] 6)) (assert (== U[0,0] Y[0,0])) (assert (<= V[0,0] 0.5))"
    query.write_text(f"(vnnlib-version <2.0>) {ports} {chained}")
    assert relucid.verify({"N": network, "M": IDENTITY}, query, timeout=60).verdict == verdict


def test_a_pin_is_rounded_before_a_jump_in_a_quantized_network(checked):
    network, pin = relucid.load_network(chain([1, 1], node("Floor"), *rounded(1))), 1 - Fraction(1, 10**10)
    formula = (X[0] >= pin) & (X[0] <= pin) & (Y[0] >= 0.5)
    assert network(float(pin))[0] == 1
    assert relucid.verify(network, formula, attack=False, timeout=60).verdict == "sat"
    part = with_steps(claim(network, formula, "as-written"), bounded(ProofStep()))
    assert "does not rule out" in checked(network, formula, part, "as-written", arithmetic="as-written").reason


@pytest.mark.parametrize("kind", [Kind.BOUND, Kind.CLIP, Kind.FORWARDS, Kind.BACKWARDS])
def test_a_pass_for_a_formula_with_no_comparison(checked, kind):
    part = with_steps(claim(IDENTITY, TRUE), ProofStep(kind, 0, (ProofStep(),)))
    assert "does not rule out" in checked(IDENTITY, TRUE, part).reason


def test_an_end_too_large_for_the_question(tmp_path):
    part, path = CertificatePart(proof=flattened([ProofStep()])[0]), tmp_path / "forged"
    path.write_bytes(as_bytes(Certificate("bracket", "float32", (part,), {"lower": 1e308})))
    question = chain([1, 1, 2, 2], node("Flatten"), dense(np.eye(2, 4))), np.full((1, 1, 2, 2), 0.5)
    assert "too large" in relucid.check(path, relucid.radius, *question, brightness=0.1, epsilon=9).reason


@pytest.mark.parametrize("shape", ["shared entries", "shared entries in a cover", "nested covers"])
def test_a_short_file_stays_within_the_memory(checked, shape):
    formula, zeros = box([0], 1) & (Y[0] >= 0.5), np.zeros(2000, np.int32)
    step = ProofStep(slots=zeros, values=np.zeros(2000))
    if shape == "shared entries":
        for _ in range(10):
            step = ProofStep(Kind.SPLIT, 0, (step, step), 0.75)
    elif shape == "shared entries in a cover":
        step = ProofStep(Kind.COVER, 0, [ProofStep(Kind.NOGOOD, 0, (step,))] * 1000)
    else:
        step = ProofStep()
        for _ in range(400):
            step = ProofStep(Kind.COVER, 0, [ProofStep(Kind.NOGOOD, 0, (step,))])
    network = chain([1, 2000 if shape == "nested covers" else 200], RELU)  # wide enough for so many entries
    assert "--memory" in checked(network, formula, with_steps(claim(network, formula), step), memory=20).reason


COPY = relucid.load_network(chain([1, 1], dense(1)))
FAR_OFF = box([0], [1]) & (Y[0] >= 9)


def comb(teeth, **entries):
    """A path of splits, with a leaf at each."""
    step = ProofStep()
    for number in range(teeth, 0, -1):
        step = ProofStep(Kind.SPLIT, 0, (ProofStep(**entries), step), number / (teeth + 1))
    return with_steps(claim(COPY, FAR_OFF), step)


def test_a_deep_proof_takes_work_in_proportion_to_its_size(checked, monkeypatch):
    copied, join = [], Cases.join
    monkeypatch.setattr("relucid.checker.rules._MOST_WAITING", 8)
    monkeypatch.setattr(Cases, "join", lambda parts: copied.append(sum(map(len, parts))) or join(parts))
    assert checked(COPY, FAR_OFF, comb(1000))
    assert 1000 < sum(copied) < 30_000


def test_steps_may_not_share_a_list_of_repeats(checked):
    assert checked(COPY, FAR_OFF, comb(100, slots=np.zeros(3, np.int32), values=np.zeros(3)))
    repeats = comb(100, slots=np.zeros(1000, np.int32), values=np.zeros(1000))
    assert "too many entries" in checked(COPY, FAR_OFF, repeats).reason


def test_a_cover_has_a_limit_on_its_splits(checked):
    cover = ProofStep(Kind.COVER, slots=np.zeros(2**20 + 1, np.int32))
    with pytest.raises(relucid.InputError, match="1,048,576 splits"):
        checked(COPY, FAR_OFF, with_steps(claim(COPY, FAR_OFF), cover))
