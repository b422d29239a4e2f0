"""The branch-and-bound driver on its own, and what a search leaves behind when it is closed."""

import itertools
import math
import threading
from collections import deque

import numpy as np
import pytest
from models import perceptron

from relucid import Y, box, load_network
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.search import heuristics, provers
from relucid.search.context import Context, Query
from relucid.search.engines import Strategy
from relucid.search.tree import Division, OpenPart, PartQueue, Tally, branch_and_bound, by_bound, drive
from relucid.spec.regions import regions


def emptied(queue, bounds):
    for number, bound in enumerate(bounds):
        queue.put(OpenPart(number, bound=bound))
    return [queue.take().item for _ in bounds]


def test_the_orders_of_a_queue():
    bounds = [2.0, 0.0, 1.0, 0.0]
    assert emptied(PartQueue(Budget()), bounds) == [3, 2, 1, 0]
    assert emptied(PartQueue(Budget(), [by_bound]), bounds) == [3, 1, 2, 0]
    assert emptied(PartQueue(Budget(), [by_bound], oldest_wins_ties=True), bounds) == [1, 3, 2, 0]
    assert emptied(PartQueue(Budget(), [by_bound, lambda part: -part.bound]), bounds) == [3, 0, 1, 2]


def test_a_queue_with_no_room_goes_depth_first():
    queue = PartQueue(Budget(memory=15_000), [by_bound], array_bytes=10_000)
    assert emptied(queue, [1.0, 0.0, 2.0, 3.0]) == [3, 2, 1, 0]


@pytest.mark.parametrize("orders", [[], [by_bound], [by_bound, lambda part: part.item]])
def test_the_least_bound_is_that_of_the_parts_in_the_queue(orders, monkeypatch):
    monkeypatch.setattr(heuristics, "MOST_QUEUED", 30)
    random, queue, inside = np.random.default_rng(0), PartQueue(Budget(), orders), set()
    for _ in range(3000):
        if inside and random.random() < 0.49:
            inside.remove(queue.take())
        else:
            inside.add(part := OpenPart(random.random(), bound=random.normal() if random.random() < 0.99 else math.nan))
            queue.put(part)
        bounds = np.nan_to_num([part.bound for part in inside], nan=-math.inf, neginf=-math.inf)
        assert (len(queue), queue.least_bound) == (len(inside), min(bounds, default=math.inf))


@pytest.mark.parametrize("orders", [[], [by_bound]])
def test_the_driver_finds_the_least_of_a_table_and_never_claims_more(orders):
    values, best, leaves = np.random.default_rng(0).normal(size=200), math.inf, 0

    def expand(part):
        nonlocal best, leaves
        start, end = part.item
        bound = values[start:end].min() - 0.01 * (end - start - 1)
        yield Progress(0.0, bound)
        if end - start > 1:
            return Division([(start, (start + end) // 2), ((start + end) // 2, end)], bound)
        best, leaves = min(best, values[start]), leaves + 1
        return None

    settled = []
    for progress in branch_and_bound(OpenPart((0, 200)), expand, PartQueue(Budget(), orders), lambda: best):
        assert min(progress.bound, best) <= values.min()
        settled.append(progress.settled)
    assert best == values.min() and leaves < 100
    assert settled == sorted(settled) and 0.5 <= settled[-1] < 1


def test_a_part_that_is_given_up_leaves_no_bound_and_no_proof():
    seen, reports = [], []

    def expand(part):
        seen.append(part.item)
        yield None
        if part.item == "hard":
            raise Undecided("it is hard")
        return Division(["last", "hard", "first"], -1.0) if part.item == "root" else None

    with pytest.raises(Undecided, match="it is hard"):
        for progress in branch_and_bound(OpenPart("root"), expand, PartQueue(Budget()), lambda: 0.0):
            reports.append(progress)
    assert seen == ["root", "first", "hard", "last"]
    assert [(each.settled, each.bound) for each in reports if each] == [(0, -1), (1 / 3, -1), (1 / 3, -math.inf)]


class Batches:
    """Open parts in a form of their own: each step settles a whole batch of bounds."""

    def __init__(self, *batches):
        self.batches, self.tally = list(batches), Tally()

    @property
    def is_empty(self):
        return not self.batches

    @property
    def least_bound(self):
        return min(min(batch) for batch in self.batches)

    def advance(self):
        self.tally.settled += len(self.batches.pop()) / 8
        return ()


def test_the_driver_takes_parts_in_any_form():
    reports = list(drive(Batches([-1, -2], [-3, -1], [-4, -2, -1, -1])))
    assert [(each.settled, each.bound) for each in reports] == [(0.5, -3), (0.75, -2)]
    doubted = Batches([-1])
    doubted.tally.doubt.note(Undecided("a part was given up"))
    with pytest.raises(Undecided, match="given up"):
        list(drive(doubted))


def hard_context(inputs, width, limit, **query):
    network = load_network(perceptron(0, inputs, width, width, width, 1))
    (region,) = regions(box([-1] * inputs, 1) & (Y[0] >= limit), inputs, Budget())
    return Context.of(network, region, Query(Budget(50), threading.Semaphore(2), lambda: None, **query))


@pytest.mark.parametrize(("engine", "width"), [("bisect", 40), ("milp", 20)])
def test_no_thread_outlives_a_search_that_is_closed(engine, width):
    context, before = hard_context(8, width, 3), set(threading.enumerate())
    search = Strategy(engine, attack=False).search(context)
    with np.errstate(all="ignore"):
        while not (started := set(threading.enumerate()) - before):
            next(search)
        search.close()
    assert not any(thread.is_alive() for thread in started)
    assert all(context.query.spare_threads.acquire(blocking=False) for _ in range(2))


@pytest.mark.parametrize("is_ready", [False, True])
def test_only_the_query_says_whether_the_kernel_goes_first(is_ready, monkeypatch):
    """The tests load the kernel before any of them runs."""
    context, calls = hard_context(2, 8, 1000, is_kernel_ready=is_ready), []

    def bisect(_):
        calls.append("bisect")
        yield None

    monkeypatch.setattr(provers, "by_bisection", bisect)
    deque(itertools.islice(Strategy(attack=False).search(context), 100), maxlen=0)
    assert calls == (["bisect"] if is_ready else [])
    assert context.query.apart().is_kernel_ready == is_ready
