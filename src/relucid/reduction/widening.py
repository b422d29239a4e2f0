"""More units for the same function (Net2Net; Chen et al., 2016).

A network whose units are all needed for its accuracy has none to spare for being stable, so `stabilize` gains little.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from relucid.core.errors import InputError
from relucid.reduction.data import ReductionInputs
from relucid.reduction.draft import Draft
from relucid.reduction.units import Group, ModelUnits

_UNEVENNESS = (
    1.0  # of the copies' shares of a weight, relative to an even one; equal copies would stay equal in training
)


def widen(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """`amount` is the share of the result's units that are new. Each unit gets a whole number of copies."""
    copies, start = round(1 / (1 - amount)), draft
    if copies == 1:
        return draft
    for number in range(len(ModelUnits(draft).groups)):
        units = ModelUnits(draft)
        if units.groups[number].is_nonlinear:
            with suppress(InputError):  # its units are joined with others, as attention's heads are, so it stays
                draft = _repeated(units, units.groups[number], copies, job)
    if draft is start:
        raise InputError("the network has no hidden layer that can be widened")
    return draft


def _repeated(units: ModelUnits, group: Group, copies: int, job: ReductionInputs) -> Draft:
    """The copies of each unit share out the weights that read it."""
    old, counts = units.draft, np.ones(units.count, np.intp)
    counts[group.units] = copies
    new = units.with_copies(counts, is_checked=False)
    editor, layers = new.editor(), dict(zip(old.places(old.graph), new.places(new.graph).values(), strict=True))
    for place, reader in units.readers.items():
        if np.isin(reader.units, group.units).all() and layers[place].channel_axis == 0:
            weights = layers[place].weights
            noise = job.generator.normal(0, _UNEVENNESS, weights.shape).reshape(len(weights), copies, -1)
            shares = (1 + noise - noise.mean(axis=1, keepdims=True)) / copies
            layers[place].set_weights(editor, weights * shares.reshape(weights.shape))
    return new.edited(editor, old.graph)
