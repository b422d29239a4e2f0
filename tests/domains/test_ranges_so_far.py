"""What `bounds` reports when it runs out of time or memory."""

import itertools
import tracemalloc

import numpy as np
import pytest
from models import chain, dense, node, perceptron, run

import relucid
from relucid import box
from relucid.api.options import Options
from relucid.api.ranges import setting_of
from relucid.bounding.backsub import Bounds
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.core.options import DOMAINS
from relucid.domains.choice import DomainChoice
from relucid.search.output_ranges import RangeJob

MODEL, SQUARE = perceptron(0, 2, 5, 5, 3), box([-1, -1], 1)
SAMPLES = run(MODEL, np.random.default_rng(0).uniform(-1, 1, (200, 2)))


@pytest.fixture(autouse=True)
def _short_attack(monkeypatch):
    monkeypatch.setattr("relucid.search.output_ranges._ATTACK_SECONDS", 0)


class CountedBudget(Budget):
    """Its time runs out once it has been asked so many times."""

    def __init__(self, questions):
        super().__init__()
        self._questions = questions

    @property
    def remaining(self):
        self._questions -= 1
        return 100.0 if self._questions >= 0 else 0.0


def widths(result):
    return result.upper - result.lower


def holds(result, samples):
    return (result.lower - 1e-6 <= samples).all() and (samples <= result.upper + 1e-6).all()


def cut_short_ever_later(region, choice):
    """The results of a job that is given more and more time, up to the first that finishes."""
    setting, results = setting_of(MODEL, region, Options(arithmetic="real"), Budget()), []
    for questions in itertools.count(step=3):
        results.append(RangeJob(setting, choice, CountedBudget(questions)).run())
        if results[-1].verdict == "bounded":
            break
    return results


@pytest.mark.parametrize("domain", ["symbolic", "zonotope-join", "backsub"])
def test_ranges_only_narrow_with_time_and_end_as_the_domains_own(domain):
    *stopped, finished = cut_short_ever_later(SQUARE, DomainChoice(domain, splits=1))
    assert all(each.verdict == "timed-out" and holds(each, SAMPLES) for each in stopped)
    assert all((widths(later) <= widths(earlier)).all() for earlier, later in itertools.pairwise(stopped))
    by_intervals = widths(relucid.bounds(MODEL, SQUARE, "interval", arithmetic="real"))
    first, second, *_ = sorted({widths(each).sum() for each in stopped} - {np.inf}, reverse=True)
    assert second < first == by_intervals.sum()
    with_no_limit = relucid.bounds(MODEL, SQUARE, domain, splits=1, arithmetic="real")
    assert np.array_equal([finished.lower, finished.upper], [with_no_limit.lower, with_no_limit.upper])


def test_many_boxes_have_ranges_before_each_is_reached():
    strips = relucid.any_of([box([left, -1], [left + 0.25, 1]) for left in np.arange(-1, 1, 0.25)])
    *stopped, _ = cut_short_ever_later(strips, DomainChoice("interval"))
    assert all(holds(each, SAMPLES) for each in stopped)
    assert np.mean([np.isfinite(widths(each)).all() for each in stopped]) > 0.8


def test_backsub_keeps_the_outputs_that_it_has_finished(monkeypatch):
    tighten, whole = Bounds.tighten, relucid.bounds(MODEL, SQUARE)

    def first_output_only(self, node, elements, budget):
        if self.graph.sizes[node] != 6:  # the three outputs, and their negations
            return tighten(self, node, elements, budget)
        tighten(self, node, elements[:1], budget)
        raise OutOfTime

    monkeypatch.setattr(Bounds, "tighten", first_output_only)
    stopped = relucid.bounds(MODEL, SQUARE)
    assert stopped.verdict == "timed-out" and holds(stopped, SAMPLES) and np.isfinite(widths(stopped)).all()
    assert widths(stopped)[0] == pytest.approx(widths(whole)[0])


def test_a_real_time_out_is_no_wider_than_intervals(cpu_clock):
    model, region = relucid.load_network(perceptron(0, 6, 30, 30, 2)), box([-1] * 6, 1)
    stopped = relucid.bounds(model, region, "exact", timeout=0.5)
    assert stopped.verdict == "timed-out" and "so far" in stopped.reason
    assert (widths(stopped) <= widths(relucid.bounds(model, region, "interval"))).all()


@pytest.mark.parametrize("domain", [name for name in DOMAINS if name != "interval"])
def test_beyond_memory_a_domain_gives_up_and_leaves_the_intervals(domain):
    wide = relucid.load_network(perceptron(0, 2, 20_000, 3))
    result, by_intervals = (relucid.bounds(wide, SQUARE, name, memory=1) for name in (domain, "interval"))
    assert result.verdict == "unknown" and "MB" in result.reason
    assert np.array_equal([result.lower, result.upper], [by_intervals.lower, by_intervals.upper])
    assert by_intervals.verdict == "bounded" and (by_intervals.attained_lower == np.inf).all()


def test_backsub_tightens_every_one_of_many_outputs():
    """Each output is k + (x - x) / 4, whose sign intervals already settle."""
    model = chain([1, 1], dense([[1], [1]]), dense([[0.25, -0.25]] * 50), node("Add", [np.arange(1.0, 51)]))
    result = relucid.bounds(model, box([-1], 1), arithmetic="real")
    np.testing.assert_allclose([result.lower, result.upper], [np.arange(1, 51)] * 2, atol=1e-9)


@pytest.mark.parametrize(("domain", "most"), [("relaxed", 8), ("zonotope", 5)])
def test_a_deep_walk_holds_only_a_few_matrices(domain, most, monkeypatch, no_attained_ranges):
    """Small blocks give the same ranges as whole matrices."""
    network, region = relucid.load_network(perceptron(0, *[400] * 7, 2)), box([0.5] * 400, 0.5001)
    whole = relucid.bounds(network, region, domain)
    for name in ("_BLOCK_CELLS", "_PRODUCT_CELLS"):
        monkeypatch.setattr(f"relucid.domains.forms.{name}", 2**13)
    setting = setting_of(network, region, Options(), Budget())
    walk, inputs = DomainChoice(domain).on(setting.both_signs(), Budget()).walk, setting.sets[0].predicate
    in_blocks = relucid.bounds(network, region, domain)
    np.testing.assert_allclose([in_blocks.lower, in_blocks.upper], [whole.lower, whole.upper], rtol=1e-9)
    list(walk(inputs))  # the operators keep some arrays of their own from their first use
    tracemalloc.start()
    try:
        list(walk(inputs))
        assert tracemalloc.get_traced_memory()[1] < most * 8 * 400**2
    finally:
        tracemalloc.stop()
