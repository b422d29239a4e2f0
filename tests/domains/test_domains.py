"""The abstract domains: the literature's worked examples, and the contract that each keeps on every operator."""

import numpy as np
import pytest
from bounding.test_rounding import ill_conditioned
from formats.test_onnx import MODELS, loaded
from models import RELU, chain, dense, node, perceptron, run
from oracle import TinyNetwork

import relucid
from relucid import InputError, Star, X, Y, Zonotope, box
from relucid.core.options import DOMAINS
from relucid.core.rounding import as_fractions

RUNNING = chain([1, 2], dense([[2, 3], [1, 1]]), RELU, dense([1, -1]))
RUNNING_BOX = box([4, 1], [6, 5])


def ranges(model, region, domain, **options):
    result = relucid.bounds(model, region, domain, **{"arithmetic": "real"} | options)
    assert result.verdict == "bounded", result.reason
    return np.column_stack([result.lower, result.upper])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)


def test_running_example():
    close(ranges(RUNNING, RUNNING_BOX, "interval"), [[0, 22]])
    close(ranges(RUNNING, RUNNING_BOX, "symbolic"), [[6, 16]])


def test_iterative_bisection():
    close(ranges(RUNNING, box([4, 1], [6, 3]), "interval"), [[2, 16]])
    close(ranges(RUNNING, box([4, 3], [6, 5]), "interval"), [[6, 20]])
    close(ranges(RUNNING, RUNNING_BOX, "interval", splits=1), [[2, 20]])


def with_argument(activation):
    """y = (f(x), f(x) - x), which shows a relaxation's slope."""
    return chain([1, 1], activation, node("Concat", "X", axis=1), dense([[1, 0], [1, -1]]))


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ("interval", [[0, 3], [-3, 4]]),
        ("symbolic", [[0, 3], [-3, 4]]),
        ("relaxed", [[-0.75, 3], [-0.75, 1]]),  # s = 3/4: from s x to s (x + 1)
        ("zonotope", [[-0.75, 3], [-0.75, 1]]),  # s x + 3/8 + 3/8 e
        ("zonotope-join", [[0, 3], [-3, 4]]),
        ("backsub", [[0, 3], [0, 1]]),
        ("star", [[0, 3], [0, 1]]),
        ("exact", [[0, 3], [0, 1]]),
    ],
)
def test_one_unstable_relu(domain, expected):
    close(ranges(with_argument(RELU), box(-1, 3), domain), expected)


def test_symbolic_keeps_an_upper_function_that_is_never_negative():
    """h = relu(x) + x + 1 lies between x + 1 and x + 4 on [-2, 3]; relu(h) between 0 and x + 4."""
    model = chain([1, 1], RELU, node("Add", "X"), node("Add", 1.0), RELU, node("Sub", "X"))
    close(ranges(model, box(-2, 3), "symbolic"), [[-3, 4]])


@pytest.mark.parametrize(("op", "f"), [("Sigmoid", lambda x: 1 / (1 + np.exp(-x))), ("Tanh", np.tanh)])
def test_deepz_on_an_s_curve(op, f):
    low, high = -1.0, 2.0
    s = min((f(x + 1e-6) - f(x - 1e-6)) / 2e-6 for x in (low, high))
    m1, m2 = (f(high) + f(low) - s * (high + low)) / 2, (f(high) - f(low) - s * (high - low)) / 2
    expected = [[f(low), f(high)], [(s - 1) * high + m1 - m2, (s - 1) * low + m1 + m2]]
    np.testing.assert_allclose(ranges(with_argument(node(op)), box(low, high), "zonotope"), expected, atol=1e-8)


def test_join_of_two_zonotopes():
    joined = Zonotope([3, 0], [[1, 2], [1, 1]]).join(Zonotope([1, 0], [[-2, 1], [1, 1]]))
    close(joined.centre, [2, 0])
    close(joined.generators, [[0, 1, 3], [1, 1, 0]])


def test_the_join_domain_is_meet_then_join():
    pair = Zonotope([1, 0], [[2, 1], [1, -1]])
    rectified = pair.meet([-1, 0], 0).join(pair.meet([1, 0], 0).affine(np.diag([0, 1])))
    model = chain([1, 2], node("Add", [[0.0, 9.0]]), RELU, node("Sub", [[0.0, 9.0]]))
    close(ranges(model, pair, "zonotope-join")[0, 1], rectified.bounds()[1][0])


def test_two_zonotopes_prove_what_one_cannot():
    steps = dense([[1, -3], [0, 3]], [1, 1]), RELU, dense([[1, 1.1], [-1, 1]], [-3, 1.2])
    model, first_leads = chain([1, 2], *steps, dtype=np.float64), box([0, 0], 1) & (Y[0] >= Y[1])
    verdicts = [relucid.verify(model, first_leads, domain="zonotope-join", keep=keep).verdict for keep in (1, 2)]
    assert verdicts == ["unknown", "unsat"]
    lead = chain([1, 2], *steps, dense([-1, 1]), dtype=np.float64)
    close([ranges(lead, box([0, 0], 1), each, keep=2)[0, 0] for each in ("zonotope-join", "exact")], 0.1)


VARIANTS = [(name, {}) for name in DOMAINS]
VARIANTS += [("zonotope-join", {"keep": 4}), ("backsub", {"optimise": True}), ("symbolic", {"splits": 3})]


@pytest.mark.parametrize("name", MODELS)
def test_contract_on_every_operator(name, no_attained_ranges):
    network, random = loaded(name), np.random.default_rng(3)
    low = random.normal(size=network.graph.input_size).astype(np.float32)
    is_free = random.permutation(len(low)) < 2
    high = np.where(is_free, low + np.float32(2), low)
    points = np.clip(low + (high - low) * random.integers(0, 9, (200, len(low))) / 8, low, high)
    samples = network.variables["Y"].read(network.graph.evaluate(points.T))
    for domain, options in VARIANTS:
        if domain != "exact" or network.graph.is_piecewise_linear:
            lower, upper = ranges(network, box(low, high), domain, **options).T
            assert (lower <= samples.min(axis=1)).all() and (samples.max(axis=1) <= upper).all(), domain


@pytest.mark.parametrize("seed", range(12))
def test_exact_is_the_milps_range_and_the_true_one(seed, no_attained_ranges):
    tiny = TinyNetwork(np.random.default_rng(seed))
    low, high = [-1] * tiny.inputs, [2] * tiny.inputs
    model = tiny.onnx()
    exact = ranges(model, box(low, high), "exact")
    truth = [[float(sign * tiny.largest(low, high, sign * row)) for sign in (-1, 1)] for row in np.eye(2)]
    close(exact, truth)
    for gap, verdict in ((-1e-3, "sat"), (1e-3, "unsat")):
        for beyond in (Y[0] <= exact[0, 0] - gap, Y[1] >= exact[1, 1] + gap):
            assert relucid.verify(model, box(low, high) & beyond, engine="milp", attack=False).verdict == verdict


@pytest.mark.parametrize("seed", range(10))
def test_rounding_is_covered(seed, no_attained_ranges):
    random = np.random.default_rng(seed)
    network, low = relucid.load_network(ill_conditioned(random)), random.normal(size=2)
    high = low + 10.0 ** random.integers(-15, 1, 2)
    corners = as_fractions(np.array([[a, b] for a in (low[0], high[0]) for b in (low[1], high[1])]).T)
    (exact,) = network.variables["Y"].read(network.graph.evaluate(corners))
    for domain, options in VARIANTS:
        ((lower, upper),) = ranges(network, box(low, high), domain, **options).tolist()
        assert lower <= exact.min() and exact.max() <= upper, domain


ANGLES = np.linspace(0, 2 * np.pi, 400)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) * np.linspace(0.2, 1, 5)[np.arange(400) % 5, None]
SQUARE = np.random.default_rng(0).integers(-4, 5, (400, 2)) / 4
SETS = {
    "polytope": (box([-1, -1], 1) & (X[0] + X[1] <= 0.5), SQUARE[SQUARE.sum(axis=1) <= 0.5]),
    "star": (
        Star([1, 0], [[1, 1], [0, 2]], rows=[[1, 1]], limits=[0]),
        [1, 0] + SQUARE[SQUARE.sum(axis=1) <= 0] @ [[1, 0], [1, 2]],
    ),
    "zonotope": (Zonotope([1, 0], [[1, 1], [0, 2]]), [1, 0] + SQUARE @ [[1, 0], [1, 2]]),
    "ball": (Star.ball([0.5, 0], 2), [0.5, 0] + 2 * CIRCLE),
    "two boxes": (box([0, 0], 1) | box([3, 3], 4), np.vstack([np.abs(SQUARE), 3 + np.abs(SQUARE)])),
}


@pytest.mark.parametrize("shape", SETS)
def test_input_sets(shape):
    (region, points), model = SETS[shape], perceptron(0, 2, 4, 4, 2)
    samples, results = run(model, points), relucid.compare_domains(model, region, splits=2)
    for each in results:
        assert (each.lower - 1e-6 <= samples).all() and (samples <= each.upper + 1e-6).all(), each.domain
        assert (each.lower <= each.attained_lower + 1e-6).all() and (each.attained_upper <= each.upper + 1e-6).all()
    np.testing.assert_allclose(
        [results[-1].lower, results[-1].upper], [results[-1].attained_lower, results[-1].attained_upper], atol=0.05
    )


@pytest.mark.parametrize("domain", [name for name in DOMAINS if name != "interval"])
def test_a_ball_is_not_its_box(domain):
    close(ranges(chain([1, 2], dense([3, 4])), Star.ball([0, 0], 1), domain), [[-5, 5]])


def test_refinements_tighten(no_attained_ranges):
    model, region = perceptron(1, 3, 7, 7, 2), box([-1] * 3, 1)
    for domain, option in (
        ("backsub", {"optimise": True}),
        ("zonotope-join", {"keep": 64}),
        ("interval", {"splits": 30}),
    ):
        plain, refined = (np.diff(ranges(model, region, domain, **own)).sum() for own in ({}, option))
        assert refined < plain - 0.1
    above = region & (Y[0] >= ranges(model, region, "exact")[0, 1] + 0.5)
    assert [relucid.verify(model, above, domain="zonotope", splits=n).verdict for n in (0, 500)] == ["unknown", "unsat"]


def area(polygon):
    (x, y), (next_x, next_y) = polygon.T, np.roll(polygon, -1, axis=0).T
    return (x @ next_y - y @ next_x) / 2


def test_public_shapes():
    hexagon = Zonotope([0, 0, 5], [[1, 0, 1], [0, 1, 1], [0, 0, 0]])
    assert len(hexagon.project()) == 6 and area(hexagon.project()) == pytest.approx(12)
    assert (hexagon.contains([2, 2, 5]), hexagon.contains([2, -1, 5])) == (True, False)
    close(hexagon.affine([[1, -1, 0]], [10]).bounds(), [[8], [12]])
    triangle = Star.box([0, 0], [1, 1]).meet([1, 1], 1)
    assert area(triangle.project()) == pytest.approx(0.5) and not triangle.contains([0.6, 0.6])
    close(triangle.affine([[1, 2]]).bounds(), [[0], [2]])
    assert triangle.meet([-1, -1], -1.5) is None and hexagon.meet([1, 0, 0], -3) is None
    ellipse = Star.ball([0, 0], 1).affine([[2, 0], [0, 1]])
    assert area(ellipse.project()) == pytest.approx(2 * np.pi, rel=1e-3)
    assert (ellipse.contains([1.4, 0.7]), ellipse.contains([1.5, 0.7])) == (True, False)
    with pytest.raises(InputError, match="expected the shape"):
        hexagon.affine([[1, 2]])


def test_edge_cases_of_shapes():
    line, point = Star.ball(np.zeros(50), 1).affine(np.ones((1, 50))), Zonotope([1, 2], np.zeros((2, 0)))
    assert [line.contains([share * 50**0.5]) for share in (0.99, 1.01)] == [True, False]
    assert [point.contains(each) for each in ([1, 2], [1, 3])] == [True, False]
    with pytest.raises(InputError, match="empty"):
        relucid.bounds(RUNNING, Star([0, 0], np.eye(2), rows=[[1, 1], [-1, -1]], limits=[0, -0.1]))
    assert ranges(RUNNING, box([-1.7e308] * 2, 1.7e308), "interval").tolist() == [[-np.inf, np.inf]]


def test_a_slow_attack_costs_no_ranges_and_jobs_share_no_lp(cpu_clock):
    cut_ball, model = Star.ball(np.zeros(8), 1).meet(np.ones(8), 0), relucid.load_network(perceptron(0, 8, 4, 3))
    assert relucid.bounds(model, cut_ball, "interval", timeout=2).verdict == "bounded"
    assert {relucid.bounds(model, cut_ball, "exact", timeout=0.05).verdict for _ in range(5)} == {"timed-out"}


@pytest.mark.parametrize("size", [3, 20, 100])
def test_the_shadow_of_a_cut_ball_contains_no_point_beyond_its_edge(size):
    random = np.random.default_rng(size)
    matrix, normal = random.normal(size=(2, size)), np.eye(size)[0]
    shadow = Star.ball(np.zeros(size), 1).meet(normal, -0.3).affine(matrix)
    for direction in random.normal(size=(3, 2)):
        farthest = direction @ matrix / np.linalg.norm(direction @ matrix)
        if farthest[0] > -0.3:  # then it is on the rim of the cut
            farthest = np.append(-0.3, farthest[1:] / np.linalg.norm(farthest[1:]) * 0.91**0.5)
        assert shadow.contains(matrix @ farthest)
        assert not shadow.contains(matrix @ farthest + 1e-6 * direction)
