"""The steps FORWARDS, BACKWARDS and BOXES, and the notes of the searches that halve boxes."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, claim, forge, proof_in
from models import RELU, chain, dense, node, perceptron, run

import relucid
from relucid import X, Y
from relucid.bounding import ladder
from relucid.checker import backwards, forwards, matrices, slabs
from relucid.checker.arithmetic import Enclosure
from relucid.checker.rules import whole_query
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.search import heuristics
from relucid.search.proofs.halvings import SettledBoxes, trees_of
from relucid.search.proofs.steps import ProofStep, flattened
from relucid.spec.formula import all_of, any_of
from relucid.spec.regions import box_halves


def in_box(low, high):
    return all_of((X[k] >= float(a)) & (X[k] <= float(b)) for k, (a, b) in enumerate(zip(low, high, strict=True)))


def convolutional(middle):
    """It has a stride, a depthwise layer, a skip, a pool, a scaling and a transposed convolution."""
    random = np.random.default_rng(0)

    def conv(*shape, op="Conv", **attributes):
        return node(op, random.normal(0, np.prod(shape[1:]) ** -0.5, shape), random.normal(0, 0.2, 4), **attributes)

    return chain(
        [1, 2, 6, 6],
        conv(4, 2, 3, 3, pads=[1] * 4),
        replace(RELU, name="skip"),
        conv(4, 1, 3, 3, pads=[1] * 4, group=4),
        node("Mul", random.normal(1, 0.5, (4, 1, 1))),
        middle,
        node("Add", "skip"),
        node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        conv(4, 4, 2, 2, op="ConvTranspose", strides=[2, 2]),
        RELU,
        conv(4, 4, 3, 3, strides=[2, 2]),
        RELU,
        node("Flatten"),
        dense(random.normal(size=(2, 16))),
    )


MIDDLES = {
    "clip": node("Clip", 0.0, 0.5),
    "curve": node("Tanh"),
    "jump": node("Floor"),
    "product": node("Mul", "skip"),
    "softmax": node("Softmax", axis=1),
}


def narrowed(own, kind, subject):
    case, listed = whole_query(own), np.arange(own.element_count)
    proof, _ = flattened([ProofStep(kind, subject, [ProofStep()], slots=listed, values=np.zeros(len(listed)))])
    case.high[0, own.margins] = np.inf
    with np.errstate(all="ignore"):
        if kind == Kind.FORWARDS:
            forwards.narrow_forwards(own, case, proof, 1.0, Budget())
        else:
            backwards.narrow_backwards(own, case, proof, 1.0, Budget(), threading.Semaphore(1))
    return case


@pytest.mark.parametrize(
    ("middle", "form"), [*((each, "dense") for each in MIDDLES), ("clip", "sparse"), ("curve", "stencil")]
)
def test_every_pass_encloses_onnxruntime_and_beats_intervals(monkeypatch, middle, form):
    monkeypatch.setattr(forwards, "_BUNDLE", 40)
    monkeypatch.setattr(backwards, "_MOST_COLUMNS", 64)
    if form != "dense":
        monkeypatch.setattr(matrices, "_DENSE_CELLS", 0)
    if form == "stencil":
        monkeypatch.setattr(matrices, "_FEW_ENTRIES", 0)
        monkeypatch.setattr(matrices, "_FEW_ENTRIES_PER_ELEMENT", 0)
    model, random = convolutional(MIDDLES[middle]), np.random.default_rng(1)
    low = random.normal(size=72).astype(np.float32)
    high = low + np.float32(0.05) * (random.random(72) < 0.2)
    own = claim(model, (Y[0] <= 100) & (Y[1] <= 100) & in_box(low, high), "float32")
    points = np.where(random.random((60, 72)) < 0.5, low, high)
    values, seen = own.graph.evaluate(points.T.astype(float)), run(model, points).astype(float) - 100
    widths = []
    for kind, subject in ((Kind.FORWARDS, 0), (Kind.FORWARDS, 16), (Kind.BACKWARDS, 0), (Kind.BACKWARDS, 1)):
        case = narrowed(own, kind, subject)
        for number, span in own.spans.items():
            assert (case.low[0, span] <= values[number].T + 1e-12).all()
            assert (case.high[0, span] >= values[number].T - 1e-12).all()
        least, most = case.low[0, own.margins][:2], case.high[0, own.margins][:2]
        assert (least <= seen).all() and (seen <= most).all()
        widths.append((most - least).sum())
    rough = whole_query(own)
    rough.high[0, own.margins] = np.inf
    with np.errstate(all="ignore"):
        Enclosure.of_all_nodes(own, rough, 0.0)
    assert max(widths) < 0.6 * (rough.high - rough.low)[0, own.margins][:2].sum()


def test_a_slab_through_links_adds_up_and_takes_each_sign_by_its_own_slope():
    slopes = np.array([[2.0], [3.0], [0.0]])
    links = slabs.Links(np.array([0, 1, 1]), np.array([1, 1, 0]), (3, 2), slopes, 10 * slopes)
    result = slabs.product(slabs.Slab(np.array([1, 0]), np.array([[[1.0], [-1.0]], [[1.0], [1.0]]])), links)
    assert result.elements.tolist() == [1] and result.values.ravel().tolist() == [5, -28]


def test_no_pass_bounds_what_may_be_undefined():
    model = chain([1, 1], node("Log"), RELU, node("Neg"), RELU, dense(1))
    own = claim(model, (Y[0] <= -1) & in_box([-1], [1]))
    for kind, subject in ((Kind.FORWARDS, 0), (Kind.FORWARDS, 1), (Kind.BACKWARDS, 0), (Kind.BACKWARDS, 1)):
        assert narrowed(own, kind, subject).low[0, own.margins][0] == -np.inf


def around_the_least(model, low, high, room):
    """A formula that is false by about `room` times the output's spread, and one that some point meets."""
    points = np.random.default_rng(0).uniform(low, high, (400, len(low))).astype(np.float32)
    seen = run(model, points)[:, 0]
    limits = seen.min() - room * np.ptp(seen), seen.min() + 0.01 * np.ptp(seen)
    return [(Y[0] <= float(limit)) & in_box(low, high) for limit in limits]


@pytest.mark.parametrize(
    ("inputs", "reach", "room", "engine", "expected"),
    [
        (2, 0.5, 0.2, "bisect", {Kind.SPLIT, Kind.BACKWARDS}),
        (40, 0.002, 2.5, "branch", {Kind.BACKWARDS}),
    ],
)
def test_a_large_network_is_certified_by_the_ladder(tmp_path, monkeypatch, inputs, reach, room, engine, expected):
    monkeypatch.setattr(ladder, "_LARGE_FROM", 0)
    model, path = perceptron(3, inputs, 20, 20, 20, 1), tmp_path / "proof"
    true, false = around_the_least(model, [-reach] * inputs, [reach] * inputs, room)
    _, kinds = certified(path, model, true, engine=engine)
    assert expected <= kinds and Kind.BOUND not in kinds
    assert_no_mutation_proves(path, model, false, np.random.default_rng(0))


def test_an_unrolled_loop_is_certified_by_forward_forms(tmp_path, monkeypatch):
    monkeypatch.setattr(heuristics, "LOOP_HEAD_START", 10)
    random, turn = np.random.default_rng(0), np.array([[0.8, 0.5], [-0.5, 0.8]])
    inner, outer = random.normal(size=(40, 2)), random.normal(0, 0.02, (2, 40))
    steps = []
    for k in range(19):
        steps += [dense(turn, name=f"s{k}"), dense(inner), node("Tanh"), dense(outer), node("Add", f"s{k}")]
    model, path = chain([1, 2], *steps), tmp_path / "proof"
    true, false = around_the_least(model, [-1, -1], [1, 1], 0.1)
    result, kinds = certified(path, model, true)
    assert kinds == {Kind.SPLIT, Kind.FORWARDS, Kind.LEAF} and result.statistics["boxes"] > 1
    assert not forge(path, model, false)


def test_halving_in_batches_is_certified(tmp_path, monkeypatch):
    monkeypatch.setattr(heuristics, "WIDE_NODE", 0)
    monkeypatch.setattr(heuristics, "HEAD_START_OF_BATCHES", 1000)
    random, path = np.random.default_rng(0), tmp_path / "proof"
    model = chain([1, 2], dense(random.normal(size=(9, 2))), node("Sin"), dense(random.normal(size=(1, 9))))
    true, false = around_the_least(model, [-2, -2], [2, 2], 0.1)
    result, kinds = certified(path, model, true)
    assert {Kind.SPLIT, Kind.FORWARDS} <= kinds and result.statistics["boxes in batches"] > 1
    assert_no_mutation_proves(path, model, false, random)


def test_boxes_that_are_halved_until_a_divisor_is_positive_keep_the_notes_of_their_searches(tmp_path):
    divisor = node("Sin", name="sine"), node("Mul", "sine"), node("Sub", "sine"), node("Add", 0.3)  # at least 0.05
    model = chain([1, 1], *divisor, node("Reciprocal"))
    result, kinds = certified(tmp_path / "proof", model, (Y[0] >= 20.5) & in_box([-3], [3]), engine="bisect")
    assert Kind.SPLIT in kinds and result.statistics["boxes"] > 1
    assert not forge(tmp_path / "proof", model, (Y[0] >= 19.9) & in_box([-3], [3]))


def many_boxes(model, spoilt=None):
    """Each box has an output above its range and one below. The `spoilt` one's first option can be met."""
    options = []
    for k, low in enumerate(np.arange(-10, 10) / 4):
        seen = run(model, np.linspace(low, low + 0.25, 30, dtype=np.float32)[:, None])[:, 0]
        least = float(seen.min() + (1e-3 if k == spoilt else -0.01))
        box = in_box([low], [low + 0.25])
        options += [box & (Y[0] <= least), box & ((Y[0] >= float(seen.max() + 0.01)) | (Y[0] <= -50))]
    return any_of(options)


def test_many_boxes_are_checked_in_the_light_claim(tmp_path):
    model, path = perceptron(1, 1, 16, 16, 1), tmp_path / "proof"
    result, kinds = certified(path, model, many_boxes(model))
    assert {Kind.BOXES, Kind.FORWARDS} <= kinds and result.statistics["boxes in batches"] >= 20
    for spoilt in (0, 19):
        assert not forge(path, model, many_boxes(model, spoilt))
    assert_no_mutation_proves(path, model, many_boxes(model, 9), np.random.default_rng(0), 10)
    proof = proof_in(path)
    beyond = replace(proof, slots=proof.slots + 1000)
    assert "not those of the query" in forge(path, model, many_boxes(model), proof=beyond).reason


@pytest.mark.parametrize(
    ("case", "kinds"),
    [("ladder", {Kind.FORWARDS, Kind.BACKWARDS}), ("loop", {Kind.FORWARDS}), ("many-boxes", {Kind.BOXES})],
)
def test_the_stored_certificates_still_check(case, kinds):
    folder = Path(__file__).parents[1] / "stored" / "certificates-2" / case
    path = folder / "unsat-real-auto.cert.gz"
    assert kinds <= set(proof_in(path).steps["kind"].tolist())
    assert relucid.check(path, folder / "model.onnx", folder / "unsat.vnnlib")


def test_a_tree_is_rebuilt_from_its_parts_in_any_order():
    random, notes = np.random.default_rng(0), []
    for count in (0, 30):
        parts = [(np.array([0.1, 2.0, -1.0]), np.array([0.7, 2.0, 3.0]))]
        for _ in range(count):
            parts += box_halves(*parts.pop(random.integers(len(parts))), random.choice([0, 2]))
        notes.append(SettledBoxes(*map(np.column_stack, zip(*parts, strict=True)), by_forms=True))
    single, tree = trees_of(notes, lambda part: ProofStep(subject=part), Budget())
    stack, found = [(tree, notes[0].low[:, 0], notes[0].high[:, 0])], 0
    while stack:
        step, low, high = stack.pop()
        if step.children:
            halves = box_halves(low, high, step.subject)
            assert step.cut == halves[0][1][step.subject]
            stack += ((child, *half) for child, half in zip(step.children, halves, strict=True))
        else:
            assert (low == notes[1].low[:, step.subject - 1]).all() and (
                high == notes[1].high[:, step.subject - 1]
            ).all()
            found += 1
    assert found == 31 and not single.children
