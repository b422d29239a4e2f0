"""About what each way of bounding a graph costs, in multiplications. Patches and dead units are left out of account."""

from __future__ import annotations

from relucid.graph.graph import INPUT, Graph, Node

_PER_ELEMENT = 4  # an elementwise step takes as long as so many multiplications in a matrix product
_MOST_LISTED_SHARE = 0.2  # of the work; patches go through a list of entries several times slower than BLAS does
_GENERATORS_PER_INPUT = 12  # to reckon with at the start, since open units will add theirs
_FEW_ENTRIES = 4  # for each element; such a map only moves, scales or interpolates


def _of_node(node: Node) -> int:
    if affine := node.op.as_affine:
        return node.size * (_PER_ELEMENT + affine.fan_in)
    if coupled := node.op.as_coupled:
        return node.size * (_PER_ELEMENT + coupled.terms)
    return node.size * _PER_ELEMENT + node.op.column_cost


class Costs:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.column = graph, 0  # of one column through the whole graph
        self._before = {INPUT: 0}  # of one column from each node back to the inputs
        self._units: dict[int, int] = {}  # of a column for each argument of a nonlinear node
        is_exact = {INPUT: True}  # intervals are, up to the first nonlinear node
        for node in graph.nodes:
            self.column += _of_node(node)
            self._before[node.id] = self.column
            is_linear_so_far = all(is_exact[source] for source in node.sources)
            is_exact[node.id] = is_linear_so_far and node.op.as_affine is not None
            if not (node.op.as_affine or is_linear_so_far):
                self._units[node.id] = sum(graph.sizes[source] * self._before[source] for source in node.sources)

    def backwards(self, after: int = INPUT) -> int:
        """A column back to the inputs for each unit of the nodes after this one."""
        return sum(cost for node, cost in self._units.items() if node > after)

    def favour_forwards(self, generators: int, after: int) -> bool:
        """Whether so many columns from this node to the last cost less than `backwards`.

        Going forwards is in float64, which takes twice as long; going back, about half of the units need no column.
        """
        return 4 * generators * (self.column - self._before[after]) <= self.backwards(after)

    def favour_forwards_from(self, free_inputs: int) -> bool:
        """The same for a pass that has not begun."""
        return self.favour_forwards(_GENERATORS_PER_INPUT * free_inputs, INPUT)

    @property
    def suits_patches(self) -> bool:
        """Whether nearly all the work is in maps that have a stencil."""
        from relucid.ops.stencil import has_stencil

        listed = 0
        for node in self._graph.nodes:
            if affine := node.op.as_affine:
                maps = (term.map for term in affine.terms if term.map.fan_in > _FEW_ENTRIES)
                listed += sum(node.size * linear.fan_in for linear in maps if not has_stencil(linear))
            elif node.op.as_coupled:
                listed += _of_node(node)
        return listed <= _MOST_LISTED_SHARE * self.column
