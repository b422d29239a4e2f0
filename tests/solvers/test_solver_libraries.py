"""What the manuals of HiGHS and PySAT allow those libraries to do."""

from concurrent.futures import ThreadPoolExecutor

import highspy
import numpy as np
from pysat.solvers import Cadical195
from search.test_planet_and_milp import hard_unsat

import relucid
from relucid import Star


def test_stars_work_after_the_caller_ran_highs_on_more_threads():
    def work():
        theirs = highspy.Highs()
        theirs.silent()
        theirs.setOptionValue("threads", 3)
        theirs.minimize(theirs.addVariable(0, 1))
        triangle = Star.box([0, 0], [1, 1]).meet([1, 1], 1)
        return triangle.project(), triangle.contains([0.9, 0.9])

    with ThreadPoolExecutor(1) as own_thread:  # HiGHS keeps its thread count for as long as the thread lives
        corners, holds_outsider = own_thread.submit(work).result()
    assert sorted(np.round(corners, 6).tolist()) == [[0, 0], [0, 1], [1, 0]]
    assert not holds_outsider


def test_no_answer_from_the_sat_solver_is_no_proof(monkeypatch):
    monkeypatch.setattr(Cadical195, "solve", lambda *_: None)
    result = relucid.verify(*hard_unsat(), engine="planet", attack=False)
    assert (result.verdict, "SAT solver" in result.reason) == ("unknown", True)
