"""Comparing relucid's reading of a model with onnxruntime's."""

from collections.abc import Callable

import numpy as np

from relucid.core.arrays import Array
from relucid.core.errors import InputError
from relucid.graph.execution import as_executed
from relucid.graph.intervals import propagate
from relucid.graph.network import Network
from relucid.graph.whole_inputs import WholeInputs

MISMATCH = "relucid's reading of it differs from onnxruntime's, so it gives no verdict"
PLAIN_AGREEMENT = 1e-4  # relative; a larger difference must be explained by rounding


def _whole_points(whole: WholeInputs, generator: np.random.Generator) -> Array:
    """[whole input, point], from three ranges."""
    least = np.maximum(whole.least[:, None], (0, -3, -128))
    return np.rint(generator.uniform(least, np.minimum(whole.greatest[:, None], (1, 3, 255))))


@np.errstate(all="ignore")
def agrees(network: Network, replay: Callable[[Array], Array] | None) -> bool:
    """Whether the network's bounds hold what `replay` gives, at three points of different sizes."""
    assert replay is not None
    generator = np.random.default_rng(0)
    size = network.graph.input_size
    points = np.column_stack([generator.random(size), generator.standard_normal((size, 2)) * (1, 100)])
    if whole := network.whole_inputs:
        points[whole.positions] = _whole_points(whole, generator)
    points = points.astype(network.element_type).astype(np.float64)
    # float32 takes half the time and memory, and any doubt is settled by bounds.
    quick = points if network.element_type == "float64" else points.astype(np.float32)
    for point, ours in zip(points.T, network.outputs_at(quick).T, strict=True):
        theirs = replay(point.astype(network.element_type))
        if theirs.shape != ours.shape:
            raise InputError(f"relucid reads {ours.size} outputs in it and onnxruntime gives {theirs.size}")
        if not np.isfinite(theirs).all() or np.abs(ours - theirs).max() <= PLAIN_AGREEMENT * np.abs(ours).max():
            continue
        executed = as_executed(network)
        enclosure, named = propagate(executed.graph, point, point), executed.variables["Y"]
        if (theirs < named.read(enclosure.low)).any() or (theirs > named.read(enclosure.high)).any():
            return False
    return True
