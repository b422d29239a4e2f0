"""Two steps of a backward pass as compiled loops, for long bisections. They form the same terms as the rules do.

NumPy goes over a batch's coefficients fifteen times for each layer, and these loops twice. They also let go of the
interpreter's lock for longer, which threads need.
"""

from __future__ import annotations

import numpy as np

from relucid.checker.activations import EnclosedPieces
from relucid.checker.arithmetic import Enclosure
from relucid.checker.curves import EnclosedCurve
from relucid.checker.sums import EnclosedAffine
from relucid.core.arrays import Floats, Indices
from relucid.kernels.cache import kernel


@kernel
def _between_planes(
    a: Floats, rows: Indices, lower: tuple[Floats, Floats], upper: tuple[Floats, Floats], p: Floats, terms: Floats
) -> None:
    """`BetweenPlanes.pull`. It fills in the coefficients `p`, and the `terms` of the constant."""
    for row in range(len(a)):
        below, above = rows[row] % len(lower[0]), rows[row] % len(upper[0])
        for unit in range(a.shape[1]):
            positive = a[row, unit] if a[row, unit] > 0 else 0.0
            negative = a[row, unit] - positive
            p[row, unit] = positive * lower[0][below, unit] + negative * upper[0][above, unit]
            terms[row, unit] = positive * lower[1][below, unit] + negative * upper[1][above, unit]


@kernel
def _affine_terms(a: Floats, rows: Indices, bias: Floats, noise: Floats, terms: Floats) -> None:
    """The terms of the constant in `EnclosedAffine.pull`."""
    for row in range(len(a)):
        case = rows[row] % len(noise)
        for element in range(a.shape[1]):
            terms[row, element] = a[row, element] * bias[element] - abs(a[row, element]) * noise[case, element]


def _in_rows(table: Floats) -> Floats:
    """In the one layout that the loops are compiled for."""
    return table if table.flags.c_contiguous and table.flags.writeable else table.copy()


class CompiledEnclosure(Enclosure):
    def through(self, node: int, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        enclosed = self.nodes[node]
        if stated is not None or type(enclosed) not in (EnclosedAffine, EnclosedPieces, EnclosedCurve):
            return super().through(node, a, rows, stated)
        a, terms = _in_rows(a), np.empty(a.shape)
        if isinstance(enclosed, EnclosedAffine):
            _affine_terms(a, rows, _in_rows(enclosed.op.bias.value), _in_rows(enclosed.noise), terms)
            parts = [a @ block.weights for block in enclosed.blocks]
        else:
            assert isinstance(enclosed, EnclosedPieces | EnclosedCurve)
            lower, upper = (
                (_in_rows(each.slopes), _in_rows(each.offsets)) for each in (enclosed.lower, enclosed.upper)
            )
            parts = [np.empty(a.shape)]
            _between_planes(a, rows, lower, upper, parts[0], terms)
        return parts, terms @ np.ones(a.shape[1])


def load_loops() -> None:
    """Compile them, or load them from the cache."""
    table, rows = np.zeros((1, 1)), np.zeros(1, np.intp)
    _between_planes(table, rows, (table, table), (table, table), table.copy(), table.copy())
    _affine_terms(table, rows, table[0], table, table.copy())
