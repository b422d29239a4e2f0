"""Counted work: it decides as the solver does, and no clock changes it."""

import time
from pathlib import Path

import numpy as np
import pytest
from models import perceptron

import relucid
from relucid.api.trials import counted_robustness

BUNDLE = Path(relucid.__file__).parent / "data"


def under_load(monkeypatch):
    """From now on, each look at a clock finds that up to a second has been lost, and every LP outlasts its turn."""
    random, lost = np.random.default_rng(0), [0.0]

    def stalling(clock):
        def read():
            lost[0] += random.random() ** 4
            return clock() + lost[0]

        return read

    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, stalling(getattr(time, name)))
    for name in ("LP_TURN_SECONDS", "POLISH_LP_SECONDS"):
        monkeypatch.setattr(f"relucid.search.heuristics.{name}", 1e-7)


def digits():
    return BUNDLE / "lenet.onnx", np.load(BUNDLE / "digits.npz")["images"][:6].reshape(6, -1) / 255, 0.04


def dense():
    return perceptron(0, 80, 40, 40, 3), np.random.default_rng(0).random((6, 80)), 0.03


@pytest.mark.parametrize("case", [digits, dense])
def test_a_count_agrees_with_the_solver_and_is_the_same_under_load(monkeypatch, case):
    model, inputs, epsilon = case()
    network = relucid.load_network(model)

    def counts(limit):
        results = (counted_robustness(network, x, int(network.run(x).argmax()), epsilon, limit) for x in inputs)
        return [(each.verdict, each.seconds) for each in results]

    quiet, by_bounds = counts(0.3), counts(0)
    searched = [full for full, short in zip(quiet, by_bounds, strict=True) if full != short]
    assert "unsat" in [verdict for verdict, _ in searched]
    for x, (verdict, work) in zip(inputs, quiet, strict=True):
        assert (
            work >= 0.3 if verdict == "unknown" else verdict == relucid.robust(network, x, epsilon, threads=1).verdict
        )
    under_load(monkeypatch)
    assert counts(0.3) == quiet
