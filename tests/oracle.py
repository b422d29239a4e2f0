"""Independent truth for tiny networks: enumerate every phase, and decide each region with z3's exact arithmetic.

Nothing here uses relucid's graph, bounds or solvers.
"""

import itertools
from fractions import Fraction

import numpy as np
import z3
from models import chain, node


def exact(number):
    return z3.RealVal(str(Fraction(number)))


def dot(weights, values):
    return z3.Sum([exact(weight) * value for weight, value in zip(weights, values, strict=True)])


class TinyNetwork:
    """Dense layers with assorted nonlinearities and sometimes a residual link. Weights are multiples of 1/4, so
    ties, dead units and zero margins are common."""

    KINDS = ("Relu", "Relu", "Relu", "LeakyRelu", "Abs", "Clip", "MaxPool")

    def __init__(self, random):
        self.inputs, self.outputs = int(random.integers(1, 4)), 2
        self.layers, width = [], self.inputs
        for _ in range(random.integers(1, 3)):
            kind = str(random.choice(self.KINDS))
            size = 5 if kind == "MaxPool" else 2 if kind == "Clip" else int(random.integers(2, 4))
            self.layers.append((kind, self._weights(random, size, width), self._weights(random, size)))
            width = 2 if kind == "MaxPool" else size
        self.head = self._weights(random, self.outputs, width), self._weights(random, self.outputs)
        self.skip = self._weights(random, self.outputs, self.inputs) * (random.random() < 0.3)

    @staticmethod
    def _weights(random, *shape):
        return random.integers(-6, 7, shape) / 4

    def onnx(self):
        steps = []
        for kind, weights, bias in self.layers:
            steps.append(node("Gemm", weights, bias, transB=1))
            if kind == "MaxPool":
                pool = node("MaxPool", kernel_shape=[3], strides=[2])
                steps += [node("Reshape", np.array([1, 1, 5])), pool, node("Flatten")]
            else:
                steps.append({"LeakyRelu": node(kind, alpha=0.25), "Clip": node(kind, -0.5, 1.0)}.get(kind, node(kind)))
        steps.append(node("Gemm", *self.head, transB=1, name="head"))
        if self.skip.any():
            steps += [node("MatMul", self.skip.T, source="X"), node("Add", "head")]
        return chain([1, self.inputs], *steps)

    @staticmethod
    def _phases(kind, z):
        """For each unit, its (condition, value) pairs."""
        if kind == "MaxPool":
            return [[(z3.And([a >= b for b in z[i : i + 3]]), a) for a in z[i : i + 3]] for i in (0, 2)]
        if kind == "Clip":
            low, high = exact(-0.5), exact(1)
            return [[(v <= low, low), (z3.And(v >= low, v <= high), v), (v >= high, high)] for v in z]
        left = exact({"Relu": 0, "LeakyRelu": 0.25, "Abs": -1}[kind])
        return [[(v <= 0, left * v), (v >= 0, v)] for v in z]

    def regions(self, solver, x, values=None, depth=0):
        """Yield the outputs in each feasible linear region, with its constraints asserted meanwhile."""
        values = x if values is None else values
        if depth == len(self.layers):
            yield [dot(w, values) + exact(b) + dot(s, x) for w, b, s in zip(*self.head, self.skip, strict=True)]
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
        x, best = z3.Reals([f"x{i}" for i in range(self.inputs)]), []
        solver = z3.Optimize()
        solver.add([z3.And(v >= exact(a), v <= exact(b)) for v, a, b in zip(x, low, high, strict=True)])
        for y in self.regions(solver, x):
            solver.push()
            objective = solver.maximize(dot(weights, y))
            solver.check()
            best.append(Fraction(str(objective.value())))
            solver.pop()
        return max(best)

    def verdict(self, build, at=None):
        """`build(x, y, all_of, any_of, number)` makes the property. With `at`, only that input counts."""
        x, solver = z3.Reals([f"x{i}" for i in range(self.inputs)]), z3.Solver()
        if at is not None:
            solver.add([v == exact(value) for v, value in zip(x, at, strict=True)])
        found = any(solver.check(build(x, y, z3.And, z3.Or, exact)) == z3.sat for y in self.regions(solver, x))
        return "sat" if found else "unsat"


def random_query(seed):
    """A network, and a property whose threshold is at, next to or away from the true maximum."""
    random = np.random.default_rng(seed)
    network = TinyNetwork(random)
    low = random.integers(-8, 4, network.inputs) / 4
    high = low + random.choice([0, 1, 2, 3, 4], network.inputs, p=[0.1, 0.2, 0.3, 0.2, 0.2])
    weights = random.choice([-1, 1, 2], 2)
    top = network.largest(low, high, weights)
    threshold = top + Fraction(random.choice(["0", "0", "0", "1e-12", "-1e-12", "1e-3", "-1e-3", "0.3", "-0.3", "-1"]))
    strict, shape = random.random() < 0.5, random.choice(["plain", "and", "or", "inputs", "mixed", "equal", "boxes"])
    level, middle = Fraction(int(random.integers(-8, 9)), 4), Fraction((low[0] + high[0]) / 2)

    def build(x, y, all_of, any_of, number):
        region = [x[i] >= number(low[i]) for i in range(len(low))] + [x[i] <= number(high[i]) for i in range(len(low))]
        total = int(weights[0]) * y[0] + int(weights[1]) * y[1]
        main = total > number(threshold) if strict else total >= number(threshold)
        extra = {
            "plain": [main],
            "and": [main, y[0] <= number(level)],
            "or": [any_of([all_of([y[0] > number(level + 3), y[1] < number(level)]), main])],
            "inputs": [main, x[0] + 2 * x[len(low) - 1] < number(level)],
            "mixed": [main, any_of([y[1] >= x[0] + number(level), y[0] <= x[0]])],
            "equal": [total == number(threshold - Fraction(1, 3) * int(strict))],
            "boxes": [
                any_of([all_of([x[0] < number(middle), main]), all_of([x[0] > number(middle), y[1] > number(9)])])
            ],
        }[shape]
        return all_of(region + extra)

    return network, build
