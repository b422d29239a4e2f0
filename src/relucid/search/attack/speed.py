"""A graph made quick to descend on, and the batches that suit it."""

from __future__ import annotations

import threading
from dataclasses import replace

import numpy as np

from relucid.graph.graph import Graph, Node
from relucid.ops.affine import Affine, Term
from relucid.search import heuristics
from relucid.search.context import Query

_INPUT_COPIES = 8  # that a step holds: the points, the gradient, two running means and what is made of them
_KERNEL_BYTES = 20  # for a weight: our float32 copy, and in each direction onnxruntime's model and its packed filters
_WIDEST_COPIES = 3  # a pool's gradient holds its patches, their shares and a temporary


def is_slow_to_run(graph: Graph) -> bool:
    return graph.products >= heuristics.LARGE_PRODUCTS


def _is_copy(op: Affine) -> bool:
    """Whether the operator passes on its first source, and is there only for its error term."""
    first, *others = (term.map for term in op.terms)
    is_identity = first.is_diagonal and (first.weights == 1).all()
    return bool(is_identity and not op.bias.value.any() and not any(other.weights.any() for other in others))


def without_copies(graph: Graph) -> Graph:
    """The same values from fewer nodes, with no regard for error terms."""
    originals: dict[int, int] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        sources = tuple(originals.get(source, source) for source in node.sources)
        if (affine := node.op.as_affine) and node.id != graph.last and _is_copy(affine):
            originals[node.id] = sources[0]
        else:
            nodes.append(replace(node, sources=sources))
    return graph.with_nodes(nodes).part_for([graph.last])


def with_runtime_convolutions(graph: Graph, query: Query) -> Graph:
    """The graph for float32 on the CPU, with onnxruntime's kernels for all its convolutions, if their weights fit.

    They gain only on a large graph. To leave some to NumPy would cost a transposition on either side of each.
    """
    weights = sum(term.map.weights.size for _, op in graph.affine() for term in op.terms if term.map.as_convolution)
    if not query.budget.fits(_KERNEL_BYTES * weights / heuristics.ATTACK_MEMORY_SHARE):
        return graph
    cores = 1 + _count_spare(query.spare_threads, heuristics.MOST_CONVOLUTION_THREADS - 1)

    def quicker(term: Term) -> Term:
        if not (convolution := term.map.as_convolution):
            return term
        from relucid.formats.onnx.convolution import in_the_runtime

        is_heavy = convolution.column_cost * convolution.weights.shape[1] >= heuristics.THREADED_CONVOLUTION_PRODUCTS
        return replace(term, map=in_the_runtime(convolution, cores if is_heavy else 1))

    def changed(node: Node) -> Node:
        if not (affine := node.op.as_affine):
            return node
        return replace(node, op=replace(affine, terms=tuple(map(quicker, affine.terms))))

    return graph.with_nodes(map(changed, graph.nodes))


def _count_spare(spare_threads: threading.Semaphore, most: int) -> int:
    count = sum(spare_threads.acquire(blocking=False) for _ in range(most))
    if count:
        spare_threads.release(count)
    return count


class BatchSizes:
    """How many starts a round has. On a large network the first rounds have fewer, and all stay within the memory."""

    def __init__(self, graph: Graph, query: Query, dtype: str, has_few_inputs: bool) -> None:
        is_on_gpu = getattr(query.device, "name", "cpu").startswith("cuda")
        cells = heuristics.ATTACK_GPU_BATCH_CELLS if is_on_gpu else heuristics.ATTACK_BATCH_CELLS
        affordable = cells // graph.column_cost
        self.most = int(np.clip(affordable, *heuristics.ATTACK_BATCH_RANGE))
        self._samples = min(affordable, heuristics.MOST_SAMPLES) if has_few_inputs else 0
        elements = sum(graph.sizes.values()) + _WIDEST_COPIES * graph.column_cost + _INPUT_COPIES * graph.input_size
        needed = elements * np.dtype(dtype).itemsize / heuristics.ATTACK_MEMORY_SHARE  # of the budget, for each start
        if not query.budget.fits(needed * max(self.most, self._samples)):
            self._limit(int(query.budget.memory // needed))
        self.starts = self.most
        if not is_on_gpu:
            self.starts = min(max(heuristics.FIRST_ROUND_PRODUCTS // max(graph.products, 1), 2), self.most)

    @property
    def samples(self) -> int:
        """The number of points from which a round picks its starts."""
        return max(self._samples, self.starts)

    def _limit(self, count: int) -> None:
        self.most, self._samples = max(min(self.most, count), 1), min(self._samples, count)

    def widen(self) -> None:
        self.starts = min(2 * self.starts, self.most)

    def halve(self) -> None:
        """For good, since memory has run out."""
        self._limit(self.samples // 2)
        self.starts = min(self.starts, self.most)
