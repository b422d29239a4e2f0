"""Features files: drafting one, loading one for a network, and naming a witness's values by it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from relucid.core.errors import InputError, located
from relucid.core.result import Answer, FeatureTable, Witness
from relucid.formats.columns import Columns
from relucid.formats.features import features_of, features_text, read_features
from relucid.formats.files import PathLike, reading, suffix
from relucid.formats.outputs import write_whole
from relucid.formats.tables import read_table
from relucid.graph.network import Network
from relucid.spec.features import Features

FeaturesLike: TypeAlias = Features | PathLike | Mapping[str, Mapping[str, object]]


def load_features(source: FeaturesLike) -> Features:
    """Read a features file, or a mapping from each name to what the file would say of it."""
    if isinstance(source, Features):
        return source
    if isinstance(source, str | os.PathLike):
        return read_features(source)
    if not isinstance(source, Mapping):
        raise InputError(f"features are a path, a mapping or a Features, not {type(source).__name__}")
    return features_of(source)


def draft_features(
    data: PathLike,
    out: PathLike | None = None,
    *,
    label_column: str | int | None = None,
    ignore_columns: Sequence[str | int] = (),
    decimal: Literal["point", "comma"] | None = None,
) -> Features:
    """Guess each column's kind from a table that has a header, and take its range from the values there.

    Args:
        out: A new features file to write. One that exists may have been edited, so it is never replaced.
        label_column, ignore_columns, decimal: See `DataOptions`.
    """
    from relucid.formats.feature_draft import drafted

    if out is not None and suffix(out) != ".toml":
        raise InputError(f"{out}: a features file's name must end in .toml")
    if out is not None and os.path.lexists(out):
        raise InputError(f"{out}: it exists and may have been edited, so it is not overwritten")
    columns = Columns.of(label_column, ignore_columns, decimal)
    with reading(data):
        features = drafted(read_table(data), columns)
    if out is not None:
        write_whole(out, features_text(features).encode())
    return features


def features_for(source: FeaturesLike, network: Network) -> Features:
    """The features, which must have a column for each of the network's inputs."""
    features, size = load_features(source), network.graph.input_size
    with located(features.source):
        if len(features.columns) != size:
            raise InputError(
                f"it has {len(features.columns)} columns, and the network has {size} inputs; "
                "list just the inputs, without the label"
            )
        features = features.in_type(network.element_type if network.replay else "float64")
    return features.in_order_of(tuple(getattr(network.replay, "input_shapes", ())))


def with_table(
    answer: Answer,
    features: Features | None,
    network: Network,
    original: Witness | None = None,
    headings: Sequence[str] = ("first", "second"),
) -> Answer:
    """Give the witness its `table`. Its inputs are one row of the features or two; `original` goes before one."""
    witness = answer.witness
    if witness is None or features is None:
        return answer
    rows = witness.inputs.reshape(-1, len(features.columns))
    outputs = witness.outputs.reshape(len(rows), -1)
    if original is not None:
        rows = np.vstack([original.inputs.astype(rows.dtype), rows])
        outputs, headings = np.vstack([original.outputs.astype(outputs.dtype), outputs]), ("original", "witness")
    names = [f"Y_{index}" for index in range(outputs.shape[1])]
    if network.classes is not None and len(network.classes) == len(names):
        names = [f"class {name}" for name in network.classes]
    scores = {name: tuple(float(str(each)) for each in own) for name, own in zip(names, outputs.T, strict=True)}
    table = FeatureTable(tuple(headings) if len(rows) > 1 else ("witness",), features.values(rows), scores)
    return replace(answer, witness=replace(witness, table=table))
