"""Two networks on one input as a single network, and the ways in which they can disagree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Mask
from relucid.core.errors import InputError
from relucid.graph.joining import as_one_network
from relucid.graph.network import Network
from relucid.spec.formula import Expression, Property, Y, all_of, any_of

_MOST_CONTENDERS = 100  # the property has a comparison for every two


def paired(first: Network, second: Network) -> Network:
    """Both networks on the same inputs. Y is the first network's outputs and then the second's."""
    for what, name in (("inputs", "X"), ("outputs", "Y")):
        if (count := len(first.variables[name])) != (other := len(second.variables[name])):
            raise InputError(f"the networks differ in their number of {what}: {count} and {other}")
    both = as_one_network([first, second], [np.arange(first.graph.input_size)] * 2, first.graph.input_size)
    output_shape = 2, len(first.variables["Y"])
    return both.changed(lambda each: replace(each, input_shape=first.input_shape, output_shape=output_shape))


def without_scores(pair: Network) -> Network:
    """The pair without the scores before a final Softmax, which say nothing about an order between two networks."""
    return pair.changed(lambda each: replace(each, variables={name: each.variables[name] for name in ("X", "Y")}))


def differences(pair: Network) -> list[Expression]:
    """Each output of the first network minus that of the second. Where they are one scalar, that is plain zero."""
    outputs, count = [each.variables["Y"] for each in pair.executions], pair.output_shape[1]
    places = [part for each in outputs for part in (each.nodes, each.positions)]
    is_shared = np.all([np.equal(*np.split(part, 2)) for part in places], axis=0)
    return [Expression({}) if is_shared[i] else Y[i] - Y[count + i] for i in range(count)]


def is_one_network(pair: Network) -> bool:
    return not any(difference.terms for difference in differences(pair))


def apart(pair: Network, tolerance: Fraction) -> Property:
    """Some output differs by more than `tolerance`."""
    return any_of(sign * difference > tolerance for difference in differences(pair) for sign in (1, -1))


def _beats(winner: int, loser: int, sign: int) -> Property:
    """Of two outputs that tie, the first wins, as with argmax."""
    lead = sign * (Y[winner] - Y[loser])
    return lead >= 0 if winner < loser else lead > 0


def not_on_top(top: int, classes: int, sign: int) -> Property:
    """Of one network: `top` is not the top class of `sign` times its outputs."""
    return any_of(_beats(rival, top, sign) for rival in range(classes) if rival != top)


def disagree(pair: Network, may_win: Mask, sign: int) -> Property:
    """The top classes of `sign` times the outputs differ.

    `may_win` is [network, class], and false only for a class that is known never to be on top.
    """
    count, gaps = pair.output_shape[1], differences(pair)
    tops, rivals = (np.flatnonzero(row).tolist() for row in may_win)
    if (contenders := max(len(tops), len(rivals))) > _MOST_CONTENDERS:
        raise InputError(f"{contenders} classes may be on top in this region, and the limit is {_MOST_CONTENDERS}")

    def upsets(top: int) -> Iterator[Property]:
        for rival in rivals:
            if rival != top:
                # This follows from the two leads, but differences have tighter bounds. Softmax would hide the scores.
                shift = [] if "scores" in pair.variables else [sign * (gaps[top] - gaps[rival]) > 0]
                yield all_of([_beats(count + rival, count + top, sign), *shift])

    return any_of(
        all_of([*(_beats(top, rival, sign) for rival in tops if rival != top), any_of(upsets(top))]) for top in tops
    )
