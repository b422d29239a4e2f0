"""What the engines know of products, in the checker's numbering."""

from __future__ import annotations

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.checker.claim import Claim
from relucid.core.arrays import Indices
from relucid.graph.graph import Node
from relucid.graph.products import taken_as_products


def slots_of_spelt_products(claim: Claim, bounds: Bounds) -> Indices:
    """Those that a leaf lists, to take the same way through each spelt product as an ascent on these bounds."""
    chosen = {node: taken_as_products(step) for node, step in bounds.steps.items()}
    slots = [claim.arguments[node].start + elements for node, elements in chosen.items() if len(elements)]
    return np.concatenate([np.zeros(0, np.intp), *slots])


def factor_element(claim: Claim, node: Node, argument: int) -> int:
    """The element that one of a product's arguments reads. Those of the left factor come first."""
    op = node.op.as_product
    assert op
    if argument < op.left.index.size:
        return claim.spans[node.sources[0]].start + int(op.left.index.flat[argument])
    return claim.spans[node.sources[1]].start + int(op.right.index.flat[argument - op.left.index.size])
