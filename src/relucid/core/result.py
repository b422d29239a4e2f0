"""What a query returns, and what it reports on the way."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Generic, Literal, NoReturn, TypeAlias, TypeVar

from relucid.core.arrays import Array

Verdict: TypeAlias = Literal["sat", "unsat", "unknown", "timed-out"]
BracketVerdict: TypeAlias = Literal["converged", "unknown", "timed-out"]
_Kind = TypeVar("_Kind")


def no_truth_value(answer: object, instead: str) -> TypeError:
    """Any object is true by default, so `assert verify(...)` would pass on a violated property."""
    return TypeError(f"a {type(answer).__name__} is neither true nor false; test its {instead}")


@dataclass(frozen=True, eq=False)
class Assignment:
    """One variable of a witness. `exact` is there for an input that is a witness over the real numbers alone."""

    element_type: str
    values: Array
    exact: tuple[Fraction, ...] | None = None


@dataclass(frozen=True)
class FeatureTable:
    """A witness by name. Each feature and each output has a value under each of the `headings`."""

    headings: tuple[str, ...]
    features: dict[str, tuple[int | float | str, ...]]  # a category that has a name goes by that
    outputs: dict[str, tuple[float, ...]]

    @property
    def changed(self) -> tuple[str, ...]:
        """The features whose values differ."""
        return tuple(name for name, values in self.features.items() if len(set(values)) > 1)


@dataclass(frozen=True, eq=False)
class Witness:
    """An input with the unwanted behaviour, and the network's output on it.

    `element_type` is the model's own, such as "float32", when onnxruntime showed the behaviour on these inputs.
    It is "real" when the behaviour was confirmed over the real numbers alone: then `exact_inputs` is the witness,
    and `inputs` its nearest float64. For a quantized model, `replays` says how onnxruntime showed it: "fused" into
    integer kernels, which is its default, or "as written", or both. With a `mean` or a `std`, `inputs` is in the units
    before them, and `normalised` is what the model was given.
    """

    inputs: Array
    outputs: Array
    element_type: str
    exact_inputs: tuple[Fraction, ...] | None = None
    replays: tuple[str, ...] = ()
    declared: dict[str, Assignment] = field(default_factory=dict, repr=False)  # by a VNN-LIB 2.0 query
    normalised: Array | None = field(default=None, repr=False)
    table: FeatureTable | None = field(default=None, repr=False)  # if the question came with a features file
    changes: dict[str, float] = field(default_factory=dict)  # of a picture: its brightness and contrast, or its patch

    @property
    def assignments(self) -> dict[str, Assignment]:
        """The query's variables by name, in the order of their declarations; X and Y if it declares no tensors."""
        return self.declared or {
            "X": Assignment(self.element_type, self.inputs, self.exact_inputs),
            "Y": Assignment(self.element_type, self.outputs),
        }


@dataclass(frozen=True, eq=False)
class _Reply(Generic[_Kind]):
    verdict: _Kind
    reason: str  # a sentence in plain words
    seconds: float  # verifying alone, without start-up and reading files
    witness: Witness | None = None
    arithmetic: str = "real"  # what a proof covers: the reals, also execution in "float32", or "quantized"
    rests_on_tolerances: bool = False  # the proof is the MILP solver's, which cannot be checked
    statistics: dict[str, int] = field(default_factory=dict)
    # For a proof about slopes: the most by which rounding can change the difference between two outputs.
    slack: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Result(_Reply[Verdict]):
    """`sat`: some input has the behaviour that the property describes, and `witness` is one. `unsat`: none has."""

    @property
    def holds(self) -> bool | None:
        """True for `unsat`, False for `sat`, and None if the query was not decided."""
        return {"unsat": True, "sat": False}.get(self.verdict)

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds")


@dataclass(frozen=True, eq=False, kw_only=True)
class Bracket(_Reply[BracketVerdict]):
    """The number sought lies between `lower` and `upper`, whatever the verdict. One end is proved, one witnessed."""

    lower: float
    upper: float

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".lower or .upper")


Answer = TypeVar("Answer", bound=Result | Bracket)


@dataclass(frozen=True)
class Progress:
    """The state of a running search."""

    settled: float  # share of the search space that is proved safe
    bound: float  # proved lower bound on the safety margin in all that is left; above 0 is a proof
    bracket: tuple[float, float] | None = None  # when a number is sought
    stage: str = ""  # what is being done, while the first bounds of a large network are on their way
