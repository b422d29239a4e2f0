"""Making a network smaller, or easier to verify."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from numpy.typing import ArrayLike

from relucid.api.inputs import DataOptions, InputLike, Reading, ValueRange
from relucid.api.loading import NetworkLike, PropertyLike, is_rlv, network_for_data, origin, refuse_whole_inputs
from relucid.api.numbers import one_number
from relucid.api.queries import as_query
from relucid.api.query_regions import as_region
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.formats.files import PathLike, suffix
from relucid.formats.outputs import check_not_an_input, write_whole
from relucid.formats.samples import files_of_data
from relucid.graph.network import Network
from relucid.reduction.data import Boxes, Data
from relucid.reduction.methods import ReduceOptions, Settings, steps_of
from relucid.reduction.reducer import Reducer
from relucid.reduction.reducer import Reduction as Reduction
from relucid.spec.formula import Property
from relucid.spec.problem import check_variables
from relucid.spec.regions import regions, without_outputs


class ReduceDataOptions(ReduceOptions, DataOptions, total=False):
    """Further keyword arguments of `reduce`: `ReduceOptions` and `DataOptions`."""


def as_data(
    data: InputLike,
    network: Network,
    reading: Reading,
    value_range: ValueRange,
    labels: ArrayLike | None,
    hold_out: bool,
) -> Data:
    """The training and test samples, in the units before any normalisation.

    With `hold_out`, a fifth of a set that has no test part becomes one.
    """
    parts = reading.parts(data, network, value_range, labels)
    with origin(data):
        return Data.of(*parts, hold_out)


def input_boxes(network: Network, formula: Property) -> Boxes:
    """Boxes that cover the inputs of a query."""
    inputs = without_outputs(formula)
    check_variables(network, inputs)
    boxes = [region.box.outer for region in regions(inputs, network.graph.input_size, Budget())]
    if not boxes:
        raise InputError("the query's input region is empty")
    return boxes


def reduce(
    network: NetworkLike,
    method: str | Sequence[str],
    *,
    amount: float | Sequence[float] | None = None,
    bits: int | None = None,
    data: InputLike | None = None,
    labels: ArrayLike | None = None,
    query: PropertyLike | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    lowest_wins: bool = False,
    value_range: tuple[float, float] = (0, 1),
    on_progress: Callable[[str, float], None] | None = None,
    **options: Unpack[ReduceDataOptions],
) -> Reduction:
    """Apply one method, or several in turn, and measure the network before and after.

    Args:
        method: "prune-weights", "prune-units", "prune-correlation", "dropout", "dropout-train", "distill",
            "widen", "low-rank", "stabilize", "exact" or "quantize".
        amount: A share in [0, 1): one for all methods, or one for each that takes one.
        bits: For "quantize", from 1 to 8 (the default).
        data: Inputs to learn from and to measure on, as for `robust_dataset`. `labels` are those of an array.
        query: Its input region is where "exact" and "stabilize" work, and is sampled if there is no data.
            A .rlv network brings its own.
        epsilon: For "stabilize", the radius around each input.
        out: Where to write the ONNX model.
        lowest_wins: The lowest output names the class, as in ACAS Xu.
        value_range: That of the data's inputs, which says how pixels are scaled.
        on_progress: Called with a method's name and the share of it that is done.
        options: See `ReduceOptions` and `DataOptions`. The result takes normalised inputs if the original does.
    """
    reading, own = Reading.split(options)
    epsilon = None if epsilon is None else float(one_number(epsilon, "epsilon"))
    steps, settings = steps_of(method, amount), Settings(seed, epsilon, 8 if bits is None else bits, **own)
    if out is not None:
        check_not_an_input(out, (network, query, *files_of_data(data)))
        if suffix(out) in (".nnet", ".rlv") or Path(out).is_dir() or not Path(out).parent.is_dir():
            raise InputError(f"{out}: the result is an ONNX file, in a folder that exists")
    formula: Property | None
    if is_rlv(network) and query is None:
        loaded, formula = as_query(network, None, Budget())
    else:
        loaded = network_for_data(network, data, Budget())
        refuse_whole_inputs(loaded, "reduced")
        formula = None if query is None else as_region(query, loaded, Budget())[0]
    with origin(network if query is None else query):
        boxes = () if formula is None else input_boxes(loaded, formula)
    loaded = reading.to_be_reduced(loaded)
    normalisation, samples = reading.normalisation(loaded), None
    if data is not None:
        hold_out = any(map(settings.learns_from_data, steps))
        samples = as_data(data, loaded, reading, value_range, labels, hold_out).normalised(normalisation)
    if epsilon is not None:
        settings = replace(settings, epsilon=normalisation.widest(epsilon))
    reducer = Reducer(loaded, samples, boxes, lowest_wins)
    reduction = reducer.timed(reducer.reduce(steps, settings, on_progress))
    if out is not None:
        write_whole(out, reduction.model.SerializeToString())
    return reduction
