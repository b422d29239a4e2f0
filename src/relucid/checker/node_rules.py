"""Which rule the checker has for each kind of node."""

from __future__ import annotations

import numpy as np

from relucid.checker.activations import PiecesRule
from relucid.checker.curves import CurveRule
from relucid.checker.formulas import formula_of
from relucid.checker.jumps import IndicatorRule, RoundingRule
from relucid.checker.node_rule import Ends, NodeRule
from relucid.checker.pools import PoolRule
from relucid.checker.products import ProductRule, SpeltProductRule
from relucid.checker.quantizers import DynamicRule, LookupRule
from relucid.checker.softmax import SoftmaxRule
from relucid.checker.sums import AffineRule, CopyRule
from relucid.core.arrays import Floats
from relucid.core.errors import InputError
from relucid.core.rounding import EPSILON
from relucid.graph.graph import Graph, Node
from relucid.ops.affine import Selection
from relucid.ops.jumps import ToInteger
from relucid.ops.softmax import LogSumExp, Softmax
from relucid.ops.staircase import Staircase

_TABLE_GAMMA = 2**12 * EPSILON  # as `gamma` in `node_rule`, for nodes that sum only two terms


def rules_for(graph: Graph) -> dict[int, NodeRule]:
    """By the nodes' numbers. Only where there are jumps does it matter that a copy is exact."""
    rules = {node.id: rule_for(node) for node in graph.nodes}
    if not all(node.op.is_continuous for node in graph.nodes):
        rules |= {node.id: CopyRule(node, op) for node, op in graph.affine() if isinstance(op, Selection)}
    return rules


def rule_for(node: Node) -> NodeRule:
    op = node.op
    if affine := op.as_affine:
        spelt = affine.spelt_product
        return SpeltProductRule(node, affine, spelt) if spelt else AffineRule(node, affine)
    if product := op.as_product:
        return ProductRule(node, product)
    if isinstance(op, Softmax | LogSumExp):
        return SoftmaxRule(node, op)
    if pool := op.as_maximum:
        return PoolRule(node, pool)
    if indicator := op.as_indicator:
        return IndicatorRule(node, indicator)
    if lookup := op.as_lookup:
        return LookupRule(node, lookup)
    if dynamic := op.as_dynamic_quantizer:
        return DynamicRule(node, dynamic)
    if isinstance(op, ToInteger | Staircase):
        return RoundingRule(node, op)
    if (pieces := op.as_pieces) and op.is_continuous:
        return PiecesRule(node, pieces)
    if curve := formula_of(op):
        return CurveRule(node, curve)
    raise InputError(f"the certificate checker has no rule for the operator {type(op).__name__}")


def table_of(chain: Graph, codes: Floats) -> Ends | None:
    """The ends of what a chain of elementwise nodes makes of each code, or None if some are not finite."""
    ends = codes[None], codes[None]
    for node in chain.nodes:
        ends = rule_for(node).ends_for([ends], _TABLE_GAMMA)
        if not np.isfinite(ends).all():
            return None
    return ends[0][0], ends[1][0]
