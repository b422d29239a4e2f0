"""A summary says each sentence once."""

from relucid.core.summaries import generalised, tally


def test_time_outs_with_different_bounds_are_one_line():
    opening = "It is not known whether it is robust: time ran out."
    reasons = [f"{opening} The best bound on the margin is {x}, and a proof needs one above 0." for x in (-3.5, -1e-07)]
    assert tally(("timed-out", generalised(each)) for each in reasons) == (f"2 timed-out: {opening}",)
