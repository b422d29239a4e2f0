"""Products in a property, as further outputs of the network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import Reals, round_up
from relucid.graph.graph import GraphBuilder
from relucid.graph.network import Elements, Network
from relucid.graph.products import add_products
from relucid.graph.rewriting import rewrite_into
from relucid.spec.formula import Expression

Products: TypeAlias = Sequence[tuple[Expression, Expression]]


def with_products(network: Network, products: Products) -> Network:
    """Y goes on with the product of each pair of factors. A factor may name earlier products."""
    first, builder = len(network.variables["Y"]), GraphBuilder(network.graph.input_shape)
    rewrite_into(builder, network.graph)
    unset = Elements(*np.zeros((2, len(products)), np.intp))
    outputs = Elements.concatenate([network.variables["Y"], unset])
    grown = replace(network, variables={"X": network.variables["X"], "Y": outputs})
    for layer in _layers(products, first):
        factors = [products[number][side] for side in (0, 1) for number in layer]
        left, right = np.split(np.arange(len(factors)), 2)
        scalars = _as_scalars(factors, grown, builder)
        places = first + np.array(layer)
        outputs.nodes[places] = add_products(builder, scalars.take(left), scalars.take(right), left, len(layer))
        outputs.positions[places] = left
    return replace(
        grown,
        graph=builder.build(),
        output_shape=(len(outputs),),
        replay=network.replay and _replaying(network.replay, products),
        replay_as_written=network.replay_as_written and _replaying(network.replay_as_written, products),
        replay_error=_replay_error(network, products),
    )


def _layers(products: Products, first: int) -> list[list[int]]:
    """The products' numbers, in groups that need only earlier groups."""
    depths, layers = dict[tuple[str, int], int](), list[list[int]]()
    for number, (left, right) in enumerate(products):
        depth = max((depths.get(variable, 0) for variable in left.terms | right.terms), default=0)
        depths["Y", first + number] = depth + 1
        if depth == len(layers):
            layers.append([])
        layers[depth].append(number)
    return layers


def _as_scalars(factors: list[Expression], network: Network, builder: GraphBuilder) -> Elements:
    """Equal factors are one scalar, so that a square is known for one."""
    keys = [(frozenset(each.terms.items()), each.constant) for each in factors]
    rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
    terms = [(row, *term) for (own, _), row in rows.items() for term in sorted(own)]
    op, sources = network.elements([variable for _, variable, _ in terms]).combine(
        np.array([row for row, _, _ in terms], np.intp),
        Reals.rounded([weight for _, _, weight in terms]),
        Reals.rounded([constant for _, constant in rows]),
        builder.sizes,
    )
    return Elements(np.full(len(keys), builder.add(op, *sources)), np.array([rows[key] for key in keys]))


def _multiplied(point: Array, outputs: Array, products: Products) -> tuple[Floats, Floats]:
    """The outputs followed by the float64 nearest to each exact product, and a bound on the error of each of those."""
    count = len(outputs)
    nearest, errors = np.append(outputs, np.full(len(products), np.nan)), np.zeros(count + len(products))
    if not (np.isfinite(point).all() and np.isfinite(outputs).all()):
        return nearest, errors
    values = {"X": point.tolist(), "Y": outputs.tolist()}

    def value(factor: Expression) -> Fraction:
        return sum((weight * Fraction(values[side][i]) for (side, i), weight in factor.terms.items()), factor.constant)

    for place, (left, right) in enumerate(products, count):
        values["Y"].append(exact := value(left) * value(right))
        with suppress(OverflowError):  # then it stays NaN, which is no witness
            nearest[place] = float(exact)
            errors[place] = round_up(abs(exact - Fraction(nearest[place])))
    return nearest, errors


def _replaying(replay: Callable[[Array], Array], products: Products) -> Callable[[Array], Array]:
    return lambda point: _multiplied(point, replay(point), products)[0]


def _replay_error(network: Network, products: Products) -> Callable[[Array], Floats] | None:
    """So that rounding a product to float64 neither makes a witness nor hides one."""
    if not (replays := list(filter(None, (network.replay, network.replay_as_written)))):
        return None
    return lambda point: np.max([_multiplied(point, replay(point), products)[1] for replay in replays], axis=0)
