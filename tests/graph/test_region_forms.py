"""The forms that a certificate may choose for a network, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from certificates import certified, forge
from models import chain, dense, node, run

import relucid
from relucid import Y, box
from relucid.graph.execution import in_arithmetic
from relucid.graph.region_forms import choices_for_box, network_in_form

# A weighted mean, whose shares are products of a small factor and a large one.
MEAN = chain(
    [1, 4],
    dense(np.roll(np.eye(4), 1, axis=0) * 1024),
    node("Mul", "X", name="parts"),
    node("ReduceSum", [1], name="total"),
    node("Div", "total", source="parts"),
    dense([[1000, 1001, 1002, 1004], [1, -1, 0, 3]], [0, 5]),
)
REGION = box([9] * 4, 11)


def exact_outputs(network, points):
    values = network.graph.evaluate(np.vectorize(Fraction)(points))
    outputs = network.variables["Y"]
    return np.array([values[node][position] for node, position in zip(outputs.nodes, outputs.positions, strict=True)])


@pytest.mark.parametrize("scale", [None, 0.4, 30, 1e300])
def test_no_choice_changes_the_function(scale):
    random, plain = np.random.default_rng(0), relucid.load_network(MEAN)
    network, points = in_arithmetic(plain, "real", "real", False), random.uniform(1, 2, (4, 3))
    choices = choices_for_box(network, np.full(4, 9.0), np.full(4, 11.0))
    assert set(choices) == {"quotients", "exponents"} and choices["exponents"][:4] == (-5.0,) * 4
    if scale:
        choices = {name: scale * random.normal(size=len(numbers)) for name, numbers in choices.items()}
    for own in (choices, {name: numbers[1:] for name, numbers in choices.items()}):
        with np.errstate(all="ignore"):
            assert np.array_equal(exact_outputs(network_in_form(network, own), points), exact_outputs(plain, points))


def test_a_proof_is_checked_on_the_form_that_it_was_made_on(tmp_path):
    path, least = tmp_path / "proof", float(run(MEAN, [[11, 11, 9, 11], [11, 9, 9, 11], [11, 11, 9, 9]])[:, 0].min())
    formula = REGION & (Y[0] <= least - 0.5)
    assert not certified(path, MEAN, formula)[0].statistics
    assert forge(path, MEAN, formula) and not forge(path, MEAN, formula, choices={})
    assert not forge(path, MEAN, REGION & (Y[0] <= least + 0.01))


def test_quotients_keep_their_form_where_a_runtime_rounds():
    executed = in_arithmetic(relucid.load_network(MEAN), "float32", "real", False)
    assert "quotients" not in choices_for_box(executed, np.full(4, 9.0), np.full(4, 11.0))
    assert network_in_form(executed, {"quotients": (1001.0, 1.0)}).graph is executed.graph
