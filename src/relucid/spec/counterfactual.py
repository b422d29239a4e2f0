"""One network on two inputs that differ only in some places."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.result import Witness
from relucid.graph.graph import Graph
from relucid.graph.intervals import Intervals, propagate
from relucid.graph.joining import as_one_network
from relucid.graph.network import Network
from relucid.graph.varying_part import varying_elements
from relucid.spec.box import Box
from relucid.spec.features import Features
from relucid.spec.formula import TRUE, Comparison, Property, all_of, mapped
from relucid.spec.regions import Region
from relucid.spec.rows import valid_rows


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """A *pair* is the first input, followed by the values that the second has at `positions`."""

    network: Network
    positions: list[int]

    @cached_property
    def _feeds(self) -> Indices:
        """[2, input]: where each of the two inputs is in a pair."""
        size = self.network.graph.input_size
        feeds = np.tile(np.arange(size), (2, 1))
        feeds[1, self.positions] = size + np.arange(len(self.positions))
        return feeds

    @cached_property
    def joined(self) -> Network:
        """The network on a pair. Y is the first input's outputs and then the second's."""
        both = as_one_network([self.network] * 2, list(self._feeds), int(self._feeds.max()) + 1)
        return both.changed(lambda each: replace(each, output_shape=(2, len(self.network.variables["Y"]))))

    def in_both(self, inputs: Iterable[int]) -> tuple[int, ...]:
        """Where some of the network's inputs are in a pair."""
        return tuple(np.unique(self._feeds[:, list(inputs)]).tolist())

    def both_meet(self, formula: Property) -> Property:
        """A formula on the network's inputs, as one on pairs."""

        def on_second(comparison: Comparison) -> Property:
            terms = tuple(((name, int(self._feeds[1, index])), weight) for (name, index), weight in comparison.terms)
            return replace(comparison, terms=terms)

        return all_of([formula, mapped(formula, on_second)])

    def valid_pairs(self, features: Features) -> Region:
        """The pairs of two valid rows, but for those that their categories show to be the same row twice."""
        sensitive = [each for each in features.members if features.positions(each)[0] in self.positions]
        mark = "'" * max(map(len, features.columns))  # so long that no copy has a column's name
        copies = [replace(each, columns=tuple(column + mark for column in each.columns)) for each in sensitive]
        columns = (*features.columns, *(features.columns[position] + mark for position in self.positions))
        # Their categories are chosen first, because the two rows are then close.
        members = (*sensitive, *copies, *(each for each in features.members if each not in sensitive))
        first, second = self._feeds[:, self.positions]

        def may_differ(box: Box) -> bool:
            low, high = box.outer
            return not ((low[first] == high[second]) & (high[first] == low[second])).all()

        return valid_rows(Features(members, columns), TRUE, may_differ)

    def changes_nothing(self, box: Box, intervals_of: Callable[[Graph, Floats, Floats], Intervals] = propagate) -> bool:
        """Whether the two outputs are the same for every pair in a box: no weight but zero leads from `positions`.

        Bounds cannot show that, because they let the two executions round differently.
        """
        network, first = self.network, self._feeds[0]
        if not box.is_free[self.positions].any():
            return True
        if network.runs_quantized or network.optimised:  # a dynamic quantizer's step depends on every element
            return False
        varies = varying_elements(network.graph, np.isin(first, self.positions), past_zeros=False)
        if network.variables["Y"].read(varies).any():
            return False
        with np.errstate(all="ignore"):
            ranges = intervals_of(network.graph, *(end[first] for end in box.outer))
        largest = np.finfo(network.precision if network.replay else "float64").max  # 0 times infinity is not 0
        sizes = (np.maximum(-ranges.low[node], ranges.high[node])[own] for node, own in varies.items())
        return all((each < largest).all() for each in sizes)

    def in_rows(self, witness: Witness) -> Witness:
        """A witness on a pair, with the two inputs as its rows."""
        exact = witness.exact_inputs and tuple(witness.exact_inputs[each] for each in self._feeds.ravel())
        return replace(witness, inputs=witness.inputs.ravel()[self._feeds], exact_inputs=exact)
