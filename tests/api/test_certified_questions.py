"""Certificates for the questions other than `verify`: each holds for its own question, and for no false one."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from certificates import mutated
from commands import call
from models import RELU, chain, dense, node, parsed

import relucid
from relucid import InputError, X, box
from relucid.api import checking
from relucid.formats.certificate import CertificatePart, as_bytes, read_certificate

# Class 0 leads by 1 - x - y, so from (0.25, 0.25) the class changes at a distance of 0.25, 0.25 sqrt(2) and 0.5.
HINGE = (dense(np.eye(2)), RELU, dense([[0, 0], [1, 1]], [1, 0]))
CENTRE = np.full(2, 0.25, np.float32)
RADII = {"inf": 0.25, 2: 0.25 * 2**0.5, 1: 0.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answer.cert"


def answered(path, question, *arguments, **options):
    """The answer, which `check` must confirm from the same question."""
    answer = question(*arguments, certificate=path, timeout=60, **options)
    checked = relucid.check(path, question, *arguments, **options)
    assert checked, (answer.reason, checked.reason)
    if isinstance(answer, relucid.Bracket):
        assert (checked.verdict, checked.lower, checked.upper) == ("bracket", answer.lower, answer.upper)
    else:
        assert checked.verdict == answer.verdict
    assert checked.arithmetic == answer.arithmetic
    return answer


@pytest.fixture
def no_hashes(monkeypatch):
    """So that only the proof or the witness itself can give a certificate away."""
    monkeypatch.setattr(checking, "_compare_hashes", lambda *_: None)


def assert_never_proves(path, question, *arguments, **options):
    """Neither the certificate nor a mutation of it holds for a question whose answer is another."""
    original, random = read_certificate(path), np.random.default_rng(0)
    assert not relucid.check(path, question, *arguments, **options)
    for _ in range(4 if original.verdict == "unsat" else 0):
        path.with_suffix(".forged").write_bytes(mutated(original, random))
        try:
            assert not relucid.check(path.with_suffix(".forged"), question, *arguments, **options)
        except InputError as error:
            assert "not a valid certificate" in str(error)


def rewritten(path, **changes):
    path.with_suffix(".forged").write_bytes(as_bytes(replace(read_certificate(path), **changes)))
    return path.with_suffix(".forged")


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("last", [(), (node("Softmax"),)], ids=["scores", "softmax"])
def test_robust_in_each_norm(norm, last, path, no_hashes):
    model = relucid.load_network(chain([1, 2], *HINGE, *last))
    safe, unsafe = 0.99 * RADII[norm], 1.01 * RADII[norm]
    assert answered(path, relucid.robust, model, CENTRE, safe, norm=norm).verdict == "unsat"
    assert_never_proves(path, relucid.robust, model, CENTRE, unsafe, norm=norm)
    assert answered(path, relucid.robust, model, CENTRE, unsafe, norm=norm).verdict == "sat"
    assert_never_proves(path, relucid.robust, model, CENTRE, safe, norm=norm)


@pytest.mark.parametrize("norm", RADII)
def test_radius(norm, path, no_hashes):
    model = relucid.load_network(chain([1, 2], *HINGE))
    question = relucid.radius, model, CENTRE
    found = answered(path, *question, norm=norm, tolerance=0.01)
    assert found.verdict == "converged" and found.upper - 0.01 <= found.lower < RADII[norm] <= found.upper + 1e-6
    for ends in ({"lower": found.upper}, {"upper": found.lower}, {"lower": -1.0}):
        assert not relucid.check(rewritten(path, ends=read_certificate(path).ends | ends), *question, norm=norm)
    assert not relucid.check(path, relucid.robust, model, CENTRE, 0.01)


def test_a_patch_needs_a_proof_for_every_place(path, no_hashes):
    weights = np.array([[0] * 9, [1, 1, 1, 1, 1, 1, 1, 1, 2]])
    model, picture = (
        relucid.load_network(chain([1, 1, 3, 3], node("Flatten"), dense(weights, [1, 0]))),
        np.zeros((3, 3)),
    )
    assert answered(path, relucid.robust, model, picture, 0.45, patch=1).verdict == "unsat"
    assert_never_proves(path, relucid.robust, model, picture, 0.55, patch=1)
    parts = read_certificate(path).parts
    assert parts[0].way == "members"
    assert not relucid.check(rewritten(path, parts=parts[:-1]), relucid.robust, model, picture, 0.45, patch=1)
    assert answered(path, relucid.robust, model, picture, 0.2).verdict == "sat"  # it has noise in many pixels
    assert not relucid.check(path, relucid.robust, model, picture, 0.2, patch=1)
    assert answered(path, relucid.robust, model, picture, 0.55, patch=1).verdict == "sat"
    for options, verdict in (({"brightness": 0.09}, "unsat"), ({"brightness": 0.11}, "sat")):
        assert answered(path, relucid.robust, model, picture, **options).verdict == verdict
    assert answered(path, relucid.robust, model, picture, 0.5, smooth=0.05, keep_border=1).verdict == "unsat"


def test_reach_and_the_extremes_of_an_output(path, no_hashes):
    model, region = relucid.load_network(chain([1, 2], *HINGE)), box([0, 0], [1, 1]) & (X[0] + 2 * X[1] <= 2)
    assert [answered(path, relucid.reach, model, 1, margin).verdict for margin in (0.9, 1.1)] == ["sat", "unsat"]
    questions = [
        (relucid.reach, 1, 1),
        (relucid.maximize_output, region, 1, 1.5),
        (relucid.minimize_output, region, 1, 0),
    ]
    for question, *arguments, truth in questions:
        found = answered(path, question, model, *arguments, tolerance=0.01)
        assert found.verdict == "converged" and truth - 0.01 <= found.lower <= truth <= found.upper <= truth + 0.01
        for ends in ({"lower": truth + 1e-3}, {"upper": truth - 1e-3}):
            assert not relucid.check(
                rewritten(path, ends=read_certificate(path).ends | ends), question, model, *arguments
            )
    assert answered(path, relucid.maximize_output, model, region, 1, limit=1.6).verdict == "unsat"
    assert answered(path, relucid.minimize_output, model, region, 1, limit=0.1).verdict == "sat"


def test_compare(path, no_hashes):
    first, second = chain([1, 2], *HINGE), chain([1, 2], *HINGE[:2], dense([[0, 0], [1, 1.25]], [1, 0]))
    pair, near, wide = map(relucid.load_network, (first, second)), box([0, 0], [0.4, 0.4]), box([0, 0], [1, 1])
    question = relucid.compare, *pair
    assert answered(path, *question, wide, 0.26).verdict == "unsat"
    assert_never_proves(path, *question, wide, 0.24)
    assert answered(path, *question, wide, 0.24).verdict == "sat"
    found = answered(path, *question, wide, precision=0.01)
    assert 0.24 <= found.lower <= 0.25 + 1e-6 and 0.25 <= found.upper <= 0.26 + 1e-6
    assert answered(path, *question, near, top_class=True).verdict == "unsat"
    assert [part.way for part in read_certificate(path).parts] == ["class 0", "", ""]
    assert_never_proves(path, *question, wide, top_class=True)
    assert answered(path, *question, wide, top_class=True).verdict == "sat"
    assert (
        answered(path, *question, box([0, 0], [0.4, 0.4]) | box([0.7, 0.7], [1, 1]), top_class=True).verdict == "unsat"
    )


def test_prove_and_maximize_with_integers(path, no_hashes):
    f = relucid.load_network(chain([1, 2], *HINGE))
    x = relucid.variables([0, 0], [5, 1], integer=[0])
    gap = np.abs(f(x)[1] - x[1] - 2.5)  # at least 0.5, but only because x[0] is whole
    assert answered(path, relucid.prove, gap >= 0.4).verdict == "unsat"
    assert_never_proves(path, relucid.prove, gap >= 0.6)
    assert answered(path, relucid.prove, gap >= 0.6).verdict == "sat"
    assert 0.49 <= answered(path, relucid.minimize, gap, tolerance=0.01).lower <= 0.5
    y = relucid.variables([0, 0], [5, 1])
    assert answered(path, relucid.prove, np.abs(f(y)[1] - y[1] - 2.5) >= 0.4).verdict == "sat"
    assert not relucid.check(path, relucid.prove, gap >= 0.4)
    found = answered(path, relucid.maximize, np.exp(-f(y)[1]), tolerance=0.01, arithmetic="real")
    assert 0.99 <= found.lower <= 1 <= found.upper <= 1.01
    found = answered(path, relucid.maximize, np.sin(f(y)[1]), given=y[0] <= y[1], tolerance=0.01)
    assert 0.99 <= found.lower <= 1 <= found.upper <= 1.01


def test_nearby_inputs_are_proved_by_their_offsets(path, no_hashes):
    f, x, u = relucid.load_network(chain([1, 2], *HINGE)), *(relucid.variables([0, 0], [1, 1]) for _ in range(2))
    change, near = f(x)[1] - f(u)[1], [x - u <= 0.1, u - x <= 0.1]
    assert answered(path, relucid.prove, change <= 0.21, given=near).verdict == "unsat"
    assert read_certificate(path).parts[0].way == "offsets"
    assert_never_proves(path, relucid.prove, change <= 0.19, given=near)
    assert answered(path, relucid.prove, change <= 0.19, given=near).verdict == "sat"


def test_fair(path, no_hashes):
    question = relucid.fair, relucid.load_network(chain([1, 2], *HINGE)), box([0, 0], [1, 0.2]), 1
    assert answered(path, *question, 0.21).verdict == "unsat"
    assert_never_proves(path, *question, 0.19)
    assert answered(path, *question).verdict == "sat"
    blind = chain([1, 2], dense([[1, 0], [-1, 0]], [0, 1]))
    assert answered(path, relucid.fair, blind, *question[2:]).verdict == "unsat"
    assert [part.way for part in read_certificate(path).parts] == ["unread"]
    assert not relucid.check(path, *question)


def test_a_category_that_the_model_casts_to_an_integer(path, no_hashes, tmp_path):
    text = """g (float[2] x) => (float[1] y) <int64[1] first = {0}, int64[1] last = {1}, float[3] table = {5, 0, 1}> {
      code = Gather(x, first) whole = Cast<to=7>(code) entry = Gather(table, whole) other = Gather(x, last)
      y = Add(entry, other) }"""
    lines = (
        "version = 1",
        "[features]",
        'kind = {kind = "category", values = [1, 2]}',
        'size = {range = [0, 1], kind = "real"}',
    )
    (tmp_path / "features.toml").write_text("\n".join(lines))
    question = relucid.robust, relucid.load_network(parsed(text)), {"kind": 1, "size": 0.5}
    options = {"features": tmp_path / "features.toml", "vary": {"kind": "any", "size": 0.25}}
    assert answered(path, *question, max_change=1.3, **options).verdict == "unsat"
    assert_never_proves(path, *question, max_change=1.2, **options)
    assert answered(path, *question, max_change=1.2, **options).verdict == "sat"


def test_an_end_without_a_proof_is_not_given(path, monkeypatch):
    def fails(*_):
        raise relucid.core.errors.Undecided("it failed")

    monkeypatch.setattr("relucid.api.certificate_parts.PartFinder.parts", fails)
    found = answered(path, relucid.reach, chain([1, 2], *HINGE), 1)
    assert (found.verdict, found.lower, found.upper) == ("unknown", 1, np.inf) and "it failed" in found.reason


def test_the_parts_must_be_those_of_the_question(path):
    question = relucid.robust, relucid.load_network(chain([1, 2], *HINGE)), CENTRE, 0.3
    assert answered(path, *question).verdict == "sat"
    witness = read_certificate(path).parts
    for parts in ((), witness, (CertificatePart("members"),), (CertificatePart("executions"), *witness)):
        assert not relucid.check(rewritten(path, verdict="unsat", parts=parts), *question)
    with pytest.raises(InputError, match="monotone has no certificates"):
        relucid.check(path, relucid.monotone, *question[1:])


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain([1, 2], *HINGE), "net.onnx")
    np.save("x.npy", CENTRE)
    question = "robust net.onnx --input x.npy --norm 1 --epsilon"
    assert "is in a.cert" in call(f"{question} 0.4 --certificate a.cert")[2]
    assert call(f"check a.cert {question} 0.4 --certificate a.cert --expect unsat")[:2] == (
        0,
        "valid: unsat, float32\n",
    )
    assert call(f"check a.cert {question} 0.6")[:2] == (1, "invalid\n")
    found = json.loads(call("radius net.onnx --input x.npy --tolerance 0.01 --certificate b.cert --json")[1])
    checked = json.loads(call("check b.cert radius net.onnx --input x.npy --json")[1])
    assert checked["holds"] and (checked["lower"], checked["upper"]) == (found["lower"], found["upper"])
    for line in ("check a.cert demo", "robust net.onnx --data x.npy --epsilon 0.1 --certificate c.cert"):
        assert call(line)[0] == 2
