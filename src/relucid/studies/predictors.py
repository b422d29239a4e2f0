"""How hard a network will be to verify, from one pass of bounds on each image and no search."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.bounding.ladder import back_substitute
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.graph.network import Network
from relucid.graph.normalisation import Normalisation
from relucid.ops.operator import open_units

_EPSILONS = (0.001, 0.002, 0.003, 0.005, 0.007, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3)
_EASY_SHARE = 1 / 3
_MOST_IMAGES = 64


@dataclass(frozen=True)
class Forecast:
    """Means over the first few images."""

    unstable: float  # units whose phase the bounds leave open
    width: float  # of the bounds on the right class's lead, over the lead itself
    proved: float  # the share that the bounds settle alone
    effort: float  # the unstable units of what is left, times the share of the bound's slack that search must remove


@dataclass(frozen=True, eq=False)
class Images:
    """Flat inputs in rows, and the class that each should keep. Inputs, range and epsilon are before normalisation."""

    inputs: Floats
    labels: Indices
    value_range: tuple[float, float]
    normalisation: Normalisation

    def forecast(self, network: Network, epsilon: float, budget: Budget) -> Forecast:
        with np.errstate(all="ignore"):
            rows = [self._forecast(network, image, epsilon, budget) for image in range(len(self.labels))[:_MOST_IMAGES]]
        unstable, widths, leads, proved, effort = np.mean(rows, axis=0).tolist()
        return Forecast(unstable, widths / leads if leads else np.inf, proved, effort)

    def _forecast(self, network: Network, image: int, epsilon: float, budget: Budget) -> tuple[float, ...]:
        """For one image: the unstable units, the width of the bounds on the lead, the lead, if proved, the effort."""
        centre, label = self.inputs[image], self.labels[image]
        scores = network.variables.get("scores", network.variables["Y"])
        others = np.delete(np.arange(len(scores)), label)
        pairs = scores.take(np.column_stack([np.full(len(others), label), others]).ravel())
        graph = network.measuring(pairs, np.arange(len(pairs)) // 2, np.tile([1.0, -1.0], len(others)))
        low, high = (self.normalisation(np.clip(centre + step, *self.value_range)) for step in (-epsilon, epsilon))
        bounds = back_substitute(graph, (low, high), None, budget)
        least, most = bounds.low[graph.last].min(), bounds.high[graph.last].min()
        lead = graph.evaluate(self.normalisation(centre)[:, None])[graph.last].min()
        unstable = sum(len(open_units(phases)) for phases in bounds.phases.values())
        shortfall = 0.0 if least > 0 else np.fmin(1.0, -least / max(lead - least, 0))
        return unstable, most - least, abs(lead), least > 0, unstable * shortfall

    def telling_epsilon(self, network: Network, budget: Budget) -> float:
        """The least round epsilon at which bounds alone settle few images, so that verifying takes real search."""
        low, high = self.value_range
        epsilons = [float(f"{share * (high - low):.2g}") for share in _EPSILONS]
        first, last = 0, len(epsilons) - 1
        while first < last:
            middle = (first + last) // 2
            if self.forecast(network, epsilons[middle], budget).proved > _EASY_SHARE:
                first = middle + 1
            else:
                last = middle
        return epsilons[first]
