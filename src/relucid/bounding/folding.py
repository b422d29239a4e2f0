"""A graph cut down to what varies within some bounds, as layers of variables with linear maps between them.

A dead unit becomes a constant, a stable one a factor in the next map, and scalings and sums of branches merge into
their neighbours. Two maps that are not diagonal are never multiplied out. An element that the last node does not read
is left as its interval.

A convolution or a pool is never listed entry by entry, so memory grows with the activations alone. The elements of its
result count as *pending* variables, with negative numbers. Each layer that reads some of those gets a block which
computes just these, from just the live elements of the map's source.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.blocks import LayerBlock, ListedBlock, MappedBlock, SharedMap, numbered
from relucid.bounding.device import Batch, Device, Matrix
from relucid.bounding.open_products import OpenProducts
from relucid.bounding.open_units import OpenActivations, OpenMaxima, OpenRoundings, OpenUnits
from relucid.bounding.stepper import Stepper
from relucid.bounding.sums import Sums
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, gamma
from relucid.graph.graph import INPUT, Node
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.affine import AffineStep, Term
from relucid.ops.dynamic_quantizer import DynamicQuantizer
from relucid.ops.maps import LinearMap
from relucid.ops.operator import magnitude, open_units
from relucid.ops.power import SQUARE
from relucid.ops.product import Product
from relucid.spec.convex import ConvexSet

_MOST_LISTED = 2**22  # entries, of the maps that do not slide over an image; beyond it, those are not listed either
_BYTES_PER_ENTRY = 80
_BYTES_PER_VARIABLE = 200  # of its entry, its error term and its other tables
_SIZES_IN_A_PRODUCT = 32  # the terms of a pass through an open product are together at most so many times its size
_NEGLIGIBLE = 1e-7  # a unit whose relaxation is thinner than this share of its node's range is taken for linear


def _image(term: Term, source: Sums, rows: Indices, variables: Indices, values: Floats) -> Sums:
    """A term's map of some sums, given the entries of the result."""
    error, size = term.absolute.apply(np.column_stack([source.error, source.size])).T
    return Sums(rows, variables, values, term.map.apply(source.bias[:, None])[:, 0], error, size)


class _Product(NamedTuple):
    """A map of some layers' variables. Element k of its result is the pending variable `first + k`."""

    first: int
    shared: SharedMap
    sources: list[tuple[int, ListedBlock]]  # each layer that it reads, with the matrix from there to the map's source

    def elements_among(self, variables: Indices) -> tuple[Indices, Indices]:
        """Where these variables are its own, and which elements those are."""
        own = np.flatnonzero((self.first <= variables) & (variables < self.first + self.shared.map.shape[0]))
        return own, variables[own] - self.first


class LoadedLayer(NamedTuple):
    """A layer on a device, in one number type."""

    blocks: list[tuple[int, Matrix, Matrix]]  # the layer that each reads, the block, and its transpose
    bias: Batch
    error: Batch


@dataclass(eq=False)
class Layer:
    """Sums of earlier layers' variables, each within `error` of the blocks' products plus `bias`.

    The first sums are the arguments of `units`. The layer's variables are those units' outputs, then the other sums.
    """

    blocks: list[tuple[int, LayerBlock]]  # with the layer that each reads
    bias: Floats
    error: Floats
    units: OpenUnits | None
    _loaded: dict[tuple[Device, str], LoadedLayer] = field(default_factory=dict, init=False)

    def on(self, device: Device, dtype: str) -> LoadedLayer:
        if (loaded := self._loaded.get((device, dtype))) is None:
            self._loaded[device, dtype] = loaded = LoadedLayer(
                [(source, each.on(device, dtype), each.transposed.on(device, dtype)) for source, each in self.blocks],
                device.put(self.bias, dtype),
                device.put(self.error, dtype),
            )
        return loaded

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_loaded": {}}


@dataclass(frozen=True, eq=False)
class InputLayer:
    """Layer 0. Input `free[k]` is its `centre` plus `scale[k]` times variable k.

    In a box, the variables run over [-1, 1]. In a ball, they are all the inputs' offsets from its centre.
    """

    inputs: ConvexSet
    centre: Floats
    radius: Floats  # how far each input can be from the centre
    free: Indices
    scale: Floats

    @staticmethod
    def of(inputs: ConvexSet) -> InputLayer:
        low, high, ball = inputs.low, inputs.high, inputs.ball
        centre = ball.centre if ball else np.clip(low / 2 + high / 2, low, high)
        radius = np.maximum(high - centre, centre - low) * (1 + gamma(0))
        if ball:
            return InputLayer(ConvexSet(low, high, ball=ball), centre, radius, np.arange(len(low)), np.ones(len(low)))
        free = np.flatnonzero(radius)
        return InputLayer(ConvexSet(low, high), centre, radius, free, radius[free])

    def descent(self, slopes: Batch, stepper: Stepper) -> tuple[Batch, Batch]:
        """A bound on how far each column of `slopes` times the variables can fall below 0, and where it about does.

        `slopes` is [variable, subproblem], and is overwritten.
        """
        xp = stepper.device.xp
        if self.inputs.ball:
            fall, moves = self.inputs.fall_in_ball(xp.astype(slopes, xp.float64).T)
            return xp.astype(fall * (1 + gamma(0)), slopes.dtype), xp.astype(moves, slopes.dtype)
        fall, corner = stepper.lowest_corner(slopes)
        return fall * (1 + gamma(len(slopes))), corner

    def point(self, values: Array) -> Floats:
        """The inputs for these values of the variables."""
        point = self.centre.copy()
        point[self.free] += self.scale * np.nan_to_num(values)
        return np.clip(point, self.inputs.low, self.inputs.high)


class FoldedNetwork:
    """The layers of a graph within some bounds. `add` takes the nodes in turn, each once the bounds have reached it."""

    def __init__(self, bounds: Bounds, budget: Budget) -> None:
        self.bounds, self._budget, graph = bounds, budget, bounds.graph
        candidates = sum(maximum.groups.size for node in graph.nodes if (maximum := node.op.as_maximum))
        self._gamma = graph.gamma + gamma(sum(graph.sizes.values()) + candidates)
        self.inputs = InputLayer.of(bounds.inputs)
        centre, radius, free = self.inputs.centre, self.inputs.radius, self.inputs.free
        self.layers: list[Layer] = []
        self.starts = [0, len(free)]  # the number of each layer's first variable, and then of the next to come
        self.underflow = TINY * (1 + len(centre) + radius.sum())
        self._listed = 0  # entries so far
        self._products: list[_Product] = []
        self._pending = 0  # variables so far
        entries = free, np.arange(len(free)), self.inputs.scale
        self._sums = {INPUT: Sums(*entries, centre, np.zeros(len(centre)), np.abs(centre) + radius)}
        self._readers_left = Counter(source for node in graph.nodes for source in set(node.sources))

    @staticmethod
    def of(bounds: Bounds, budget: Budget) -> FoldedNetwork:
        folded = FoldedNetwork(bounds, budget)
        for node in bounds.graph.nodes:
            folded.add(node)
        return folded

    def add(self, node: Node) -> None:
        self._budget.check()
        sums = node.by_kind(self)
        if len(unread := np.flatnonzero(~self.is_read(node.id))):
            sums = sums.replacing(unread, Sums.within(*(end[unread] for end in self.bounds.of(node.id))))
        self._sums[node.id] = replace(sums, error=sums.error + self.underflow)
        for source in set(node.sources):
            self._readers_left[source] -= 1
            if not self._readers_left[source]:
                del self._sums[source]
        if self._readers_left[node.id] > 1 and sums.variables.min(initial=0) < 0:
            self._view_of_layers(node.id)  # or else each reader would compute the same products

    def is_read(self, node: int) -> Mask:
        return self.bounds.is_read.get(node, np.ones(self.bounds.graph.sizes[node], bool))

    def follows_one_unit(self, node: int) -> Mask:
        """Which elements are one open unit's output, scaled and shifted. No tightening improves their intervals."""
        sums, is_unit = self._sums[node], np.zeros(self.starts[-1], bool)
        for start, layer in zip(self.starts[1:], self.layers, strict=False):
            if isinstance(layer.units, OpenActivations):
                is_unit[start : start + len(layer.units.positions)] = True
        on_units = sums.rows[sums.variables >= 0][is_unit[sums.variables[sums.variables >= 0]]]
        is_single = np.bincount(sums.rows, minlength=len(sums.bias)) == 1
        return is_single & (np.bincount(on_units, minlength=len(sums.bias)) == 1)

    def reading(self, node: int, elements: Indices) -> Layer:
        """A last layer, of some different elements of a node."""
        return self._layer(self._sums[node].take(elements), None)

    def _layer(self, sums: Sums, units: OpenUnits | None) -> Layer:
        blocks: list[tuple[int, LayerBlock]] = list(self._by_layer(sums))
        pending = np.flatnonzero(sums.variables < 0)
        for product in self._products:
            own, elements = product.elements_among(sums.variables[pending])
            if len(own):
                shape = len(sums.bias), product.shared.map.shape[0]
                after = ListedBlock(sums.rows[pending[own]], elements, sums.values[pending[own]], shape)
                blocks += [(source, MappedBlock(after, product.shared, before)) for source, before in product.sources]
        return Layer(blocks, sums.bias, (sums.error + self._gamma * sums.size) * (1 + self._gamma), units)

    def _by_layer(self, sums: Sums) -> Iterator[tuple[int, ListedBlock]]:
        """Each layer whose variables occur in the sums, with the entries on those."""
        owner_of = np.repeat(np.arange(len(self.starts), dtype=np.int32), np.diff(self.starts, prepend=-1))
        owners = owner_of[np.maximum(sums.variables + 1, 0)]  # 0 if it is pending, and else 1 more than its layer
        for source in np.flatnonzero(np.bincount(owners)[1:]).tolist():
            own, (start, end) = np.flatnonzero(owners == source + 1), self.starts[source : source + 2]
            shape = len(sums.bias), end - start
            yield source, ListedBlock(sums.rows[own], sums.variables[own] - start, sums.values[own], shape)

    def _variables_of(self, layer: Layer, magnitudes: Floats) -> Sums:
        """Append a layer whose variables are at most this large, and give each as a sum of its own."""
        self.layers.append(layer)
        rows, start = np.arange(len(magnitudes)), self.starts[-1]
        self.starts.append(start + len(rows))
        self.underflow += TINY * magnitudes.sum()
        return Sums(rows, start + rows, np.ones(len(rows)), np.zeros(len(rows)), np.zeros(len(rows)), magnitudes)

    def in_order(self, source: int, elements: Indices) -> Indices:
        """Some elements of a node, sorted by site: those of one site have the same inputs, which stay in the cache."""
        op, sums = self.bounds.as_affine(source), self._sums[source]
        places = np.arange(len(sums.bias))
        if op:
            places = op.terms[0].map.places(places)
        if sums.variables.min(initial=0) < 0:
            for product in self._products:
                own, outputs = product.elements_among(sums.variables)
                places[sums.rows[own]] = product.shared.map.places(outputs)
        return elements[np.argsort(places[elements], kind="stable")]

    def _view(self, node: int) -> Sums:
        """A node's sums as a view, on a new layer of variables if they are none yet."""
        return self._sums[node] if self._sums[node].is_view else self._view_of_layers(node)

    def _view_of_layers(self, node: int) -> Sums:
        """The same, with no pending variable."""
        sums = self._sums[node]
        if not sums.is_view_of_layers:
            varying = self.in_order(node, np.flatnonzero(np.bincount(sums.rows)))
            variables = self._variables_of(self._layer(sums.take(varying), None), self.bounds.magnitude(node)[varying])
            self._sums[node] = sums.replacing(varying, variables)
        return self._sums[node]

    def _is_listed(self, linear: LinearMap) -> bool:
        return not linear.slides and self._listed + linear.shape[0] * linear.fan_in <= _MOST_LISTED

    def _through(self, term: Term, source: int) -> Sums:
        """One term of an affine operator. Its `error` leaves out the rounding of this step, which `affine` adds."""
        linear = term.map
        if linear.is_diagonal:
            sums = self._sums[source]
            return _image(term, sums, sums.rows, sums.variables, sums.values * linear.weights[sums.rows])
        if linear.fan_in <= 1:  # it only moves and scales, so it has no more entries than elements
            return self._through_entries(term, self._view(source))
        view = self._view_of_layers(source)
        return self._through_entries(term, view) if self._is_listed(linear) else self._through_map(term, view)

    def _through_entries(self, term: Term, view: Sums) -> Sums:
        self._require(entries=term.map.shape[0] * term.map.fan_in)
        rows, columns, weights = term.map.entries()
        entries = numbered(view.rows, len(view.bias))[columns]
        kept = np.flatnonzero(entries >= 0)
        entries = entries[kept]
        self._listed += len(kept)
        return _image(term, view, rows[kept], view.variables[entries], weights[kept] * view.values[entries])

    def _through_map(self, term: Term, view: Sums) -> Sums:
        """Each element that depends on a variable becomes a pending variable, and the constants go to its bias."""
        self._require(variables=sum(term.map.shape))
        self._pending += term.map.shape[0]
        self._products.append(_Product(-self._pending, SharedMap(term.map), list(self._by_layer(view))))
        is_live = np.bincount(view.rows, minlength=len(view.bias)).astype(float)
        rows = np.flatnonzero(term.absolute.apply(is_live[:, None]))
        sums = _image(term, view, rows, rows - self._pending, np.ones(len(rows)))
        # A block has coefficients on the map's source and on its result too, and those can underflow.
        self.underflow += TINY * (view.size[view.rows].sum() + sums.size[rows].sum())
        return sums

    def _require(self, entries: int = 0, variables: int = 0) -> None:
        """Give up unless there is memory for so many more."""
        listed, held = self._listed + entries, self.starts[-1] + self._pending + variables
        self._budget.require(_BYTES_PER_ENTRY * listed + _BYTES_PER_VARIABLE * held)

    def affine(self, node: Node, op: Affine) -> Sums:
        return self._summed(node, self.bounds.plain_step(node.id))

    def _summed(self, node: Node, step: AffineStep) -> Sums:
        op = step.op
        terms = [self._through(term, source) for term, source in zip(op.terms, node.sources, strict=True)]
        size = sum((term.size for term in terms), np.abs(op.bias.value))
        error = sum((term.error for term in terms), step.noise + self._gamma * size)
        return Sums(
            np.concatenate([term.rows for term in terms]),
            np.concatenate([term.variables for term in terms]),
            np.concatenate([term.values for term in terms]),
            sum((term.bias for term in terms), op.bias.value),
            error * (1 + self._gamma),
            size,
        )

    def coupled(self, node: Node, op: Coupled) -> Sums:
        if (product := op.as_product) and node.id in self.bounds.open_products:
            return self._open_product(node, product)
        if quantizer := op.as_dynamic_quantizer:
            return self._dynamic_quantizer(node, quantizer)
        return self._summed(node, self.bounds.plain_step(node.id))

    def _dynamic_quantizer(self, node: Node, op: DynamicQuantizer) -> Sums:
        """The results that can vary become variables of a new layer. The others are constants."""
        (source,), ends = node.sources, self.bounds.of(node.sources[0])
        arguments = self._sums[source] if op.copy.terms[0].map.is_diagonal else self._view(source).take(op.picks)
        grid, (low, high) = op.on_grid(ends), op.picked(ends)
        least, most = grid.interval(low, high)
        results = Sums.within(least, most)
        varies = most - least > _NEGLIGIBLE * np.max(most - least)
        if len(units := np.flatnonzero(self.is_read(node.id) & varies)):
            own = OpenRoundings(node.id, units, grid, low[units], high[units], self._gamma)
            layer = self._layer(arguments.take(units), own)
            results = results.replacing(units, self._variables_of(layer, results.size[units]))
        of_a_pass = 2 * self._gamma * (2 * magnitude((low, high)) + results.size)
        return replace(results, error=(results.error + op.runtime_noise(ends) + of_a_pass) * (1 + self._gamma))

    def _open_product(self, node: Node, op: Product) -> Sums:
        """All its outputs become variables of a new layer."""
        bounds, (left, right) = self.bounds, node.sources
        x, y = op.left.index.ravel(), op.right.index.ravel()
        arguments = self._view_of_layers(left).take(x).followed_by(self._view_of_layers(right).take(y))
        low, high = (np.append(ends[left][x], ends[right][y]) for ends in (bounds.low, bounds.high))
        noise = op.noise([bounds.magnitude(left), bounds.magnitude(right)], _SIZES_IN_A_PRODUCT * self._gamma)
        units = OpenProducts(node.id, np.arange(node.size), SQUARE, low, high, self._gamma, op, noise)
        self.underflow += TINY * np.square(1 + np.maximum(-low, high).sum())
        return self._variables_of(self._layer(arguments, units), bounds.magnitude(node.id))

    def activation(self, node: Node, op: Activation) -> Sums:
        """Open units become variables of a new layer. The others are lines in their arguments."""
        bounds, (source,) = self.bounds, node.sources
        low, high, arguments = bounds.low[source], bounds.high[source], self._sums[source]
        first, last = op.phase_range(low, high)
        if pieces := op.as_pieces:
            (slopes, least), units = pieces.piece(first, low), np.flatnonzero(first < last)
        else:
            (slopes, least), units = np.zeros((2, len(low))), np.arange(len(low))
        most = least.copy()
        slopes[units] = op.parallel_slope(low[units], high[units])
        least[units], most[units] = op.offset_range(slopes[units], low[units], high[units])
        is_linear = most - least <= _NEGLIGIBLE * np.max(bounds.high[node.id] - bounds.low[node.id])
        is_linear |= first == last
        is_read = self.is_read(node.id)
        units = self.in_order(source, units[(is_read & ~is_linear)[units]])
        # The next map needs a view, so the arguments of the other live units become variables of the same layer.
        passing = np.flatnonzero(is_read & is_linear & (slopes != 0) & (not arguments.is_view_of_layers))
        chosen = np.append(units, self.in_order(source, passing))
        slopes[units], least[units], most[units] = 1, 0, 0
        if len(chosen):
            magnitudes = np.append(bounds.magnitude(node.id)[units], bounds.magnitude(source)[chosen[len(units) :]])
            own = OpenActivations(node.id, units, op, low[units], high[units], self._gamma) if len(units) else None
            variables = self._variables_of(self._layer(arguments.take(chosen), own), magnitudes)
            arguments = arguments.replacing(chosen, variables)
        rounding = bounds.noise[node.id] * (self._gamma / bounds.graph.gamma)
        return arguments.along(slopes, least / 2 + most / 2, most / 2 - least / 2 + rounding)

    def maximum(self, node: Node, op: Maximum) -> Sums:
        """Open units become variables of a new layer. The others are their winners."""
        bounds, (source,) = self.bounds, node.sources
        phases, candidates = bounds.phases[node.id], self._view_of_layers(source)
        units = open_units(phases)
        units = units[self.is_read(node.id)[units]]
        outputs = candidates.take(op.groups[np.arange(len(phases)), phases.argmax(axis=1)])
        if not len(units):
            return outputs
        groups = op.groups[units]
        own = OpenMaxima(
            node.id, units, phases[units], bounds.low[source][groups], bounds.high[source][groups], self._gamma
        )
        layer = self._layer(candidates.take(groups.ravel()), own)
        return outputs.replacing(units, self._variables_of(layer, bounds.magnitude(node.id)[units]))
