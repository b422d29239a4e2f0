"""Bounds through two networks in step hold for any twins, and close what the two networks apart cannot."""

from dataclasses import replace

import numpy as np
import pytest
from models import chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.api.claims import claim_to_refute
from relucid.checker.arithmetic import gamma_of
from relucid.checker.narrowing import Narrowing
from relucid.checker.node_rule import Rejected
from relucid.checker.rules import whole_query
from relucid.core.budget import Budget
from relucid.formats.certificate import as_bytes, read_certificate
from relucid.spec.pair import paired
from relucid.spec.statement import Statement

REGION = box([-1, -1], [1, 1])
ACTIVATIONS = {
    "Relu": {},
    "LeakyRelu": {"alpha": 1.5},
    "HardSigmoid": {"alpha": 0.5},
    "Tanh": {},
    "Elu": {},
}


def models(name, noise):
    random, activation = np.random.default_rng(0), node(name, **ACTIVATIONS[name])
    weights = [random.normal(size=shape) for shape in ((4, 2), (4, 4), (1, 4))]

    def model(share):
        first, second, last = (dense(each + share * random.normal(size=each.shape)) for each in weights)
        return chain([1, 2], first, activation, second, activation, last)

    return model(0), model(noise)


def least_difference(pair, twins):
    """The checker's bound on the first output minus the second. `twins` makes the choice from the nonlinear nodes."""
    statement = Statement(paired(*map(relucid.load_network, pair)), REGION & (Y[0] - Y[1] <= 100))
    nodes = [each.id for each, _ in claim_to_refute(statement, {}).graph.nonlinear()]
    claim = claim_to_refute(statement, {"twins": twins(*nodes)})
    case = whole_query(claim)
    with np.errstate(all="ignore"):
        Narrowing(claim, gamma_of(claim), Budget(), 1).apply(claim.goal, case, 0)
    return case.low[0, claim.margins][-1] + 100


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("noise", [1e-3, 0.3])
def test_any_twins_give_a_bound_and_the_right_ones_a_tight_one(name, noise):
    pair, random = models(name, noise), np.random.default_rng(1)
    points = random.uniform(-1.3, 1.3, (100, 2)).clip(-1, 1)
    least = min((run(pair[0], points) - run(pair[1], points)).ravel())
    for units in (range(4), *random.integers(4, size=(3, 4))):
        bound = least_difference(pair, lambda a, b, c, d, units=units: (c, a, *units, d, b, *units))
        assert bound <= least + 1e-5
    if noise < 0.01:
        in_step = least_difference(pair, lambda a, b, c, d: (c, a, *range(4), d, b, *range(4)))
        assert in_step > least_difference(pair, lambda *_: ()) / 10


@pytest.mark.parametrize(
    "twins",
    [
        lambda a, b, c, d: (a, c, 0, 1, 2, 3),
        lambda a, b, c, d: (c, c, 0, 1, 2, 3),
        lambda a, b, c, d: (c, a, 0, 1, 2, 4),
        lambda a, b, c, d: (c, a, 0, 1, 2, -1),
        lambda a, b, c, d: (c, a, 0, 1, 2),
        lambda a, b, c, d: (c, a - 1, 0, 1, 2, 3),
        lambda a, b, c, d: (c, a, 0, 1, 2, 3) * 2,
        lambda a, b, c, d: (1e300,),
    ],
)
def test_twins_that_are_none_are_rejected(twins):
    with pytest.raises(Rejected, match="twin"):
        least_difference(models("Relu", 0.1), twins)


def test_units_of_two_kinds_are_no_twins():
    with pytest.raises(Rejected, match="twin"):
        least_difference((models("Relu", 0)[0], models("Tanh", 0)[0]), lambda a, b, c, d: (c, a, *range(4)))


def test_compare_rests_on_its_twins(tmp_path):
    path, question = (
        tmp_path / "proof",
        (relucid.compare, *map(relucid.load_network, models("Relu", 1e-3)), REGION, 0.1),
    )
    assert relucid.compare(*question[1:], certificate=path).holds and relucid.check(path, *question)
    certificate = read_certificate(path)
    path.write_bytes(as_bytes(replace(certificate, parts=(replace(certificate.parts[0], choices={}),))))
    assert "does not rule out" in relucid.check(path, *question).reason
