"""Questions about the top class behind a quantized Softmax, against running every input code through onnxruntime."""

import itertools

import numpy as np
import pytest
from models import chain, dense, node
from search.test_quantized import outputs, rounded

import relucid
from relucid.formats.certificate import read_certificate
from relucid.graph.network import SCORES_OF_CODES


def classifier(weights, score_step, share_step=1 / 255, zero=0, dtype=np.uint8):
    scores = dense(weights), *rounded(score_step, 128, np.uint8)
    return chain([1, len(weights[0])], *rounded(0.1), *scores, node("Softmax"), *rounded(share_step, zero, dtype))


def ties_of(model):
    return [each.score_tie for each in relucid.load_network(model).executions if SCORES_OF_CODES in each.variables]


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("shares", [(1 / 255, 0, np.uint8), (1 / 256, -128, np.int8), (1 / 400, 0, np.uint8)])
def test_a_lead_of_the_tie_separates_the_codes(classes, shares):
    """The worst case has all other scores equal, since that makes the top probability least."""
    step = 1 / 256
    model = chain([1, classes], *rounded(step, 0, np.uint8), node("Softmax"), *rounded(*shares))
    ties, scores = ties_of(model), np.zeros((256, classes))
    scores[:, 0] = step * np.arange(256)
    assert len(ties) == len(relucid.load_network(model).executions)
    for as_written in (False, True):
        results = outputs(model, scores, as_written)
        widest = scores[results[:, 1:].max(axis=1) >= results[:, 0], 0].max()
        assert widest <= min(ties)


@pytest.mark.parametrize(
    ("classes", "shares"),
    [(120, (1 / 255, 0, np.uint8)), (4, (1 / 600, 0, np.uint8)), (4, (1 / 255, 0, np.int8)), (4, (1 / 8, 0, np.uint8))],
)
def test_scores_do_not_stand_for_coarse_or_saturating_codes(classes, shares):
    assert not ties_of(chain([1, classes], *rounded(0.1), node("Softmax"), *rounded(*shares)))


def test_scores_do_not_stand_for_outputs_in_another_order_or_of_a_logarithm():
    reversed_shares = node("Softmax"), node("Gather", np.array([2, 1, 0]), axis=1), *rounded(1 / 255, 0, np.uint8)
    reversed_codes = node("Softmax"), *rounded(1 / 255, 0, np.uint8), node("Gather", np.array([2, 1, 0]), axis=1)
    for steps in (reversed_shares, reversed_codes, (node("LogSoftmax"), *rounded(1 / 255, 0, np.uint8))):
        assert not ties_of(chain([1, 3], *rounded(0.1), *steps))


@pytest.mark.parametrize("score_step", [0.003, 0.1])  # finer than the tie, and coarser
@pytest.mark.parametrize("seed", range(3))
def test_robustness_agrees_with_running_every_code(score_step, seed, tmp_path):
    random = np.random.default_rng(seed)
    model, centre = classifier(random.normal(0, 20 * score_step, (5, 2)), score_step), np.float32([[1.2, -0.9]])
    network, label = relucid.load_network(model), int(outputs(model, centre).argmax())
    for reach, target in itertools.product((1, 4, 9, 14), (None, (label + 1) % 5)):
        points = centre + 0.1 * np.array(list(itertools.product(range(-reach, reach + 1), repeat=2)))
        results = np.vstack([outputs(model, points, as_written) for as_written in (False, True)])
        rivals = np.delete(results, label, axis=1) if target is None else results[:, [target]]
        is_sat = (rivals.max(axis=1) >= results.max(axis=1)).any()
        question = network, centre, 0.1 * reach
        options = {"label": label, "target": target, "value_range": (-9, 9)}
        result = relucid.robust(*question, attack=False, threads=1, certificate=tmp_path / "proof", **options)
        assert result.verdict == ("sat" if is_sat else "unsat")
        assert relucid.check(tmp_path / "proof", relucid.robust, *question, **options)
        if not is_sat:
            assert all("scores" in part.choices for part in read_certificate(tmp_path / "proof").parts if not part.way)


def test_other_questions_are_about_the_outputs_themselves():
    """Classes 1 and 2 lose by far, so both get the code 0, although their scores differ by 4."""
    model = classifier([[10], [0], [-4]], 0.1)
    assert relucid.verify(model, relucid.box([1], 1) & (relucid.Y[2] >= relucid.Y[1])).verdict == "sat"
