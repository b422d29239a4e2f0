"""Independent truth for tiny networks: enumerate every phase, and decide each region with z3's exact arithmetic.

Nothing here uses relucid's graph, bounds or solvers.
"""

import itertools
from fractions import Fraction

import numpy as np
import z3
from models import chain, node

LEAKY_SLOPE = 0.25
CLIP_ENDS = -0.5, 1.0
POOL_ARGUMENTS, POOL_WINDOW, POOL_STRIDE = 5, 3, 2  # so there are two windows, which share an argument


def exact(number):
    return z3.RealVal(str(Fraction(number)))


def dot(weights, values):
    return z3.Sum([exact(weight) * value for weight, value in zip(weights, values, strict=True)])


class TinyNetwork:
    """Dense layers with assorted nonlinearities, and sometimes a residual link from the inputs to the outputs.

    Weights are multiples of 1/4, so ties, dead units and zero margins are common. Each of `layers` is a kind, weights
    and a bias; `head` is the last weights and bias; and `skip` is the weights of the residual link.
    """

    KINDS = ("Relu", "Relu", "Relu", "LeakyRelu", "Abs", "Clip", "MaxPool")

    def __init__(self, random):
        self.inputs, self.outputs = int(random.integers(1, 4)), 2
        self.layers, width = [], self.inputs
        for _ in range(random.integers(1, 3)):
            kind = str(random.choice(self.KINDS))
            if kind == "MaxPool":
                arguments, units = POOL_ARGUMENTS, 2
            elif kind == "Clip":
                arguments = units = 2  # each has three phases, and every combination is tried
            else:
                arguments = units = int(random.integers(2, 4))
            self.layers.append((kind, self._weights(random, arguments, width), self._weights(random, arguments)))
            width = units
        self.head = self._weights(random, self.outputs, width), self._weights(random, self.outputs)
        self.skip = self._weights(random, self.outputs, self.inputs)
        if random.random() >= 0.3:
            self.skip[:] = 0

    @staticmethod
    def _weights(random, *shape):
        return random.integers(-6, 7, shape) / 4

    @staticmethod
    def _nonlinear_steps(kind):
        if kind == "MaxPool":
            pool = node("MaxPool", kernel_shape=[POOL_WINDOW], strides=[POOL_STRIDE])
            return [node("Reshape", np.array([1, 1, POOL_ARGUMENTS])), pool, node("Flatten")]
        if kind == "LeakyRelu":
            return [node(kind, alpha=LEAKY_SLOPE)]
        if kind == "Clip":
            return [node(kind, *CLIP_ENDS)]
        return [node(kind)]

    def onnx(self, spelling=None):
        """`spelling` may give other steps for a layer, as the functions in spellings.py do."""
        steps = []
        for number, (kind, weights, bias) in enumerate(self.layers):
            activation = self._nonlinear_steps(kind)
            plain = [node("Gemm", weights, bias, transB=1), *activation]
            steps += spelling(weights, bias, activation, f"layer{number}") if spelling else plain
        steps.append(node("Gemm", *self.head, transB=1, name="head"))
        if self.skip.any():
            steps += [node("MatMul", self.skip.T, source="X"), node("Add", "head")]
        return chain([1, self.inputs], *steps)

    @staticmethod
    def _phases(kind, z):
        """For each unit of a layer whose arguments are `z`, a (condition, value) pair for each of its phases."""

        def winners(window):
            return [(z3.And([winner >= rival for rival in window]), winner) for winner in window]

        if kind == "MaxPool":
            return [winners(z[start : start + POOL_WINDOW]) for start in (0, POOL_STRIDE)]
        if kind == "Clip":
            low, high = map(exact, CLIP_ENDS)
            return [[(v <= low, low), (z3.And(v >= low, v <= high), v), (v >= high, high)] for v in z]
        left_slope = exact({"Relu": 0, "LeakyRelu": LEAKY_SLOPE, "Abs": -1}[kind])
        return [[(v <= 0, left_slope * v), (v >= 0, v)] for v in z]

    def _input_variables(self):
        return z3.Reals([f"x{i}" for i in range(self.inputs)])

    def regions(self, solver, x, values=None, depth=0):
        """Yield the outputs in each feasible linear region, with its constraints asserted meanwhile."""
        values = x if values is None else values
        if depth == len(self.layers):
            rows = zip(*self.head, self.skip, strict=True)
            yield [dot(row, values) + exact(bias) + dot(skip_row, x) for row, bias, skip_row in rows]
            return
        kind, weights, bias = self.layers[depth]
        z = [dot(row, values) + exact(b) for row, b in zip(weights, bias, strict=True)]
        for choice in itertools.product(*self._phases(kind, z)):
            solver.push()
            solver.add([condition for condition, _ in choice])
            if solver.check() == z3.sat:
                yield from self.regions(solver, x, [value for _, value in choice], depth + 1)
            solver.pop()

    def largest(self, low, high, weights):
        """The exact maximum of `weights @ y` over a box."""
        x, solver, maxima = self._input_variables(), z3.Optimize(), []
        solver.add([z3.And(v >= exact(a), v <= exact(b)) for v, a, b in zip(x, low, high, strict=True)])
        for y in self.regions(solver, x):
            solver.push()
            objective = solver.maximize(dot(weights, y))
            solver.check()
            maxima.append(Fraction(str(objective.value())))
            solver.pop()
        return max(maxima)

    def verdict(self, build, at=None):
        """`build(x, y, all_of, any_of, number)` makes the property. With `at`, only that input counts."""
        x, solver = self._input_variables(), z3.Solver()
        if at is not None:
            solver.add([v == exact(value) for v, value in zip(x, at, strict=True)])
        found = any(solver.check(build(x, y, z3.And, z3.Or, exact)) == z3.sat for y in self.regions(solver, x))
        return "sat" if found else "unsat"


def random_query(seed):
    """A network, and a property whose threshold is at, next to or away from the true maximum.

    The property is a function, as `TinyNetwork.verdict` takes it, so that it can be built for z3 or for relucid.
    """
    random = np.random.default_rng(seed)
    network = TinyNetwork(random)
    low = random.integers(-8, 4, network.inputs) / 4
    high = low + random.choice([0, 1, 2, 3, 4], network.inputs, p=[0.1, 0.2, 0.3, 0.2, 0.2])
    weights = random.choice([-1, 1, 2], 2)
    top = network.largest(low, high, weights)
    threshold = top + Fraction(random.choice(["0", "0", "0", "1e-12", "-1e-12", "1e-3", "-1e-3", "0.3", "-0.3", "-1"]))
    is_strict = random.random() < 0.5
    shape = random.choice(["plain", "and", "or", "inputs", "mixed", "equal", "boxes"])
    level = Fraction(int(random.integers(-8, 9)), 4)
    middle = Fraction((low[0] + high[0]) / 2)

    def build(x, y, all_of, any_of, number):
        region = [x[i] >= number(end) for i, end in enumerate(low)]
        region += [x[i] <= number(end) for i, end in enumerate(high)]
        total = int(weights[0]) * y[0] + int(weights[1]) * y[1]
        main = total > number(threshold) if is_strict else total >= number(threshold)
        if shape == "plain":
            conditions = [main]
        elif shape == "and":
            conditions = [main, y[0] <= number(level)]
        elif shape == "or":
            corner = all_of([y[0] > number(level + 3), y[1] < number(level)])
            conditions = [any_of([corner, main])]
        elif shape == "inputs":
            conditions = [main, x[0] + 2 * x[network.inputs - 1] < number(level)]
        elif shape == "mixed":
            conditions = [main, any_of([y[1] >= x[0] + number(level), y[0] <= x[0]])]
        elif shape == "equal":
            value = threshold - Fraction(1, 3) if is_strict else threshold  # a third is no float
            conditions = [total == number(value)]
        else:
            left, right = all_of([x[0] < number(middle), main]), all_of([x[0] > number(middle), y[1] > number(9)])
            conditions = [any_of([left, right])]
        return all_of(region + conditions)

    return network, build
