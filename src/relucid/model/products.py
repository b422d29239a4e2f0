"""Products of two scalars of a graph, spelt with squares: x y = ((x + y)^2 - (x - y)^2) / 4.

A runtime multiplies directly. The last node's error term covers that, as its terms add up to at least |x y| in size.
"""

import numpy as np

from relucid.basics.arrays import Indices
from relucid.basics.rounding import Reals
from relucid.model.graph import GraphBuilder
from relucid.model.network import Elements
from relucid.ops.power import SQUARE


def add_products(builder: GraphBuilder, left: Elements, right: Elements, rows: Indices, size: int) -> int:
    """Add a node of `size` elements, in which element `rows[k]` sums `left[k]` times `right[k]`."""
    count = len(left)
    mixed = np.flatnonzero((left.nodes != right.nodes) | (left.positions != right.positions))
    # One unit for each x + y, or just x if it is its own partner, and then one for each x - y.
    differences, ones = count + np.arange(len(mixed)), np.ones(len(mixed))
    terms = Elements.concatenate([left, right.take(mixed), left.take(mixed), right.take(mixed)])
    units = np.concatenate([np.arange(count), mixed, differences, differences])
    signs, zero = np.concatenate([np.ones(count), ones, ones, -ones]), np.zeros(count + len(mixed))
    op, sources = terms.combine(units, Reals.of(signs), Reals.of(zero), builder.sizes)
    squares = Elements(np.full(len(zero), builder.add(SQUARE, builder.add(op, *sources))), np.arange(len(zero)))
    weights = np.ones(len(zero))
    weights[mixed], weights[differences] = 0.25, -0.25
    op, sources = squares.combine(
        np.append(rows, rows[mixed]), Reals.of(weights), Reals.of(np.zeros(size)), builder.sizes
    )
    return builder.add(op, *sources)
