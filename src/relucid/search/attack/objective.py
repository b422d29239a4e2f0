"""A goal as the attack descends on it: its value, and the margins that bring that value down."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Array
from relucid.core.tensors import namespace
from relucid.ops.maximum import soft_shares
from relucid.ops.views import View
from relucid.search import heuristics
from relucid.spec.problem import Gate


class _Layer(NamedTuple):
    """Gates of one kind and size. `parts` is [gate, part], a view of the margins and of the earlier layers' gates."""

    needs_all: bool
    parts: View


class Objective:
    """A gate whose like gates are taken together, so that a goal of many cases costs few calls, on any device."""

    def __init__(self, root: Gate, margin_count: int) -> None:
        heights: dict[Gate, int] = {}
        alike: dict[tuple[int, bool, int], list[Gate]] = defaultdict(list)
        for gate in root.post_order():
            heights[gate] = 1 + max((heights[child] for child in gate.gates), default=0)
            alike[heights[gate], gate.needs_all, len(gate.margins) + len(gate.gates)].append(gate)
        rows: dict[Gate, int] = {}  # among the margins, followed by each layer's gates
        self._layers: list[_Layer] = []
        count = margin_count
        for (_, needs_all, size), gates in sorted(alike.items(), key=lambda item: item[0]):
            parts = [[*gate.margins.tolist(), *(rows[child] for child in gate.gates)] for gate in gates]
            if size == 1:  # such a gate is its one part
                rows |= {gate: part for gate, (part,) in zip(gates, parts, strict=True)}
            else:
                self._layers.append(_Layer(needs_all, View(np.array(parts, np.intp), count)))
                rows |= {gate: count + number for number, gate in enumerate(gates)}
                count += len(gates)
        self._root = rows[root]

    def _rows(self, margins: Array) -> Array:
        xp, rows = namespace(margins), margins
        for needs_all, parts in self._layers:
            rows = xp.concat([rows, (xp.max if needs_all else xp.min)(parts.read(rows), axis=1)])
        return rows

    def value(self, margins: Array) -> Array:
        """`Gate.value`, for margins as [margin, start]."""
        return self._rows(margins)[self._root]

    def weights(self, margins: Array, warmth: float) -> Array:
        """[margin, start]. A gate shares its weight among its worst parts if it needs all, or gives it to its best."""
        xp, rows = namespace(margins), self._rows(margins)
        weights = xp.zeros_like(rows)
        weights[self._root] = 1
        for needs_all, view in reversed(self._layers):
            count = view.source_size
            parts = view.read(rows[:count])
            if needs_all:
                by_size, by_deviation = heuristics.GOAL_SCALE
                scale = by_size * abs(rows[count : len(weights)]) + by_deviation * xp.std(parts, axis=1)
                shares = soft_shares(parts, warmth * scale[:, None], axis=1)
            else:
                shares = xp.arange(parts.shape[1], device=parts.device)[:, None] == parts.argmin(1)[:, None]
            weights = weights[:count] + view.add_up(shares * weights[count:, None])
        return weights
