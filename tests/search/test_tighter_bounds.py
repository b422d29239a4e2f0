"""The rounds in which `branch` tightens its units' bounds."""

import threading
from itertools import pairwise

import numpy as np
import pytest
from models import RELU, chain, dense, run

import relucid
from relucid import Y, box
from relucid.core.budget import Budget
from relucid.ops import PiecewiseLinear
from relucid.search import heuristics
from relucid.search.branch import tighter_bounds
from relucid.search.context import Context, Query
from relucid.spec.regions import regions


def test_splits_go_to_the_end_that_is_nearer_to_the_kink():
    low, high = np.array([-1.0, -10, -5, -np.inf]), np.array([10.0, 1, 5, 1])
    relu = PiecewiseLinear.hinge(0.0)
    assert tighter_bounds._splits_of_ends(relu, low[:3], high[:3], 8).tolist() == [[8, 0, 8], [0, 8, 8]]
    with np.errstate(all="ignore"):
        assert set(tighter_bounds._splits_of_ends(relu, low, high, 8).ravel()) <= set(range(9))


@pytest.mark.parametrize("is_violated", [False, True])
def test_a_round_ends_as_soon_as_the_margin_is_proved(is_violated, monkeypatch):
    random, widths = np.random.default_rng(0), (3, 8, 8, 8, 8)
    layers = [dense(random.normal(size=(m, n)), random.normal(size=m)) for n, m in pairwise(widths)]
    model = chain([1, 3], *(step for layer in layers for step in (layer, RELU)), dense(random.normal(size=(1, 8))))
    network, region = relucid.load_network(model), box([-1] * 3, 1)
    sampled = np.min(run(model, random.uniform(-1, 1, (500, 3))))
    loose = relucid.bounds(network, region, optimise=True).lower[0]
    limit = sampled + 1e-4 if is_violated else 0.9 * loose + 0.1 * sampled
    (part,) = regions(region & (Y[0] <= limit), 3, Budget())
    context = Context.of(network, part, Query(Budget(), threading.Semaphore(0), lambda: None))
    layers_done, tighten = [], tighter_bounds._tighten
    monkeypatch.setattr(heuristics, "FIRST_TRIAL_SECONDS", 0)
    monkeypatch.setattr(heuristics, "TRIAL_PAUSE", 0)
    monkeypatch.setattr(tighter_bounds, "_tighten", lambda *given: layers_done.append(1) or tighten(*given))
    with pytest.raises(StopIteration) as end, np.errstate(all="ignore"):
        steps = tighter_bounds.tightened(context, 16)
        while True:
            next(steps)
    assert context.refutes(end.value.value.bounds) != is_violated
    assert len(layers_done) == 3 if is_violated else 0 < len(layers_done) < 3
