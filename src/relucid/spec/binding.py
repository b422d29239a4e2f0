"""The models of a VNN-LIB 2.0 query, checked against its declarations and joined into one network."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError
from relucid.graph.joining import as_one_network
from relucid.graph.network import Network
from relucid.spec.formula import Property
from relucid.spec.pair import without_scores
from relucid.spec.polynomials import with_products
from relucid.spec.specification import Declared, DeclaredNetwork, Specification, SpecifiedNetwork, renamed


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A loaded network whose outputs are its own, then the tensors `hidden`, then its initialized inputs."""

    network: Network
    hidden: Sequence[str]

    def places(self, declared: DeclaredNetwork) -> Indices:
        """Where the declaration's share of Y is among the outputs."""
        inputs, results = self._samples()
        own, kept = declared.of_kind("output"), declared.of_kind("initialized")
        for kind, count, expected in (
            ("inputs", len(inputs), declared.of_kind("input")),
            ("outputs", len(results) - len(self.hidden) - len(kept), own),
        ):
            if count != len(expected):
                raise InputError(f"the number of {kind} is {count}, but {len(expected)} in the declaration")
        for tensor, sample in zip(declared.of_kind("input"), inputs, strict=True):
            _check(tensor, sample)
        numbers = {tensor: number for number, tensor in enumerate(own)}
        numbers |= {tensor: len(own) + self.hidden.index(tensor.onnx_name) for tensor in declared.of_kind("hidden")}
        numbers |= {tensor: len(own) + len(self.hidden) + number for number, tensor in enumerate(kept)}
        starts, places = np.cumsum([0, *(result.size for result in results)]), []
        for tensor in sorted(numbers, key=lambda tensor: tensor.start):
            _check(tensor, results[number := numbers[tensor]])
            places.append(np.arange(starts[number], starts[number + 1]))
        return np.concatenate(places)

    def _samples(self) -> tuple[list[Array], list[Array]]:
        """An array of the shape and type of each input, and of each output."""
        if sample := getattr(self.network.replay, "sample", None):
            return sample()
        return [np.empty(self.network.input_shape, object)], [np.empty(self.network.output_shape, object)]


def _check(tensor: Declared, sample: Array) -> None:
    """Refuse a declaration that the model does not match. Axes of length 1 do not count."""
    if sample.squeeze().shape != tuple(length for length in tensor.shape if length != 1):
        raise InputError(f"{tensor.name} is declared {list(tensor.shape)}, but is {list(sample.shape)} in the model")
    if tensor.element_type not in ("real", sample.dtype.name):
        actual = "no runtime executes the model" if sample.dtype == object else f"is {sample.dtype} in the model"
        raise InputError(f"{tensor.name} is declared {tensor.element_type}, but {actual}")


def _with_outputs(network: Network, places: Indices) -> Network:
    if np.array_equal(places, np.arange(len(network.variables["Y"]))):
        return network

    def picking(replay: Callable[[Array], Array] | None) -> Callable[[Array], Array] | None:
        return None if replay is None else lambda point: replay(point)[places]

    return replace(
        network,
        variables={"X": network.variables["X"], "Y": network.variables["Y"].take(places)},
        output_shape=places.shape,
        replay=picking(network.replay),
        replay_as_written=picking(network.replay_as_written),
    )


def bound(
    specification: Specification, formula: Property, models: Sequence[tuple[Network, Indices]]
) -> tuple[Network, Property]:
    """The network whose X and Y are the specification's. `models` has each declaration's network and `places`."""
    runs: dict[tuple[Network, bytes], int] = {}  # where the outputs of a network on some inputs start
    feeds, places, inputs, taken, size = [], list[Indices](), specification.input_size, 0, 0
    for declared, (network, own) in zip(specification.networks, models, strict=True):
        count = sum(math.prod(tensor.shape) for tensor in declared.of_kind("input"))
        feed, taken = specification.feeds[taken : taken + count], taken + count
        if (is_wired := feed >= inputs).any():
            feed = feed.copy()
            feed[is_wired] = inputs + np.concatenate(places)[feed[is_wired] - inputs]
        if (run := (network, feed.tobytes())) not in runs:
            runs[run], size = size, size + len(network.variables["Y"])
            feeds.append(feed)
        places.append(runs[run] + own)
    networks, chosen = [network for network, _ in runs], np.concatenate(places)
    if len(networks) == 1 and len(feeds[0]) == inputs:
        whole = networks[0]
    else:
        whole = as_one_network(networks, feeds, inputs)
        # Scores stand for the order of one network's outputs, and say nothing about an order between two.
        reduction = next((each.reduction for each in networks if each.reduction), None)
        whole = replace(without_scores(whole), reduction=reduction)
    whole = whole.changed(partial(_with_outputs, places=chosen))
    _, firsts, which = np.unique(chosen, return_index=True, return_inverse=True)
    if len(firsts) < len(chosen):  # no bound shows that a number minus itself is zero in float32
        same = {("Y", index): ("Y", first) for index, first in enumerate(firsts[which].tolist())}
        formula = renamed(formula, lambda variable: same.get(variable, variable))
    if specification.products:
        whole = whole.changed(lambda each: with_products(each, specification.products))
    values = {each.name: getattr(whole, each.name) for each in fields(Network)}
    return SpecifiedNetwork(**values, specification=specification), formula
