"""Any enclosed node in one form, for the passes that keep to slabs: linear maps of its sources, and a width."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relucid.checker.arithmetic import Enclosure
from relucid.checker.matrices import entries
from relucid.checker.node_rule import BetweenPlanes, NearlyAffine, Plane, centre_and_radius, paid
from relucid.checker.products import EnclosedSpeltProduct
from relucid.checker.quantizers import EnclosedDynamic
from relucid.checker.slabs import Links, Slab, Tiles, product
from relucid.checker.sums import EnclosedAffine
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.graph.graph import Node
from relucid.ops.affine import Term
from relucid.ops.views import MatrixProduct

_PULLED_CELLS = 2**20


class Band(NamedTuple):
    """For any coefficients a on the outputs y, `a.y >= a.middle - |a|.radius + sum of (a @ map).source`.

    If the band is parallel, no map depends on the signs, so y is within `radius` of `middle + sum of map @ source`.
    The radius pays for the rounding of a pass backwards, as `node_rule` demands.
    """

    maps: list[Any]  # [output, element of the source], for each source
    sizes: list[Any]  # at least their entries' absolute values
    middle: Floats  # [case, output]
    radius: Floats


def image(matrix: Any, table: Floats) -> Floats:
    """A map applied to a table, from [case, element of the source] to [case, output]."""
    if not isinstance(matrix, Links | Tiles):
        return np.asarray(table @ matrix.T)
    return product(Slab.of(table), matrix.T).whole(matrix.shape[0])[:, 0].T


def band_of(enclosure: Enclosure, node: Node, is_parallel: bool, budget: Budget) -> Band:
    """The node must have been added to the enclosure, with one variant."""
    enclosed, pool = enclosure.nodes[node.id], node.op.as_maximum
    if isinstance(enclosed, EnclosedAffine):
        weights, sizes = ([getattr(block, name) for block in enclosed.blocks] for name in ("weights", "sizes"))
        weights = list(map(in_tiles, enclosed.op.terms, weights))
        return Band(weights, sizes, enclosed.op.bias.value[None], enclosed.noise)
    if isinstance(enclosed, EnclosedSpeltProduct):
        return _of_spelt_product(enclosed, budget)
    if isinstance(enclosed, NearlyAffine) and (tiles := enclosed.tiles(budget)):
        return Band(tiles, [own.sizes for own in tiles], enclosed.offset, enclosed.noise)
    if isinstance(enclosed, BetweenPlanes) and (pool or node.op.as_activation):
        lower, upper = _parallel_planes(enclosed) if is_parallel else (enclosed.lower, enclosed.upper)
        places = pool.groups if pool else np.arange(node.size)[:, None]
        shape, units = (node.size, enclosure.claim.graph.sizes[node.sources[0]]), np.arange(node.size)
        maps = [Links(units.repeat(places.shape[1]), places.ravel(), shape, lower.slopes.T, upper.slopes.T)]
        below, above = lower.offsets, upper.offsets
    elif isinstance(enclosed, EnclosedDynamic):
        shape, slopes = (node.size, enclosure.claim.graph.sizes[node.sources[0]]), enclosed.slopes.T
        maps = [Links(np.arange(node.size), enclosed.picks, shape, slopes, slopes)]
        below, above = enclosed.offset - enclosed.noise, enclosed.offset + enclosed.noise
    else:
        maps, below, above = _planes_by_pulling(enclosure, node, budget)
    sizes, charge = [], np.abs(below) + np.abs(above)
    for number, (links, source) in enumerate(zip(maps, node.sources, strict=True)):
        low, high, one_way = links.slopes, links.for_negatives, links._replace(for_negatives=None)
        assert high is not None
        sizes.append(one_way._replace(slopes=np.maximum(np.abs(low), np.abs(high))))
        charge += 4 * image(sizes[-1], enclosure.size(source))
        if is_parallel:
            maps[number] = one_way._replace(slopes=low / 2 + high / 2)
        if is_parallel and (low != high).any():
            # The two planes are the mean one minus and plus `tilt`, which the source's intervals bound.
            tilt, (centre, radius) = high / 2 - low / 2, centre_and_radius(enclosure.ends(source))
            most = image(one_way._replace(slopes=tilt), centre) + image(one_way._replace(slopes=np.abs(tilt)), radius)
            below, above = below - most, above + most
    return Band(maps, sizes, below / 2 + above / 2, above / 2 - below / 2 + enclosure.gamma * charge)


def _of_spelt_product(enclosed: EnclosedSpeltProduct, budget: Budget) -> Band:
    """Each output has the band of the product or that of the squares, as in a pass backwards."""
    squares, whole, is_whole = enclosed.squares, enclosed.product, enclosed.takes_product
    links = []
    for term in squares.op.terms[:-2]:
        outputs, elements, weights = entries(term, term.weights.value)
        links.append(Links(outputs, elements, term.map.shape, np.where(is_whole.T[outputs], 0, weights[:, None])))
    tiles = [own._replace(weights=np.where(is_whole[:, own.rows, None], own.weights, 0)) for own in whole.tiles(budget)]
    sizes = [own._replace(slopes=np.abs(own.slopes)) for own in links]
    middle, radius = (
        np.where(is_whole, whole.offset, squares.op.bias.value),
        np.where(is_whole, whole.noise, squares.noise),
    )
    return Band([*links, *tiles], [*sizes, *(own.sizes for own in tiles)], middle, radius)


def in_tiles(term: Term, matrix: Any) -> Any:
    """A term's matrix. Where several rows of a tensor share their weights, as tokens do, tiles are much quicker."""
    linear = term.map
    if not isinstance(linear, MatrixProduct) or linear.weights_first or linear.view.index.shape[1] == 1:
        return matrix
    index, weights = linear.view.index, term.weights.value.mT
    weights = np.broadcast_to(weights, (len(index), *weights.shape[1:]))[None, :, None]
    return Tiles(np.arange(linear.shape[0]).reshape(*index.shape[:2], -1), index, linear.shape, weights)


def _parallel_planes(enclosed: BetweenPlanes) -> tuple[Plane, Plane]:
    slopes, ones = enclosed.parallel_slopes(), np.ones(enclosed.upper.offsets.shape)
    below, above = (paid(*enclosed.remainder(sign * ones, sign * slopes)) for sign in (1, -1))
    return Plane(slopes, below), Plane(slopes, -above)


def _planes_by_pulling(enclosure: Enclosure, node: Node, budget: Budget) -> tuple[list[Links], Floats, Floats]:
    """Pulling a coefficient of 1 gives a plane below an output, and -1 gives the negation of a plane above it."""
    cases, widths = len(enclosure.cases), [enclosure.claim.graph.sizes[source] for source in node.sources]
    offsets, held = np.empty((2, cases, node.size)), 0
    found: list[list[tuple[Indices, Indices, Floats, Floats]]] = [[] for _ in widths]
    count = max(_PULLED_CELLS // (2 * cases * (node.size + sum(widths))), 1)
    for units in np.split(np.arange(node.size), range(count, node.size, count)):
        budget.check()
        a, signs = np.zeros((len(units), 2, cases, node.size)), np.array([[1.0], [-1.0]])
        a[np.arange(len(units)), :, :, units] = signs
        rows = np.tile(np.arange(cases), 2 * len(units))
        parts, constant = enclosure.nodes[node.id].pull(a.reshape(len(rows), -1), rows, None)
        offsets[:, :, units] = (constant.reshape(a.shape[:3]) * signs).transpose(1, 2, 0)
        for own, part in zip(found, parts, strict=True):
            slopes = part.reshape(*a.shape[:3], -1)
            outputs, elements = np.nonzero(slopes.any(axis=(1, 2)))
            own.append((units[outputs], elements, slopes[outputs, 0, :, elements], -slopes[outputs, 1, :, elements]))
            budget.require(held := held + 64 * cases * len(elements))
    maps = []
    for own, width in zip(found, widths, strict=True):
        outputs, elements, lower, upper = map(np.concatenate, zip(*own, strict=True))
        maps.append(Links(outputs, elements, (node.size, width), lower, upper))
    return maps, offsets[0], offsets[1]
