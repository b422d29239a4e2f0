"""A classifier's classes: the names that users give, and the positions of their scores."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError, quoted
from relucid.graph.network import Network

Label: TypeAlias = int | str

_MOST_LISTED = 12
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.0*)?|[0-9]\.[0-9]{1,30}[eE]\+?[0-9]{1,2}")


def spoken(label: Label) -> str:
    """A class as a sentence names it."""
    return quoted(label) if isinstance(label, str) else str(label)


def check_is_classifier(network: Network, more_advice: str = "") -> None:
    """Refuse a network whose class is not that of its highest output."""
    if len(network.variables["Y"]) < 2:
        advice = f"give --threshold for a binary classifier (0.5 for a probability, 0 for a logit){more_advice}"
        raise InputError(f"the network has one output, and so no score for each class; {advice}")
    if network.lowest_wins:
        raise InputError("the model's label is that of its lowest output, and this question is about the highest")


def _loosely(label: object) -> object:
    """A key that is the same for 1, 1.0, "1.0" and "True", and for words that differ only in case."""
    if not isinstance(label, str):
        return label
    text = label.strip().casefold()
    if _WHOLE_NUMBER.fullmatch(text):
        return float(text)
    return {"false": 0, "true": 1}.get(text, text)


@dataclass(frozen=True)
class Classes:
    """The classes' `names`, in the order of the scores. A network without names of its own counts from 0."""

    names: tuple[Label, ...]

    @staticmethod
    def of(network: Network) -> Classes:
        outputs = len(network.variables["Y"])
        if outputs < 2:
            raise InputError("the network has one output, so it is not a classifier with a score for each class")
        if network.classes is not None and len(network.classes) != outputs:
            raise InputError(f"the network has {outputs} outputs for {len(network.classes)} class names")
        return Classes(network.classes or tuple(range(outputs)))

    @property
    def are_positions(self) -> bool:
        return self.names == tuple(range(len(self.names)))

    @cached_property
    def _by_loose_name(self) -> dict[object, list[int]]:
        found: dict[object, list[int]] = {}
        for position, name in enumerate(self.names):
            found.setdefault(_loosely(name), []).append(position)
        return found

    def position(self, label: object, what: str) -> int:
        """The position of a class's score. `what` names the label's role in an error message."""
        if getattr(label, "ndim", None) == 0:  # NumPy's or PyTorch's form of one value
            label = np.asarray(label).item()
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        if not isinstance(label, int | float | str):
            raise InputError(f"{what} must be a number or a word, not {type(label).__name__}")
        matches = self._by_loose_name.get(_loosely(label), [])
        if len(matches) > 1:
            matches = [position for position in matches if self.names[position] == label]
        if len(matches) == 1:
            return matches[0]
        is_word = isinstance(_loosely(label), str)
        shown = quoted(str(label)) if is_word else label
        hint = "; name them with --class-names (class_names in Python)" if self.are_positions else ""
        raise InputError(f"{what} {shown} is not one of the network's classes, {self._listed()}{hint}")

    def positions(self, labels: Array) -> Indices:
        """The position for each sample, from labels as [sample], or one-hot as [sample, class]."""
        if labels.ndim == 2 and labels.shape[1] > 1:
            if labels.shape[1] != len(self.names) or labels.dtype.kind not in "fiub":
                raise InputError(f"each label is {labels.shape[1]} values, and not one-hot over {len(self.names)}")
            if ((labels == labels.max(axis=1, keepdims=True)).sum(axis=1) != 1).any():
                raise InputError("a one-hot label marks no class, or several")
            return labels.argmax(axis=1)
        given = labels.ravel().tolist()
        known = {label: self.position(label, "label") for label in dict.fromkeys(given)}
        return np.array([known[label] for label in given], dtype=np.intp)

    def _listed(self) -> str:
        if self.are_positions:
            return f"0 to {len(self.names) - 1}"
        more = ["..."] if len(self.names) > _MOST_LISTED else []
        return ", ".join([*map(spoken, self.names[:_MOST_LISTED]), *more])
