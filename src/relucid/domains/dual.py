"""Lower bounds on batches of subproblems, improved by ascent on slopes and multipliers.

Any slopes and any multipliers of the right sign give a sound bound, so the optimiser can only cost tightness. The
gradient needs no autodiff: it is read off a forward pass through the very lines that the backward pass chose.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from relucid.basics.arrays import Array, Floats, Indices, Mask
from relucid.basics.budget import Budget
from relucid.basics.rounding import TINY, Reals, gamma, lower_or_unknown
from relucid.domains.backsub import Bounds, Step, unsettled_arguments
from relucid.domains.tuned import TunedActivation, TunedMaximum
from relucid.model.graph import INPUT
from relucid.model.network import Elements
from relucid.ops import Activation, Affine

_BATCH_CELLS = 2**19
_OUTPUT_STEPS, INNER_STEPS = 40, 6
_RATE, _DECAY = 0.15, 0.96
_MOMENTUM, _MEMORY = 0.7, 0.95
WITHIN_ROUNDING = 20  # times the margins' own error term


@dataclass(frozen=True, eq=False)
class Subproblems:
    """One a column."""

    phases: Mask  # of the units that are open at the root, node after node
    parameters: Array
    weights: Floats  # of the required margins
    share: Floats
    bound: Floats

    def __len__(self) -> int:
        return len(self.share)

    def take(self, columns: Indices | Mask) -> Subproblems:
        return Subproblems(*(getattr(self, each.name)[..., columns] for each in fields(self)))

    @staticmethod
    def concatenate(parts: Sequence[Subproblems]) -> Subproblems:
        return Subproblems(*(np.hstack([getattr(part, each.name) for part in parts]) for each in fields(Subproblems)))


@dataclass(frozen=True, eq=False)
class Outcome:
    bounded: Subproblems
    points: Floats  # where each relaxation is least
    split_unit: Indices  # -1 if every unit has one phase
    is_marginal: Mask  # the bound is within rounding of zero, so splitting may never raise it


def first_half(options: Mask) -> Mask:
    """The first half of the true entries along axis 0."""
    return options & (np.cumsum(options, axis=0) <= options.sum(axis=0) // 2)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes, dtype=int).tolist(), strict=True)]


class DualAscent:
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._tuned = {
            node.id: (TunedActivation if isinstance(op, Activation) else TunedMaximum)(bounds, node)
            for node, op in bounds.graph.nonlinear()
        }
        self._steps: dict[int, Step] = bounds.steps | self._tuned
        layers = list(self._tuned.values())
        self._phase_rows = _slices([layer.root_phases.size for layer in layers])
        self._parameter_rows = _slices([layer.parameter_count for layer in layers])
        counts = [layer.root_phases.shape[1] for layer in layers for _ in layer.units]
        self._unit_rows = _slices(counts)
        self.batch_size = int(np.clip(_BATCH_CELLS // bounds.graph.column_cost, 4, 256))

    def root(self, required: Indices) -> Subproblems:
        layers = self._tuned.values()
        phases = np.concatenate([np.zeros(0, bool), *(layer.root_phases.ravel() for layer in layers)])
        parameters = np.zeros((sum(layer.parameter_count for layer in layers), 1), np.float32)
        lower = self._bounds.low[self._bounds.graph.last][required]
        weights = (np.arange(len(required)) == lower.argmax()).astype(float)
        return Subproblems(phases[:, None], parameters, weights[:, None], np.ones(1), lower.max(keepdims=True))

    def phases(self, batch: Subproblems, column: int) -> dict[int, Mask]:
        phases = {node: mask.copy() for node, mask in self._bounds.phases.items()}
        for (node, layer), rows in zip(self._tuned.items(), self._phase_rows, strict=True):
            phases[node][layer.units] = batch.phases[rows, column].reshape(layer.root_phases.shape)
        return phases

    def split(self, parents: Subproblems, units: Indices) -> Subproblems:
        children = parents.take(np.tile(np.arange(len(parents)), 2))
        for column, unit in enumerate(units.tolist()):
            rows = self._unit_rows[unit]
            half = first_half(parents.phases[rows, column])
            children.phases[rows, column] = half
            children.phases[rows, column + len(parents)] &= ~half
        return replace(children, share=children.share / 2)

    def improve(
        self,
        batch: Subproblems,
        required: Indices,
        steps: int,
        level: float,
        budget: Budget,
        fixed_weights: bool = False,
    ) -> Outcome:
        """Raise the bounds until they are above `level`, for at most so many steps."""
        layers, last = list(self._tuned.values()), self._bounds.graph.last
        # The margins' weights are the last rows, so that one optimiser serves all.
        current = np.vstack([batch.parameters, batch.weights])
        gradient, velocity, energy, scale = np.zeros((4, *current.shape))
        weight_rows = slice(len(batch.parameters), None)
        for layer, phase_rows, rows in zip(layers, self._phase_rows, self._parameter_rows, strict=True):
            layer.prepare(batch.phases[phase_rows].reshape(*layer.root_phases.shape, len(batch)), current[rows])
        best, best_bound = current.copy(), np.full(len(batch), -np.inf)
        for step in range(steps):
            budget.check()
            objective = np.zeros((self._bounds.graph.sizes[last], len(batch)))
            np.add.at(objective, required, current[weight_rows])
            bound, slopes = self._bounds.least(last, objective, self._steps)
            # It bounds the largest margin only once divided by the total weight, which rounding keeps from being 1.
            bound = lower_or_unknown((bound - gamma(len(required)) * np.abs(bound)) / objective.sum(axis=0))
            is_better = bound > best_bound
            best[:, is_better], best_bound[is_better] = current[:, is_better], bound[is_better]
            points = self._bounds.minimisers(slopes)
            if step == steps - 1 or (best_bound > level).all():
                break
            margins = self._push(points)[required]
            gradient[weight_rows], scale[weight_rows] = (
                margins - (margins * current[weight_rows]).sum(axis=0),
                0.5 * (not fixed_weights),
            )
            for layer, rows in zip(layers, self._parameter_rows, strict=True):
                layer.write_gradient(gradient[rows], scale[rows])
            velocity += (1 - _MOMENTUM) * (gradient - velocity)
            energy += (1 - _MEMORY) * (gradient**2 - energy)
            rate = _RATE * _DECAY**step * np.sqrt(1 - _MEMORY ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
            current += np.nan_to_num(rate * scale * velocity / (np.sqrt(energy) + TINY), copy=False, posinf=0, neginf=0)
            for layer in layers:
                layer.project()
            weights = np.maximum(current[weight_rows], 0) + 1e-12 * (len(required) == 1)
            current[weight_rows] = weights / np.maximum(weights.sum(axis=0), TINY)
        scores = np.vstack([np.full((1, len(batch)), -0.5), *(layer.split_scores() for layer in layers)])
        bounded = Subproblems(
            batch.phases,
            best[: weight_rows.start].astype(np.float32),
            best[weight_rows],
            batch.share,
            np.maximum(best_bound, batch.bound),
        )
        rounding = WITHIN_ROUNDING * self._bounds.noise[last] @ objective
        return Outcome(
            bounded,
            points,
            scores.argmax(axis=0) - 1,
            ~(best_bound < level - rounding) | (best_bound == -np.inf),
        )

    def _push(self, points: Floats) -> Floats:
        values = {INPUT: points}
        for node in self._bounds.graph.nodes:
            sources = [values[source] for source in node.sources]
            is_affine = isinstance(node.op, Affine)
            values[node.id] = node.op.evaluate(*sources) if is_affine else self._tuned[node.id].push(*sources)
        return values[self._bounds.graph.last]


def optimised_least(bounds: Bounds, rows: Indices, budget: Budget, steps: int = _OUTPUT_STEPS) -> Floats:
    """Lower bounds on some elements of the last node, each with slopes of its own."""
    dual = DualAscent(bounds)
    copies = dual.root(rows).take(np.zeros(len(rows), np.intp))
    batch = replace(copies, weights=np.eye(len(rows)), bound=bounds.low[bounds.graph.last][rows])
    return dual.improve(batch, rows, steps, np.inf, budget, fixed_weights=True).bounded.bound


def optimised_bounds(plain: Bounds, budget: Budget) -> Generator[None, None, Bounds]:
    """The bounds once more, layer by layer, with slopes tuned for each open unit. It yields between batches."""
    graph = plain.graph
    bounds = Bounds.of_inputs(graph, (plain.low[INPUT], plain.high[INPUT]), plain.ball)
    for node in graph.nodes:
        source = node.sources[0]
        if not isinstance(node.op, Affine) and bounds.phases:
            for some in bounds.chunks(source, unsettled_arguments(node.op, bounds.low[source], bounds.high[source])):
                rows, signs = np.arange(2 * len(some)), Reals.of(np.repeat([1.0, -1.0], len(some)))
                elements = Elements(np.full(len(rows), source), np.tile(some, 2))
                part = graph.ending_in(*elements.combine(rows, signs, Reals.of(0.0 * rows), graph.sizes))
                own = bounds.continued_on(part)
                own.advance(part.nodes[-1], budget)
                lower, negated_upper = optimised_least(own, rows, budget, INNER_STEPS).reshape(2, -1)
                bounds.low[source][some], bounds.high[source][some] = lower, -negated_upper
                yield None
        bounds.advance(node, budget, inner=False, known=plain)
    return bounds
