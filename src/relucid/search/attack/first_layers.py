"""The first layers of a quantized graph, as units with sparse links and tabulated functions, for annealing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from relucid.core.arrays import Array
from relucid.graph.graph import INPUT, Graph, Node
from relucid.kernels.annealing import LinkedUnits, StepTables
from relucid.search import heuristics


@dataclass(frozen=True, eq=False)
class FirstLayers:
    """Some activations and quantizers of a graph, with nothing but each other and affine nodes before them."""

    graph: Graph
    nodes: tuple[Node, ...]

    @staticmethod
    def of_each_depth(graph: Graph, most_links: int) -> list[FirstLayers]:
        """Those up to the first rounding of weighted sums, those up to the second, and so on while they fit."""
        fan_ins, links, has_sums = {INPUT: 1}, 0, False  # about how many units each element of a node is a sum of
        layers, depths = list[Node](), list[FirstLayers]()
        for node in graph.nodes:
            if not all(source in fan_ins for source in node.sources):
                continue
            if affine := node.op.as_affine:
                terms = zip(affine.terms, node.sources, strict=True)
                fan_ins[node.id] = sum(term.map.fan_in * fan_ins[source] for term, source in terms)
            elif node.op.as_activation:
                fan_in, fan_ins[node.id] = fan_ins[node.sources[0]], 1
                links += node.size * fan_in
                if links > most_links:
                    break
                layers.append(node)
                has_sums |= fan_in > 1
                if node.op.is_continuous:
                    continue
                if has_sums:
                    depths.append(FirstLayers(graph, tuple(layers)))
                elif depths:  # it rounds single results of the last depth, so it belongs to that
                    depths[-1] = FirstLayers(graph, tuple(layers))
                has_sums = False
        return depths

    @cached_property
    def _ids(self) -> list[int]:
        return [INPUT, *(node.id for node in self.nodes)]

    @cached_property
    def units(self) -> LinkedUnits:
        ids = self._ids
        sizes = [self.graph.sizes[each] for each in ids]
        firsts, count = np.cumsum([0, *sizes], dtype=np.int32), sum(sizes)
        # For each node, the slopes of its elements on the units' values.
        slopes = {
            each: sparse.eye_array(size, count, k=first, format="csr", dtype=np.float32)
            for each, size, first in zip(ids, sizes, firsts, strict=False)
        }
        before = self.graph.part_for(ids)
        arguments = [sparse.csr_array((sizes[0], count), dtype=np.float32)]
        for node in before.nodes:
            if affine := node.op.as_affine:
                slopes[node.id] = sparse.csr_array((node.size, count), dtype=np.float32)
                for term, source in zip(affine.terms, node.sources, strict=True):
                    rows, columns, weights = term.map.entries()
                    matrix = sparse.csr_array((weights.astype(np.float32), (rows, columns)), term.map.shape)
                    slopes[node.id] += matrix @ slopes[source]
            else:
                arguments.append(slopes[node.sources[0]])
            for source in before.last_read_by(node):
                del slopes[source]
        links, layers = sparse.vstack(arguments).tocsc(), np.repeat(np.arange(len(ids), dtype=np.int32), sizes)
        return LinkedUnits(firsts, layers, links.indptr.astype(np.int32), links.indices.astype(np.int32), links.data)

    def arguments(self, values: Mapping[int, Array]) -> Array:
        """[unit], given each node's values as [element, 1]."""
        later = (values[node.sources[0]] for node in self.nodes)
        return np.concatenate([values[INPUT], *later], dtype=np.float32)[:, 0]

    def tables(self, points: Array) -> StepTables:
        """The layers' functions around the values that some points, [input, point], give.

        A cell's width is a power of two, so a quantizer's jumps lie between cells.
        """
        values = self.graph.part_for(self._ids).evaluate(points)
        cells, count = heuristics.ANNEALING_TABLE_CELLS, len(self.nodes) + 1
        tables = StepTables(
            np.zeros(count, np.float32), np.ones(count, np.float32), np.zeros((count, cells), np.float32)
        )
        for layer, node in enumerate(self.nodes, 1):
            _, exponent = math.frexp(float(np.abs(values[node.sources[0]]).max()))
            width = math.ldexp(4 / cells, exponent)  # so the cells reach at least twice as far as the arguments
            tables.origins[layer], tables.cells_per_unit[layer] = -width * cells / 2, 1 / width
            tables.values[layer] = node.op.evaluate((np.arange(cells) + 0.5 - cells / 2) * width)
        return tables

    def costs(self, values: Mapping[int, Array], weights: Array) -> Array:
        """[unit]: the gradient of `weights` times the graph's last node, along the paths that pass no other unit."""

        def stopped_at_units(node: Node, _: Array, part: Array) -> Array:
            return np.zeros_like(part) if node.id in self._ids else part

        gradients = dict(self.graph.gradients(values, weights, adjusted=stopped_at_units))
        return np.nan_to_num(np.concatenate([gradients[each] for each in self._ids], dtype=np.float32)[:, 0])
