"""The attack by itself: on large networks, on a device, and short of memory."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from devices import LikeAGpu
from models import chain, dense, node, perceptron, run

import relucid
from relucid import X, Y, box
from relucid.api.options import Options
from relucid.api.query_regions import regions_of
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.graph.graph import Graph
from relucid.ops.jumps import Indicator, Truncation
from relucid.ops.staircase import Staircase
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.attack.objective import Objective
from relucid.search.attack.rounds import attack
from relucid.search.attack.speed import with_runtime_convolutions, without_copies
from relucid.search.context import Context
from relucid.search.witness import Found
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.formula import all_of
from relucid.spec.problem import Gate
from relucid.spec.projection import BallProjection
from relucid.spec.regions import Region

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reseeded():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def weights(*shape):
    return RANDOM.normal(0, 0.4, shape)


IMAGES = chain(
    [1, 2, 8, 8],
    node("Conv", weights(4, 2, 3, 3), weights(4), pads=[1] * 4),
    node("LeakyRelu"),
    node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    node("Conv", weights(4, 1, 3, 3), group=4, pads=[1] * 4),
    node("Clip", -1.0, 2.0),
    node("ConvTranspose", weights(4, 2, 2, 2), strides=[2, 2]),
    node("HardSwish"),
    node("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    node("Flatten"),
    dense(weights(3, 32)),
)
ATTENTION = chain(
    [1, 8, 16],
    node("MatMul", weights(16, 16) / 4, name="values"),
    node("Transpose", perm=[0, 2, 1]),
    node("MatMul", "X", position=1),
    node("Softmax"),
    node("MatMul", "values"),
    node("Tanh", name="mixed"),
    node("Max", "X"),
    node("Mul", "mixed"),
    node("Flatten"),
    dense(weights(3, 128)),
)


def context_of(model, formula, ball=None, **options):
    settings = Options(threads=1, **options)
    network, budget = settings.in_arithmetic(relucid.load_network(model)), Budget(memory=settings.memory_bytes)
    if ball:
        region = Region(Box.cube(len(ball.centre), Fraction(0), Fraction(1)), formula, ball)
    else:
        (region,) = regions_of(network, formula, None, budget)
    return Context.of(network, region, settings.basis(network, budget)[1])


def witness_of(context):
    with pytest.raises(Found) as found:
        for _ in itertools.islice(attack(context), 300):
            pass
    return found.value.witness.inputs.ravel()


def after_rounds(context, count):
    for _ in attack(context):
        if context.query.statistics["attack rounds"] == count:
            break


@pytest.fixture
def batches(monkeypatch):
    """The width of each batch that goes through a graph. No LP polishes, so these are the descents' alone."""
    widths, evaluating = [], Graph.evaluating

    def counted(graph, values):
        widths.append(values[0].shape[1])
        return evaluating(graph, values)

    monkeypatch.setattr(Graph, "evaluating", counted)
    monkeypatch.setattr(heuristics, "POLISH_START_SECONDS", np.inf)
    return widths


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(heuristics, "LARGE_PRODUCTS", 0)
    monkeypatch.setattr(heuristics, "FIRST_ROUND_PRODUCTS", 0)
    monkeypatch.setattr(heuristics, "FIRST_STEPS", 2)


def unreachable(model, **options):
    size = relucid.load_network(model).graph.input_size
    return context_of(model, box([0] * size, 1) & ((Y[0] >= 1000) | (Y[1] >= 1000)), **options)


@pytest.mark.parametrize("model", [IMAGES, ATTENTION], ids=["images", "attention"])
def test_gradients_are_the_slopes_of_onnxruntime_in_every_layout_and_on_a_device(model):
    graph = without_copies(relucid.load_network(model).graph)
    points, on_output = RANDOM.random((128, 3)), RANDOM.normal(size=(3, 3))
    gradient = input_gradient(graph, graph.evaluate(points), on_output, 0.0)
    step = 1e-3 * RANDOM.normal(size=points.shape)
    rise = ((run(model, (points + step).T) - run(model, (points - step).T)).T * on_output).sum(axis=0) / 2
    assert np.allclose(rise, (gradient * step).sum(axis=0), rtol=0.05, atol=2e-4)
    values = graph.evaluate(points)
    warm = input_gradient(graph, values, on_output, 0.3)
    by_column = {number: np.asfortranarray(value) for number, value in values.items()}
    assert np.allclose(input_gradient(graph, by_column, on_output, 0.3), warm)
    tensors = torch.tensor(points), torch.tensor(on_output)
    with LikeAGpu() as gpu:
        on_device = input_gradient(graph, graph.evaluate(tensors[0]), tensors[1], 0.3)
    assert np.allclose(on_device, warm) and not gpu.downloads


@pytest.mark.parametrize("op", [Staircase(-2, 1), Indicator((-1, 0, 1)), Truncation(-9, 9)], ids=repr)
def test_steps_are_the_same_on_a_device(op):
    x = np.arange(-12, 12)[:, None] / 4
    tensor = torch.tensor(x)
    with LikeAGpu():
        value, (slope,) = op.evaluate(tensor), op.gradient([tensor], tensor, 0.0)
    assert np.array_equal(value, op.evaluate(x)) and np.array_equal(slope, op.gradient([x], x, 0.0)[0])


def test_an_objective_has_its_gate_s_value_and_weighs_the_margin_that_decides_it():
    def gate(needs_all, depth):
        children = tuple(gate(not needs_all, depth - 1) for _ in range(RANDOM.integers(4) if depth else 0))
        return Gate(needs_all, RANDOM.integers(0, 9, RANDOM.integers(not children, 3)), children)

    for _ in range(30):
        root, margins = gate(True, 3), RANDOM.normal(size=(9, 5))
        objective = Objective(root, 9)
        assert np.array_equal(objective.value(margins), root.value(margins))
        assert np.allclose(objective.weights(margins, 0.0), margins == root.value(margins))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_projection_is_in_the_ball_and_is_the_nearest_point(order, kind):
    ball, points = Ball(RANDOM.random(6), Fraction(1, 2), order), RANDOM.normal(0.5, 1, (6, 20)).astype("float32")
    batch = kind(points)
    with LikeAGpu():
        nearest = BallProjection(ball, "float32")(batch)
    nearest = np.asarray(nearest)
    assert all(ball.contains(list(map(Fraction, column))) for column in nearest.T.tolist())
    # No point of the ball lies further in the direction from which a point came.
    away = points - nearest
    furthest = 0.5 * np.linalg.norm(away, np.inf if order == 1 else 2, axis=0)
    assert np.allclose((away * (nearest - ball.centre[:, None])).sum(axis=0), furthest, atol=1e-4)


@pytest.mark.parametrize("order", [1, 2, None])
def test_the_whole_descent_stays_on_the_device(order, batches):
    centre = np.full(128, 0.5)
    ball, rise = order and Ball(centre, Fraction(4 // order**2), order), {1: 0.1, 2: 0.2, None: 0.3}[order]
    level = float(run(IMAGES, [centre])[0, 2]) + rise
    smooth = all_of(X[i + 1] - X[i] <= 0.25 for i in range(0, 128, 2))
    unwanted = smooth & ((Y[2] >= level) | (Y[1] >= 1000))
    context = context_of(IMAGES, unwanted if ball else box([0.3] * 128, 0.7) & unwanted, ball, device="torch")
    batches.clear()
    with LikeAGpu():
        point = witness_of(context)
    assert run(IMAGES, [point])[0, 2] >= level and np.diff(point)[::2].max() <= 0.25 and len(batches) > 2
    assert not ball or np.linalg.norm(point - centre, order) <= ball.radius


def test_a_step_on_a_device_sends_nothing_and_fetches_only_scalars(batches):
    search = attack(unreachable(IMAGES, device="torch"))
    batches.clear()
    with LikeAGpu() as gpu:
        while len(batches) < 4:
            next(search)
        gpu.uploads.clear(), gpu.downloads.clear()
        while len(batches) < 12:
            next(search)
    assert not gpu.uploads and set(gpu.downloads) == {1}


def test_a_large_network_falls_to_one_step_from_the_centre(everything_is_large, batches):
    slopes = RANDOM.choice([-1.0, 1.0], 500)
    context = context_of(chain([1, 500], dense(slopes)), box([0] * 500, 1) & (Y[0] >= int((slopes > 0).sum())))
    batches.clear()
    assert np.array_equal(witness_of(context), slopes > 0) and batches == [1, 1]


def test_a_large_network_s_batches_widen_within_the_memory_and_need_no_bounds(everything_is_large, batches):
    roomy, tight = unreachable(IMAGES), unreachable(IMAGES, memory=1)
    batches.clear()
    after_rounds(roomy, 3)
    assert list(dict.fromkeys(batches))[:4] == [1, 2, 4, 8]
    batches.clear()
    after_rounds(tight, 5)
    assert 2 < max(batches) < 16 and max(batches) * 4 * sum(tight.problem.graph.sizes.values()) < 2**20
    assert not {"bounds", "rough_bounds"} & vars(roomy).keys()


def test_onnxruntime_s_convolutions_give_the_same_gradient_unless_they_do_not_fit():
    context, points = unreachable(IMAGES), RANDOM.random((128, 3), np.float32)
    own = context.problem.graph
    quick = with_runtime_convolutions(without_copies(own), context.query)
    ours, theirs = (input_gradient(each, each.evaluate(points), points[:2], 0.1) for each in (own, quick))
    assert np.allclose(ours, theirs, atol=1e-5) and theirs.flags.f_contiguous and not ours.flags.f_contiguous
    context.query.budget = Budget(memory=1000)
    assert with_runtime_convolutions(own, context.query) is own


def test_after_the_first_step_a_long_pass_pauses_between_its_nodes(batches, monkeypatch):
    monkeypatch.setattr(heuristics, "ATTACK_TURN_SECONDS", -1)
    context = unreachable(IMAGES)
    batches.clear()
    for _ in itertools.islice(attack(context), len(context.problem.graph.nodes)):
        assert len(batches) == 3  # the samples, the starts, and their first step


@pytest.mark.parametrize(("error", "device"), [(MemoryError, "cpu"), (torch.OutOfMemoryError, "torch")])
def test_a_batch_that_memory_cannot_hold_is_halved(error, device, monkeypatch):
    model, evaluating = perceptron(0, 20, 8, 1), Graph.evaluating
    level = float(run(model, RANDOM.random((200, 20))).max())
    contexts = [context_of(model, box([0] * 20, 1) & (Y[0] >= level), device=device) for _ in range(2)]

    def short_of_memory(graph, values):
        if values[0].shape[1] > most:
            raise error
        return evaluating(graph, values)

    monkeypatch.setattr(Graph, "evaluating", short_of_memory)
    most = 5
    assert run(model, [witness_of(contexts[0])])[0, 0] >= level
    assert contexts[0].query.statistics["smaller batches"] == 5
    most = 0
    with pytest.raises(Undecided, match="memory ran out"):
        list(attack(contexts[1]))
