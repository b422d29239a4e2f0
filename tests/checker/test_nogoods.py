"""The steps `COVER` and `CLIP`, the checker's threads and loops, and the notes that other processes take."""

import itertools
import pickle
from concurrent.futures import Future
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
from certificates import assert_no_mutation_proves, certified, claim, proof_in
from models import RELU, chain, dense, node, perceptron
from oracle import TinyNetwork

import relucid
from relucid import Y, box
from relucid.api import options
from relucid.bounding.device import Device
from relucid.checker import narrowing, rules
from relucid.checker.node_rule import Rejected
from relucid.checker.nogoods import assumed_by, cases_of
from relucid.checker.rules import Checker, whole_query
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.parallel import helpers
from relucid.search import heuristics
from relucid.search.branch import engine as branch
from relucid.search.proofs.refutation import Nogood, Refuter
from relucid.search.proofs.steps import ProofStep, Unit, bounded, flattened


def assumed(literals, child=None):
    return ProofStep(Kind.NOGOOD, 0, (child or ProofStep(),), slots=np.array(literals, int))


def resolved(*premises):
    return ProofStep(Kind.NOGOOD, slots=np.array(premises, int))


def cover(splits, *nogoods):
    slots, cuts = np.reshape(splits, (-1, 2)).T
    return ProofStep(Kind.COVER, 0, nogoods, slots=slots.astype(int), values=cuts.astype(float))


def both_sides(slot, cut, below=None, above=None):
    return cover([(slot, cut)], assumed([0], below), assumed([1], above), resolved(0, 1))


def cases_left(own, step, cores=1):
    with np.errstate(all="ignore"):
        checker = Checker(own, flattened([step])[0], Budget(cores=cores))
        return [case for _, cases in checker.unproved(own.goal, whole_query(own)) for case in cases.singly()]


def are_all_choices_covered(nogoods, count):
    choices = itertools.product(*((2 * split, 2 * split + 1) for split in range(count)))
    return all(any(set(each) <= set(choice) for each in nogoods) for choice in choices)


def test_only_nogoods_that_cover_every_choice_resolve_to_the_empty_one():
    random, accepted = np.random.default_rng(0), 0
    for _ in range(1500):
        nogoods = [random.integers(4, size=random.integers(1, 3)).tolist() for _ in range(4)]
        chain_of = [resolved(*random.permutation([k - 1, random.integers(k)])) for k in range(4, random.integers(5, 8))]
        proof = flattened([cover([(0, 0)] * 2, *map(assumed, nogoods), *chain_of)])[0]
        try:
            assumed_by(proof, np.zeros(1, int), np.zeros(1, int), Budget())
        except Rejected:
            continue
        accepted += 1
        assert are_all_choices_covered(nogoods, 2)
    assert accepted > 20


@pytest.mark.parametrize("seed", range(10))
def test_a_refutation_leaves_a_gap_only_where_the_nogoods_do(seed):
    random, own = np.random.default_rng(seed), claim(perceptron(0, 2, 6, 1), box([-1, -1], 1) & (Y[0] >= 9))
    ((relu, _),), refuter = own.graph.nonlinear(), Refuter(own, Budget())
    literals = [2 * random.choice(6, 3, replace=False) + random.integers(2, size=3) for _ in range(34)]
    kept = ({Unit(relu.id, int(k // 2), 0b11, -1.0, 1.0): 1 << int(k % 2) for k in each} for each in literals)
    nogoods = [Nogood(refuter.excluded(each), np.zeros(1, int), np.zeros(1)) for each in kept]
    by_splits, by_learning = (
        refuter.proof([(each.excluded, each) for each in nogoods]),
        refuter.proof_by_learning(nogoods),
    )
    is_covered = are_all_choices_covered(literals, 6)
    assert bool(by_learning) == is_covered
    for step in filter(None, (by_splits, by_learning)):
        proof, steps = flattened([step])
        assumed_by(proof, np.zeros(1, int), np.zeros(1, int), Budget())
        leaves = [each for each in steps if each.kind == Kind.LEAF]
        assert all(leaf.slots is not None for leaf in leaves) == is_covered
        assert sum(leaf.slots is not None for leaf in leaves) <= len(nogoods)


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (assumed([]), "has no cover"),
        (cover([]), "do not cover"),
        (cover([], ProofStep()), "no nogood"),
        (cover([(0, 0)], assumed([0])), "do not cover"),
        (cover([(0, 0)], assumed([0]), assumed([0]), resolved(0, 1)), "do not cover"),
        (cover([(0, 0)], assumed([0, 1]), resolved(0, 0)), "do not cover"),
        (cover([(0, 0), (0, 1)], assumed([0, 2]), assumed([1, 3]), resolved(0, 1)), "do not cover"),
        (cover([(0, 0)], assumed([2]), assumed([3]), resolved(0, 1)), "its cover lacks"),
        (cover([], resolved(0, 0)), "two earlier ones"),
        (cover([], resolved()), "two earlier ones"),
        (both_sides(1, 0), "may be undefined"),
        (both_sides(10**6, 0), "neither an element nor"),
        (ProofStep(Kind.CLIP, 0, (ProofStep(),), slots=np.array([10**6]), values=np.ones(1)), "the network lacks"),
    ],
)
def test_forged_steps_are_rejected(step, fault):
    with pytest.raises(Rejected, match=fault):
        cases_left(claim(chain([1, 1], node("Sqrt")), box(-1, 2) & (Y[0] >= 1)), step)


@pytest.mark.parametrize(("name", "ends"), [("Floor", [(-2, 0), (1, 2)]), ("Relu", [(0, 0.5), (0.5, 2)])])
def test_only_an_integer_is_split_between_integers(name, ends):
    own = claim(chain([1, 1], node(name)), box(-2, 2) & (Y[0] <= 9))
    output = own.spans[next(iter(own.graph.nonlinear()))[0].id].start
    assert [(each.low[0, output], each.high[0, output]) for each in cases_left(own, both_sides(output, 0.5))] == ends


@pytest.mark.parametrize(
    ("place", "cut", "listed"), [(0, 1, [0]), (1, 5, [1, 3]), (2, 1e300, []), (3, 7, [3]), (0, -1, [])]
)
def test_the_two_sides_of_a_pools_split_have_all_its_candidates(place, cut, listed):
    own = claim(chain([1, 1, 2, 2], node("MaxPool", kernel_shape=[2, 2])), box([0] * 4, 1) & (Y[0] <= 9))
    with np.errstate(all="ignore"):
        proof = flattened([both_sides(own.element_count + place, cut)])[0]
        sides = cases_of(own, proof, whole_query(own), assumed_by(proof, np.zeros(1, int), np.zeros(1, int), Budget()))
    assert np.flatnonzero(sides.may_win[1]).tolist() == listed
    assert (sides.may_win[0] != sides.may_win[1]).all()


@pytest.mark.parametrize("seed", range(12))
def test_no_point_is_lost_whatever_the_splits_multipliers_and_prices(seed):
    """Each point that meets the query lies, with its exact values, in a case that is left."""
    random = np.random.default_rng(seed)
    tiny = TinyNetwork(random)
    points = random.uniform(-1.3, 1.3, (tiny.inputs, 40)).clip(-1, 1)
    own = claim(tiny.onnx(), box([-1] * tiny.inputs, 1) & (Y[0] <= 0))
    values = own.graph.evaluate(np.vectorize(Fraction)(points))
    limit = sorted(values[own.graph.last][-1])[10]
    own = claim(tiny.onnx(), box([-1] * tiny.inputs, 1) & (Y[0] <= limit))
    values = own.graph.evaluate(np.vectorize(Fraction)(points))
    exact = np.vstack([values[each] for each in own.spans])
    pools = [slot for pool, _ in own.pools for slot in range(own.slot_count)[own.arguments[pool.id]]]

    def leaf():
        slots = np.append(np.flatnonzero(random.random(own.slot_count) < 0.05), own.margins.stop - 1)
        return ProofStep(slots=slots, values=np.append(0.1 * random.normal(size=len(slots) - 1), 1))

    def split(below, above):
        slot = random.choice([*range(own.element_count), *pools])
        return both_sides(slot, random.integers(8) if slot in pools else float(exact[slot, 0]), below, above)

    def clip(following):
        first, elements = leaf(), np.tile(np.arange(own.element_count), 2)
        slots, prices = np.append(first.slots, elements), random.normal(size=len(elements))
        return ProofStep(Kind.CLIP, len(first.slots), (following,), slots=slots, values=np.append(first.values, prices))

    elements = np.repeat(np.arange(own.element_count), 2)
    lemmas = [*(split(leaf(), leaf()) for _ in elements), clip(split(clip(clip(ProofStep())), leaf()))]
    step = ProofStep(Kind.LEMMAS, 0, lemmas, slots=elements, values=np.resize([1.0, -1.0], len(elements)))
    left = [(case.low[0].astype(object), case.high[0].astype(object)) for case in cases_left(own, bounded(step, 0))]
    for point in exact[:, exact[-1] <= 0].T:
        assert any((low <= point).all() and (point <= high).all() for low, high in left)


@pytest.fixture(scope="module")
def hard():
    """A network, a claim that holds with little room, and one that an input refutes."""
    network, region = relucid.load_network(perceptron(1, 4, 12, 10, 6, 1)), box([-1] * 4, 1)
    top = relucid.maximize_output(network, region, tolerance=1e-4, arithmetic="real", engine="bisect")
    return network, region & (Y[0] >= top.upper + 1e-2), region & (Y[0] >= top.lower - 1e-6)


class _Pickling:
    """An executor that runs each call at once, on copies, as another process would get them."""

    def __init__(self):
        self.calls = set()

    def submit(self, *call):
        function, *arguments = pickle.loads(pickle.dumps(call))
        self.calls.add(function.__name__)
        (future := Future()).set_result(pickle.loads(pickle.dumps(function(*arguments))))
        return future


@pytest.mark.parametrize("tightens", [False, True])
def test_helpers_return_their_notes_and_conflicts_need_no_leaves(hard, tightens, tmp_path, monkeypatch):
    (network, true, false), path, executor = hard, tmp_path / "proof", _Pickling()
    monkeypatch.setattr(options, "available_cores", lambda: 2)
    monkeypatch.setattr(options, "_hire_processes", lambda _: nullcontext((executor, lambda: 1)))
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", -1)
    monkeypatch.setattr(branch, "_is_worth_tightening", lambda _, __, each, ___: tightens and each.splits <= 8)
    monkeypatch.setattr(Device, "batch_size", lambda *_: 8)
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    monkeypatch.setattr(heuristics, "TINY_PRODUCTS", 0)
    result, _ = certified(path, network, true, engine="branch")
    assert ("finished" if tightens else "turn") in executor.calls
    assert tightens or result.statistics["implied phases"]
    assert "mended leaves" not in result.statistics
    assert_no_mutation_proves(path, network, false, np.random.default_rng(0), 8)


def test_threads_change_no_bound_and_compiled_loops_only_its_rounding(hard, tmp_path, monkeypatch):
    network, true, false = hard
    certified(tmp_path / "proof", network, true, engine="bisect")
    own, proof = claim(network, false), proof_in(tmp_path / "proof")
    monkeypatch.setattr(rules, "_PIECE_CELLS", 6 * own.slot_count)

    def lower_ends(cores, is_compiled):
        for name in ("_WORTH_LOOPS", "_WORTH_NUMBA"):
            monkeypatch.setattr(narrowing, name, 0 if is_compiled else np.inf)
        with np.errstate(all="ignore"):
            left = Checker(own, proof, Budget(cores=cores)).unproved(own.goal, whole_query(own))
            return np.vstack([cases.low for _, cases in left])

    plain = lower_ends(1, False)
    assert np.array_equal(plain, lower_ends(3, False))
    assert np.allclose(plain, lower_ends(3, True), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["Tanh", "Floor", "Sign"])
def test_a_leaf_at_which_lps_have_failed_is_mended(name, tmp_path, monkeypatch):
    """The output is relu(f(x) - f(x + 0.5)), which is 0 since f rises."""
    monkeypatch.setattr("relucid.search.proofs.prover.Prover._of_region", lambda *_: ProofStep(needs_rationals=True))
    model = chain([1, 1], dense([[1], [1]], [0, 0.5]), node(name), dense([[1, -1]]), RELU)
    result, _ = certified(tmp_path / "proof", model, box(-1.2, 1.3) & (Y[0] >= 0.01), engine="branch")
    assert result.statistics["mended leaves"]


def test_a_leaf_with_a_large_lp_is_mended_by_the_ascent(hard, tmp_path, monkeypatch):
    monkeypatch.setattr("relucid.search.proofs.prover.Prover._of_region", lambda *_: bounded(ProofStep()))
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    result, kinds = certified(tmp_path / "proof", *hard[:2], engine="bisect")
    assert result.statistics["subproblems"] and Kind.COVER in kinds
