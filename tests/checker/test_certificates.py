"""Every verdict gets a certificate that checks, and no false claim has one, whatever is in the file."""

import itertools
import json
import os
import time
from fractions import Fraction

import numpy as np
import onnx
import pytest
from certificates import assert_no_mutation_proves, certified, claim, forge, proof_in
from models import IDENTITY, RELU, chain, dense, node, perceptron, run, save, unit_box, vnnlib
from oracle import TinyNetwork, random_query

import relucid
from relucid import InputError, X, Y, all_of, any_of, box
from relucid.checker.node_rule import Rejected
from relucid.checker.pools import least_of_pool
from relucid.checker.rules import Checker, whole_query
from relucid.cli import run as command
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind, Proof, parse_certificate
from relucid.ops import Affine, Maximum, PiecewiseLinear, maps
from relucid.search import heuristics
from relucid.search.branch import engine as branch
from relucid.search.proofs.steps import ProofStep, bounded, flattened

ENGINES = ("bisect", "branch", "planet")
RAMP = chain([1, 1], dense(1), RELU)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "proof.cert"


@pytest.mark.parametrize("seed", range(int(os.environ.get("RELUCID_TEST_SEEDS", 30))))
def test_random_queries_get_the_true_verdict_and_a_certificate(seed, path, monkeypatch):
    tiny, build = random_query(seed)
    query, expected = (relucid.load_network(tiny.onnx()), build(X, Y, all_of, any_of, Fraction)), tiny.verdict(build)
    for engine in ENGINES:
        certified(path, *query, expected, engine=engine)
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    certified(path, *query, expected, engine="branch")


@pytest.mark.parametrize("seed", range(12))
def test_no_mutation_proves_a_claim_that_is_false_at_a_single_point(seed, path):
    random = np.random.default_rng(seed)
    tiny = TinyNetwork(random)
    ends = -np.ones(tiny.inputs), np.ones(tiny.inputs)
    top, room = tiny.largest(*ends, [1, -1]), Fraction(seed % 2, 1000)
    true, false = box(*ends) & (Y[0] - Y[1] > top + room), box(*ends) & (Y[0] - Y[1] >= top)
    certified(path, tiny.onnx(), true, engine=ENGINES[seed % 3])
    assert forge(path, tiny.onnx(), true)
    assert "does not rule out" in forge(path, tiny.onnx(), false).reason
    assert_no_mutation_proves(path, tiny.onnx(), false, random, 40)
    for weights in (tiny.layers[0][1], tiny.layers[-1][2], tiny.head[1]):
        weights.flat[0] += 2.0 ** -random.integers(1, 20)
        if tiny.largest(*ends, [1, -1]) > top + room:
            assert not forge(path, tiny.onnx(), true)
            assert "another network" in relucid.check(path, tiny.onnx(), true).reason


@pytest.mark.parametrize("seed", range(24))
def test_intervals_hold_the_exact_values_whatever_the_multipliers(seed):
    """On ill-conditioned networks, after bounding and after lemmas that are made of random numbers."""
    random = np.random.default_rng(seed)
    tiny = TinyNetwork(random)
    for _, weights, bias in tiny.layers:
        weights *= 10.0 ** random.integers(-6, 7, weights.shape) * random.random(weights.shape)
        bias *= 10.0 ** random.integers(-6, 7, bias.shape)
    low = random.normal(size=tiny.inputs)
    widths = 0, 1e-9, 3
    high = low + random.random(tiny.inputs) * widths[seed % 3]
    own = claim(tiny.onnx(), box(low, high) & (Y[0] <= 10**40))
    elements, slots = np.repeat(np.arange(own.element_count), 6), np.arange(own.slot_count)
    lemmas = [
        ProofStep(slots=some, values=random.normal(size=len(some)))
        for some in (slots[random.random(len(slots)) < 0.1] for _ in elements)
    ]
    step = ProofStep(
        Kind.LEMMAS, 0, [*lemmas, bounded(ProofStep())], slots=elements, values=np.resize([1.0, -1.0], len(elements))
    )
    with np.errstate(all="ignore"):
        ((_, case),) = Checker(own, flattened([bounded(step)])[0], Budget()).unproved(own.goal, whole_query(own))
    points = np.clip(low + (high - low) * random.uniform(-1, 2, (16, tiny.inputs)), low, high)
    for number, values in own.graph.evaluate(np.vectorize(Fraction)(points.T)).items():
        least, most = (ends[0, own.spans[number], None].astype(object) for ends in (case.low, case.high))
        assert (least <= values).all() and (values <= most).all()


def test_a_pool_is_minimised_exactly():
    random = np.random.default_rng(0)
    for _ in range(200):
        (low, high), may_win = np.sort(random.integers(-3, 4, (2, 3)), axis=0), random.random(3) < 0.7
        a, p = random.integers(-4, 5), random.integers(-4, 5, 3)
        points = map(np.array, itertools.product(*map(range, low, high + 1)))
        values = [a * z.max() - p @ z for z in points if (z[may_win] == z.max()).any()]
        assert least_of_pool(np.array(a), p, low, high, may_win) == min(values, default=0)


def test_every_option_needs_its_case():
    own = claim(RAMP, (box(0, 1) | box(5, 6)) & (Y[0] >= 3))
    for count, fault in ((1, "not those of the query"), (2, "does not rule out")):
        proof = flattened([ProofStep(Kind.CASES, 0, [bounded(ProofStep()) for _ in range(count)])])[0]
        with pytest.raises(Rejected, match=fault), np.errstate(all="ignore"):
            Checker(own, proof, Budget()).check()


def near_the_top(model, size, radius, share):
    """A query that is unsat, but out of the reach of plain bounds."""
    region = box(np.full(size, -radius), radius)
    seen = run(model, radius * np.random.default_rng(0).choice([-1, 1], (300, size)))[:, 0].max()
    plain = relucid.bounds(model, region, "backsub").upper.ravel()[0]
    return region & (Y[0] >= float(seen + share * (plain - seen)))


@pytest.mark.parametrize("engine", ENGINES)
def test_convolutions_pools_and_residual_sums(engine, path):
    weights = np.random.default_rng(1).normal
    steps = [node("Conv", weights(size=(2, 1, 2, 2)), weights(size=2), pads=[1, 1, 0, 0]), node("Relu", name="skip")]
    steps += [node("Conv", weights(size=(2, 2, 1, 1))), node("Clip", -1.0, 1.0), node("Add", "skip")]
    steps += [node("MaxPool", kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1]), node("Flatten")]
    model = chain([1, 1, 3, 3], *steps, dense(weights(size=(2, 8))))
    formula = near_the_top(model, 9, 0.3, 0.6)
    for arithmetic in ("real", "float32"):
        assert len(certified(path, model, formula, engine=engine, arithmetic=arithmetic)[1]) >= 2


@pytest.mark.parametrize("engine", ["branch", "planet"])
def test_tightened_bounds_become_lemmas_and_the_engines_own_multipliers_close_the_leaves(engine, path, monkeypatch):
    monkeypatch.setattr(branch, "_is_worth_tightening", lambda _, __, each, ___: each.splits <= 8)
    model = perceptron(3, 12, 16, 16, 16, 1)
    result, kinds = certified(path, model, near_the_top(model, 12, 0.5, 0.15), engine=engine)
    assert {Kind.LEMMAS, Kind.NOGOOD} <= kinds
    assert "mended leaves" not in result.statistics


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "formula",
    [
        box(-2, 1) & (Y[0] > 1),
        (X[0] >= -2) & (X[0] < Fraction(1, 10)) & (Y[0] >= Fraction(1, 10)),
        (X[0] > Fraction(1, 3)) & (X[0] < Fraction(1, 3)),
    ],
)
def test_zero_margins_get_rational_multipliers(engine, formula, path):
    assert Kind.EXACT in certified(path, RAMP, formula, engine=engine)[1]


def test_a_real_proof_is_none_for_float32(path):
    model = chain([1, 1], dense(1, [2.0**24]), RELU, dense(1, [-(2.0**24)]))
    formula = box(0.7, 0.8) & (Y[0] <= 0.5)
    certified(path, model, formula)
    assert "does not rule out" in forge(path, model, formula, arithmetic="float32").reason
    assert "made for real" in relucid.check(path, model, formula, arithmetic="float32").reason
    certified(path, RAMP, box(-1, 1) & (Y[0] < 0), arithmetic="float32")


SUM = chain([1, 2], dense([1, 1]), RELU)
TRIANGLE = (X[0] >= 0) & (X[1] >= 0) & (X[0] + X[1] <= 1)
DIAMOND = all_of(a * X[0] + b * X[1] <= 1 for a in (-1, 1) for b in (-1, 1))
STRIPES = all_of(any_of([X[0] <= Fraction(k, 20), X[0] >= Fraction(2 * k + 1, 40)]) for k in range(9))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "region",
    [
        TRIANGLE,
        DIAMOND,
        box([0, 0], [1, 0]) | box([-5, 1], [0, 1]) | box([2, 2], [1, 1]),
        box([0, 0], [1, 1]) & ((X[0] + X[1] <= 1) | (Y[0] <= 0.5)),
        box([0, 0], [0.5, 0.5]) & STRIPES,
    ],
)
def test_regions_and_constraints_among_inputs(engine, region, path):
    certified(path, SUM, region & (Y[0] >= 1), "sat", engine=engine)
    certified(path, SUM, region & (Y[0] > 1), engine=engine)
    assert not forge(path, SUM, region & (Y[0] >= 1))
    assert not forge(path, SUM, (region | box([3, 3], [3, 3])) & (Y[0] > 1))


@pytest.mark.parametrize("engine", ["branch", "planet"])
def test_a_product_of_disjunctions_is_not_expanded(engine, path):
    model = chain([1, 2], dense([[1, 0], [0, 1], [1, 1]]), RELU)
    either = all_of((Y[0] <= Fraction(k, 30)) | (Y[1] <= Fraction(k, 31)) for k in range(1, 30))
    certified(path, model, box([0, 0], [1, 1]) & either & (Y[2] >= 1.5), engine=engine)
    assert len(proof_in(path).steps) < 200


def test_bisection_of_a_network_too_large_for_the_kernel(path, monkeypatch):
    monkeypatch.setattr("relucid.bounding.triangular_form.MOST_CELLS", 1500)
    model = perceptron(0, 2, 24, 24, 1)
    certified(path, model, near_the_top(model, 2, 1.0, 0.1), engine="bisect")
    assert set(proof_in(path).steps["kind"]) == {Kind.SPLIT, Kind.BOUND, Kind.LEAF}


def test_a_query_that_no_input_meets(path):
    for formula in (any_of([]), (X[0] + X[1] <= 0) & (X[0] + X[1] >= 1)):
        certified(path, SUM, formula)
    assert not forge(path, SUM, all_of([]))


def test_witnesses_are_replayed(path):
    formula = box([Fraction(1, 10), 0], [Fraction(1, 10), 1]) & (Y[0] >= 1)
    certified(path, SUM, formula, "sat")
    for point in ([Fraction(1, 10), 0], [Fraction(1, 10), 2], [Fraction(1, 10), Fraction(19, 20)], [1], [0, 10**400]):
        assert not forge(path, SUM, formula, proof=Proof(rationals=tuple(map(Fraction, point))))
    result, _ = certified(path, IDENTITY, box(0, 1) & (3 * Y[0] == 1), "sat")
    assert result.witness.element_type == "real"
    assert not forge(path, IDENTITY, box(0, 1) & (3 * Y[0] > 1))


def test_the_checker_calls_none_of_the_operators_own_arithmetic(path, monkeypatch):
    tiny = TinyNetwork(np.random.default_rng(5))
    network, ends = relucid.load_network(tiny.onnx()), (-np.ones(tiny.inputs), np.ones(tiny.inputs))
    formula = box(*ends) & (Y[0] > tiny.largest(*ends, [1, 0]))
    certified(path, network, formula)
    kinds = Affine, Maximum, PiecewiseLinear, maps.Dense, maps.Sparse
    for kind in kinds:
        for name in {name for name in dir(kind) if callable(getattr(kind, name)) and name[0] != "_"}:
            if name not in ("entries", "entries_of", "with_weights"):
                monkeypatch.setattr(kind, name, None)
    assert relucid.check(path, network, formula)


def test_weights_in_another_file_count(path, tmp_path):
    model, formula = tmp_path / "net.onnx", box([0, 0], [1, 1]) & (Y[0] >= 3)

    def store(weight):
        (tmp_path / "w").unlink(missing_ok=True)
        onnx.save(chain([1, 2], dense([1, weight])), model, save_as_external_data=True, location="w", size_threshold=0)
        return model.read_bytes()

    first = store(1)
    certified(path, model, formula)
    assert store(1.5) == first
    assert "another network" in relucid.check(path, model, formula).reason
    with pytest.raises(InputError, match="not overwritten"):
        relucid.verify(model, formula, certificate=tmp_path / "w")


def test_rlv_and_two_networks_in_float32(path, tmp_path):
    rlv = tmp_path / "q.rlv"
    rlv.write_text(
        "Input x\nReLU a 0 .1 x\nReLU b 0 -1 x\nMaxPool m a b\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= .2 1 m"
    )
    certified(path.with_suffix(".gz"), rlv, None)
    ports = "(declare-input {0}X float32 [1,1]) (declare-output {0}Y float32 [1,1])"
    text = f"(vnnlib-version <2.0>) (declare-network f {ports.format('f')})"
    text += f"(declare-network g (equal-to f) {ports.format('g')})"
    assertions = [f"({sign} {name}X[0,0] {end})" for name in "fg" for sign, end in ((">=", "-1.0"), ("<=", "1.0"))]
    assertions += ["(<= (- fX[0,0] gX[0,0]) 0.1)", "(<= (- gX[0,0] fX[0,0]) 0.1)"]
    for gap, verdict in (("0.05", "sat"), ("0.2", "unsat")):
        lines = [*assertions, f"(>= (- fY[0,0] gY[0,0]) {gap})"]
        query = save(tmp_path, RAMP, text + "".join(f"(assert {each})" for each in lines))
        assert certified(path, *query, verdict, arithmetic=None)[0].arithmetic == "float32"
    relucid.verify(*query, certificate=path, arithmetic="real")
    assert not relucid.check(path, *query)
    assert relucid.check(path, *query, arithmetic="real").arithmetic == "real"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (RAMP, {"engine": "milp"}, "one of the engines"),
        (RAMP, {"domain": "interval"}, "no domain"),
    ],
)
def test_refusals_and_time_outs_leave_no_file(model, options, message, path):
    formula = box(0, 1) & (Y[0] >= 2)
    certified(path, RAMP, formula)
    with pytest.raises(InputError, match=message):
        relucid.verify(model, formula, certificate=path, **options)
    assert not path.exists()
    certified(path, RAMP, formula)
    assert relucid.verify(RAMP, formula, certificate=path, timeout=0).verdict == "timed-out"
    assert not list(path.parent.iterdir())


def test_a_verdict_that_cannot_be_certified_is_not_given(path, monkeypatch):
    formula = box(0, 1) & (Y[0] >= 0.5)
    monkeypatch.setattr(relucid.search.solve.Decision, "drive", lambda *_: None)  # an engine that wrongly says unsat
    result = relucid.verify(RAMP, formula, certificate=path, timeout=60)
    assert result.verdict == "unknown" and "no certificate" in result.reason and not path.exists()


def test_damaged_files_are_refused_or_still_true(path):
    formula, random = box(-2, 1) & (Y[0] > 1), np.random.default_rng(0)
    certified(path, RAMP, formula, engine="branch")
    data, false = path.read_bytes(), claim(RAMP, box(-2, 1) & (Y[0] >= 1))
    title, header, tables = data.split(b"\n", 2)
    damaged = [b"", data + b"\0", title + b"\n" + b"[" * 10**5 + b"\n", *(data[:end] for end in range(0, len(data), 7))]
    for name in json.loads(header):
        for value in (None, -1, 10**30, "1/0", ["1/0"], [1], True):
            damaged.append(b"\n".join([title, json.dumps(json.loads(header) | {name: value}).encode(), tables]))
    for at in random.integers(len(data), size=300):
        damaged.append(data[:at] + random.bytes(1) + data[at + 1 :])
    for each in damaged:
        with pytest.raises((InputError, Rejected)), np.errstate(all="ignore"):
            Checker(false, parse_certificate(each).parts[0].proof, Budget()).check()
    with pytest.raises(InputError, match="version 6"):
        parse_certificate(data.replace(b"certificate 5", b"certificate 6"))


def test_the_commands(path, tmp_path, capsys):
    def status(*words):
        code = command([*map(str, words), "--network", str(model)], time.monotonic())
        return code, *capsys.readouterr()

    model, query = save(tmp_path, SUM, vnnlib(2, 1, *unit_box(2), "(>= Y_0 3)"))
    assert status("verify", query, "--certificate", path)[:2] == (0, "unsat\n")
    assert status("check", path, query)[:2] == (0, "valid: unsat, real\n")
    assert json.loads(status("check", path, query, "--json")[1])["holds"] is True
    assert status("check", path, query, "--timeout", 0)[:2] == (1, "invalid\n")
    query.write_text(vnnlib(2, 1, *unit_box(2), "(>= Y_0 4)"))
    assert status("check", path, query) == (
        1,
        "invalid\n",
        "The certificate does not hold: it was made for another query.\n",
    )
    for words in (
        ["check", query, query],
        ["check", tmp_path / "none", query],
        ["verify", query, "--certificate", query],
        ["verify", query, "--certificate", tmp_path / "no" / "folder"],
    ):
        code, out, error = status(*words)
        assert (code, out, error.count("\n")) == (2, "", 1)
