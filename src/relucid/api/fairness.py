"""Whether some features alone can change a prediction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Unpack

import numpy as np

from relucid.api.changes import checked_change
from relucid.api.classifier import ReachOptions, with_normalised_witness
from relucid.api.features import with_table
from relucid.api.inputs import Reading
from relucid.api.loading import NetworkLike, as_network
from relucid.api.options import Options, Restated, Runnable
from relucid.api.query_regions import RegionLike, features_in, region_and_integers, regions_of, with_whole_inputs
from relucid.api.verification import UNSTARTED, in_query_arithmetic, with_certificate
from relucid.bounding.contenders import possible_winners
from relucid.core.arrays import Mask
from relucid.core.budget import Budget
from relucid.core.errors import InputError, Undecided, quoted
from relucid.core.result import Result
from relucid.core.text import in_full
from relucid.formats.files import PathLike
from relucid.graph.network import Network
from relucid.search.solve import Decision, Wording
from relucid.spec.counterfactual import Counterfactual
from relucid.spec.features import Features, listed
from relucid.spec.formula import FALSE, Number, Property, any_of, with_integer_inputs
from relucid.spec.pair import differences, disagree, without_scores
from relucid.spec.regions import Box, Region, joined, on_integers
from relucid.spec.rows import on_valid_rows
from relucid.spec.statement import Statement


def _positions(sensitive: Sequence[str | int], features: Features | None, size: int) -> list[int]:
    """The inputs that these names stand for. Without features, a name is a position, alone or as in X_3."""
    positions = set()
    for name in sensitive:
        digits = str(name).upper().removeprefix("X_")
        if features and isinstance(name, str):
            positions.update(features.positions(features.named(name)))
        elif not digits.isdecimal() or int(digits) >= size:
            raise InputError(
                f"{quoted(str(name))} is no input; they count from 0 to {size - 1}, and names need features"
            )
        else:
            positions.update(features.positions(features.by_input[int(digits)]) if features else [int(digits)])
    if not positions:
        raise InputError("name at least one sensitive feature")
    return sorted(positions)


def _pairs_in_query(twins: Counterfactual, source: RegionLike, budget: Budget) -> tuple[Property, list[Region]]:
    """The pairs of inputs that are both in a query's region: as a formula, and as its regions."""
    formula, integers = region_and_integers(source, twins.network, budget)
    regions_of(twins.network, formula, source, budget)  # so that an error names the inputs as the user knows them
    both, integers = twins.both_meet(formula), twins.in_both(with_whole_inputs(integers, twins.network))
    return with_integer_inputs(both, integers), on_integers(regions_of(twins.joined, both, source, budget), integers)


def _pair_network(twins: Counterfactual, limit: Fraction | None) -> Network:
    return twins.joined if limit is None else without_scores(twins.joined)


def _unfair(network: Network, limit: Fraction | None, may_win: Callable[[], Mask]) -> Property:
    if limit is None:
        return disagree(network, may_win(), 1)
    return any_of(difference > limit for difference in differences(network))  # the rows can swap places


def _statement(twins: Counterfactual, pairs: Property | Region, box: Box, limit: Fraction | None) -> Statement:
    """`box` holds all the pairs. If the model does not read the sensitive features, the way "unread" leaves nothing."""
    from relucid.api.claims import checked_intervals

    network = _pair_network(twins, limit)
    unwanted = _unfair(network, limit, lambda: np.ones(network.output_shape, bool))
    if isinstance(pairs, Region):
        whole = Statement.of_region(network, pairs.asking(unwanted, asks_for_the_winner=limit is None))
    else:
        whole = Statement(network, pairs & unwanted, asks_for_the_winner=limit is None)

    def unread() -> list[Statement]:
        if not twins.changes_nothing(box, checked_intervals):
            raise Undecided("the outputs may depend on the sensitive features")
        return []

    unlikely = [] if twins.changes_nothing(box) else ["unread"]
    return replace(whole, own_ways={"unread": unread, **whole.own_ways}, unlikely_ways=unlikely)


def _decision(
    twins: Counterfactual, pairs: list[Region], limit: Fraction | None, subject: str, options: Options, budget: Budget
) -> Decision:
    """`subject` names the sensitive features."""
    network = _pair_network(twins, limit)
    change = "change the class" if limit is None else f"move an output by more than {in_full(limit)}"
    wording = Wording(
        f"Not fair: {subject} alone can {change}",
        f"Fair: {subject} alone cannot {change}",
        "It is not known whether it is fair",
    )

    def unwanted(region: Region) -> Property:
        return _unfair(network, limit, lambda: possible_winners(network, region, 1, budget))

    if pairs and twins.changes_nothing(joined(pairs, network.graph.input_size).box):
        wording = wording._replace(unsat=f"Fair: the outputs do not depend on {subject}")
        regions = [Region(pairs[0].box, FALSE)]
    else:
        regions = [each.asking(unwanted(each), asks_for_the_winner=limit is None) for each in pairs]
    return Decision(*options.basis(network, budget), regions, wording)


def fair(
    network: NetworkLike,
    region: RegionLike,
    sensitive: Sequence[str | int] | str | int,
    max_change: Number | None = None,
    *,
    certificate: PathLike | None = None,
    **options: Unpack[ReachOptions],
) -> Result:
    """Decide whether changing only the `sensitive` features of some input changes its class. `unsat` means fair.

    A witness has the two inputs as its rows, and likewise their outputs.

    Args:
        region: Where both inputs lie: a features file or the result of `load_features`; or a query file or a
            `Property`, of which only the conditions on inputs count.
        sensitive: The names of features, or the positions of inputs.
        max_change: Ask instead whether an output can move by more than this.
        certificate: A file for the proof or the witness, as for `verify`.
        options: See `SearchOptions` and `ModelOptions`.
    """
    reading, others = Reading.split(options)
    settings = with_certificate(Options(**others), certificate)

    def prepare(budget: Budget) -> Runnable[Result]:
        loaded = reading.as_asked(as_network(network, budget))
        features = features_in(region, loaded)
        if features is None and not reading.normalisation(loaded).changes_nothing:
            raise InputError("a query is in the model's own units, so --mean and --std go only with --features")
        limit, names = checked_change(max_change, loaded), np.atleast_1d(np.asarray(sensitive, dtype=object)).tolist()
        twins = Counterfactual(loaded, _positions(names, features, loaded.graph.input_size))
        stated: Property | Region
        if features:
            pairs = [stated := twins.valid_pairs(features)]
        else:
            stated, pairs = _pairs_in_query(twins, region, budget)
        executed = in_query_arithmetic(loaded, pairs, settings, "own")
        twins = replace(twins, network=on_valid_rows(executed, features) if features else executed)
        free = dict.fromkeys(features.by_input[each].name if features else f"X_{each}" for each in twins.positions)

        def in_rows(result: Result) -> Result:
            result = replace(result, witness=result.witness and twins.in_rows(result.witness))
            return with_table(with_normalised_witness(result, reading, loaded), features, loaded)

        job = _decision(twins, pairs, limit, listed(list(map(quoted, free))), settings, budget)

        def statement() -> Statement:
            box = joined(pairs, twins.joined.graph.input_size).box
            return _statement(replace(twins, network=executed), stated, box, limit)

        return Restated(settings.certified(job, statement), in_rows)

    return settings.run_alone(prepare, UNSTARTED)
