"""What a query returns, and what it reports on the way."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, TypeAlias

from relucid.basics.arrays import Array

Verdict: TypeAlias = Literal["sat", "unsat", "unknown", "timed-out"]


@dataclass(frozen=True, eq=False)
class Witness:
    """An input with the unwanted behaviour, and the network's output on it.

    `element_type` is the model's own, such as "float32", when onnxruntime showed the behaviour on these inputs.
    It is "real" when the behaviour was confirmed over the real numbers alone: then `exact_inputs` is the witness,
    and `inputs` its nearest float64.
    """

    inputs: Array
    outputs: Array
    element_type: str
    exact_inputs: tuple[Fraction, ...] | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """`sat`: some input has the behaviour that the property describes, and `witness` is one. `unsat`: none has."""

    verdict: Verdict
    reason: str  # a sentence in plain words
    seconds: float  # verifying alone, without start-up and reading files
    witness: Witness | None = None
    arithmetic: str = "real"  # what an `unsat` covers: the reals, or also execution in "float32"
    rests_on_tolerances: bool = False  # an `unsat` from the MILP solver, which cannot be checked
    statistics: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """The state of a running search."""

    settled: float  # share of the search space that is proved safe
    bound: float  # proved lower bound on the safety margin in all that is left; above 0 is a proof
