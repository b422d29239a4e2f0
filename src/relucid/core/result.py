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

    Attributes:
        inputs, outputs: Arrays in the network's shapes. With a `mean` or a `std`, `inputs` is in the units before them.
        element_type: The model's own, such as "float32", if onnxruntime showed the behaviour on these inputs. It is
            "real" if the behaviour was confirmed over the real numbers alone.
        exact_inputs: For the type "real", the witness as fractions; `inputs` is then its nearest float64.
        replays: For a quantized model, how onnxruntime showed it: "fused" into integer kernels, which is its default,
            "as written", or both. It has "by rounding" for a violation that the reals may not have.
        normalised: With a `mean` or a `std`, what the model was given.
        table: With a features file, the values by name as a `FeatureTable`.
        changes: What was done to a picture: its brightness and contrast, or the place of its patch.
    """

    inputs: Array
    outputs: Array
    element_type: str
    exact_inputs: tuple[Fraction, ...] | None = None
    replays: tuple[str, ...] = ()
    declared: dict[str, Assignment] = field(default_factory=dict, repr=False)  # by a VNN-LIB 2.0 query
    normalised: Array | None = field(default=None, repr=False)
    table: FeatureTable | None = field(default=None, repr=False)
    changes: dict[str, float] = field(default_factory=dict)

    @property
    def assignments(self) -> dict[str, Assignment]:
        """The query's variables by name, in the order of their declarations; X and Y if it declares no tensors."""
        return self.declared or {
            "X": Assignment(self.element_type, self.inputs, self.exact_inputs),
            "Y": Assignment(self.element_type, self.outputs),
        }


@dataclass(frozen=True, eq=False)
class _Reply(Generic[_Kind]):
    """The fields that a `Result` and a `Bracket` share. `Result` describes them."""

    verdict: _Kind
    reason: str
    seconds: float
    witness: Witness | None = None
    arithmetic: str = "real"
    rests_on_tolerances: bool = False
    statistics: dict[str, int] = field(default_factory=dict)
    slack: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Result(_Reply[Verdict]):
    """The answer to a question of yes or no. It is neither true nor false itself, so test `holds`.

    Attributes:
        verdict: "unsat" if no input has the unwanted behaviour, "sat" if one has, or else "unknown" or "timed-out".
        reason: A sentence that says what was proved, or why nothing was.
        seconds: The time of verifying alone, without start-up and reading files.
        witness: For "sat", a `Witness`; otherwise None.
        arithmetic: What a proof covers: "real", a float type such as "float32", "quantized" or "as-written".
        rests_on_tolerances: Whether the proof is the MILP solver's, which relucid cannot check.
        statistics: Counts of the work done, such as boxes and subproblems.
        slack: For a proof of `monotone` or `lipschitz`, the most by which rounding can change the difference between
            two outputs.
    """

    @property
    def holds(self) -> bool | None:
        """True for `unsat`, False for `sat`, and None if the query was not decided."""
        return {"unsat": True, "sat": False}.get(self.verdict)

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".holds")


@dataclass(frozen=True, eq=False, kw_only=True)
class Bracket(_Reply[BracketVerdict]):
    """Bounds on a number, which hold whatever the verdict. One end is proved, and the witness attains the other.

    It also has the other fields of a `Result`, but not `holds`.

    Attributes:
        verdict: "converged" if the ends came close enough, or else "unknown" or "timed-out".
        lower, upper: The number lies between these. Either may be infinite.
    """

    lower: float
    upper: float

    def __bool__(self) -> NoReturn:
        raise no_truth_value(self, ".lower or .upper")


Answer = TypeVar("Answer", bound=Result | Bracket)


@dataclass(frozen=True)
class Progress:
    """The state of a running search, which `on_progress` is called with.

    Attributes:
        settled: The share of the search space that is proved safe, from 0 to 1.
        bound: A proved lower bound on the margin in all that is left. Above 0, it is a proof.
        bracket: If a number is sought, its bounds so far.
        stage: What is being done, outside the search proper: a large network's first bounds, or the work of `bounds`,
            `export`, a plot or a certificate.
    """

    settled: float
    bound: float
    bracket: tuple[float, float] | None = None
    stage: str = ""
