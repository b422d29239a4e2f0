"""Interval arithmetic on a batch of boxes, in PyTorch, so that training can narrow the bounds (IBP).

A quantizer never falls, so it takes the ends of an interval to those of its result (QA-IBP; Lechner et al., 2023).
"""

from __future__ import annotations

from functools import cached_property, partial

import torch

from relucid.core.arrays import Mask
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation, Coupled, Maximum
from relucid.ops.product import Product
from relucid.reduction.map_rules import rules_of
from relucid.reduction.torch_graph import TorchGraph, axes_of
from relucid.reduction.torch_operators import Tensor, evaluated, factors, gathered, multiplied, shaped

_NOT_ZERO = 1e-12
_INSIDE = 1 - 1e-5  # of a radius; the whole of it might be rounded past the end of a root's domain


class TrainingBoxes:
    """Boxes as `low` and `high`, or as `centre` and `radius`. The other form is worked out when it is first needed."""

    def __init__(self, **form: Tensor) -> None:
        vars(self).update(form)

    @cached_property
    def low(self) -> Tensor:
        return self.centre - self.radius

    @cached_property
    def high(self) -> Tensor:
        return self.centre + self.radius

    @cached_property
    def centre(self) -> Tensor:
        return self.low + self.radius

    @cached_property
    def radius(self) -> Tensor:
        return (self.high - self.low) * 0.5


def _in_order(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The smaller and the larger. The gradients of `minimum` and `maximum` take far longer than a ReLU's."""
    excess = (a - b).relu()
    return a - excess, b + excess


class IntervalPass:
    """Interval bound propagation through a graph, on construction. Its methods are the rules for each kind of node."""

    def __init__(self, network: TorchGraph, inputs: TrainingBoxes) -> None:
        self._network, axes = network, axes_of(network.graph.input_shape)
        self._boxes = {INPUT: TrainingBoxes(low=shaped(inputs.low, axes), high=shaped(inputs.high, axes))}
        for node in network.graph.nodes:
            self._boxes[node.id] = node.by_kind(self)

    def _operand(self, source: int) -> TrainingBoxes:
        boxes = self._boxes[source]
        if not self._network.rounds(source):
            return boxes
        low, high = self._network.operand_ends(boxes.low, boxes.high, source)
        return TrainingBoxes(low=low, high=high)

    def affine(self, node: Node, _: object) -> TrainingBoxes:
        network, centre, radius = self._network, self._network.bias(node), None
        for number, source in enumerate(node.sources):
            if layer := network.layers.get(place := (node.id, number)):
                boxes, weights = self._operand(source), network.weights(place)
                parts = layer.apply(boxes.centre, weights), layer.apply(boxes.radius, weights.abs())
            else:
                boxes, linear = self._boxes[source], network.other_maps[place]
                parts = linear(boxes.centre), linear.absolute(boxes.radius)
            middle, spread = (shaped(part, axes_of(node.shape)) for part in parts)
            centre = middle if centre is None else middle + centre
            radius = spread if radius is None else spread + radius
        return TrainingBoxes(centre=centre, radius=radius)

    def activation(self, node: Node, op: Activation) -> TrainingBoxes:
        boxes, function = self._boxes[node.sources[0]], partial(evaluated, op)
        if (curve := op.as_curve) and not curve.is_defined_everywhere:
            boxes = TrainingBoxes(centre=boxes.centre, radius=_INSIDE * boxes.radius)
        least, most = function(boxes.low), function(boxes.high)
        turns = op.turning_points(boxes.low.detach().numpy())
        if turns or op.slope_range[0] < 0:
            least, most = _in_order(least, most)
        for turn in turns:
            point = torch.as_tensor(turn, dtype=least.dtype)
            value = function(boxes.low + (point - boxes.low).relu() - (point - boxes.high).relu())
            least, most = least - (least - value).relu(), most + (value - most).relu()
        return self._shaped(node, least, most)

    def maximum(self, node: Node, op: Maximum) -> TrainingBoxes:
        boxes = self._boxes[node.sources[0]]
        return self._shaped(node, evaluated(op, boxes.low), evaluated(op, boxes.high))

    def coupled(self, node: Node, op: Coupled) -> TrainingBoxes:
        sources = [self._boxes[source] for source in node.sources]
        if product := op.as_product:
            return self._product(node, product, *sources)
        (scores,) = sources
        if (rows := op.scores_in_order) is None:  # LogSumExp rises with every score
            return self._shaped(node, evaluated(op, scores.low), evaluated(op, scores.high))
        # A share of Softmax is least where its own score is lowest and all the others are highest.
        low, high = gathered(scores.low, rows), gathered(scores.high, rows)
        low, high = ((end - high.detach().amax(-1, keepdim=True)).exp() for end in (low, high))
        least = low / (low + (high.sum(-1, keepdim=True) - high).relu() + _NOT_ZERO)
        most = (high + _NOT_ZERO) / (high + (low.sum(-1, keepdim=True) - low).relu() + _NOT_ZERO)
        return self._shaped(node, least, most)

    def _product(self, node: Node, op: Product, left: TrainingBoxes, right: TrainingBoxes) -> TrainingBoxes:
        """Exact unless both factors of a term can have either sign (Nguyen and Revol, 2010)."""
        (x, y), (x_radius, y_radius) = factors(left.centre, right.centre, op), factors(left.radius, right.radius, op)
        x_size, y_size = x.abs(), y.abs()
        x_lean, y_lean = _in_order(x_size, x_radius)[0], _in_order(y_size, y_radius)[0]
        centre = multiplied(x, y) + multiplied(x.sign() * x_lean, y.sign() * y_lean)
        radius = multiplied(x_size + x_radius, y_radius) + multiplied(x_radius, y_size) - multiplied(x_lean, y_lean)
        return TrainingBoxes(centre=shaped(centre, axes_of(node.shape)), radius=shaped(radius, axes_of(node.shape)))

    @staticmethod
    def _shaped(node: Node, low: Tensor, high: Tensor) -> TrainingBoxes:
        return TrainingBoxes(low=shaped(low, axes_of(node.shape)), high=shaped(high, axes_of(node.shape)))

    def instability(self) -> Tensor:
        """The mean slack of a unit's relaxation, relative to its layer's values. It is zero for a stable unit."""
        doubts = []
        for node, op in self._network.graph.nonlinear():
            boxes, results = self._boxes[node.sources[0]], self._boxes[node.id]
            if pieces := op.as_pieces:
                gap: Tensor = sum((boxes.radius - (boxes.centre - point).abs()).relu() for point in pieces.breakpoints)
            elif pool := op.as_maximum:  # how far the second highest ceiling is above the highest floor
                ceilings = gathered(boxes.high, pool.groups).masked_fill(torch.tensor(~pool.distinct), -torch.inf)
                gap = (ceilings.topk(min(2, pool.groups.shape[1])).values[..., -1] - results.low.flatten(1)).relu()
            else:
                gap = 2 * (results.centre - self._network.nonlinear(node, boxes.centre)).abs()
            doubts.append(gap.mean() / (boxes.centre.std(correction=0) + boxes.radius.mean() + _NOT_ZERO))
        return sum(doubts) / max(len(doubts), 1)

    def is_silent(self, node: int) -> Mask:
        """The elements that are zero throughout every box."""
        boxes = self._boxes[node]
        return ((boxes.low == 0) & (boxes.high == 0)).all(0).ravel().numpy()

    @property
    def outputs(self) -> TrainingBoxes:
        """The intervals of the outputs, as [box, output]."""
        boxes = self._boxes[self._network.graph.last]
        return TrainingBoxes(centre=boxes.centre.flatten(1), radius=boxes.radius.flatten(1))

    def worst_scores(self, classes: Tensor, sign: float) -> Tensor:
        """[box, class]: upper bounds on how far each class can lead the given one."""
        network, last, outputs = self._network, self._network.graph.nodes[-1], self.outputs
        scores, layer = sign * outputs.centre, network.layers.get((last.id, 0))
        if len(last.sources) == 1 and layer and rules_of(layer.map).is_dense:  # subtracting the rows first is tighter
            weights = network.weights((last.id, 0))
            differences = (weights - weights.index_select(0, classes)[:, None]).abs()
            slack = (differences @ self._operand(last.sources[0]).radius.flatten(1)[..., None])[..., 0]
        else:
            slack = (outputs.radius + outputs.radius.gather(1, classes[:, None])).scatter(1, classes[:, None], 0)
        return scores - scores.gather(1, classes[:, None]) + slack
