"""The table of methods and their settings. It imports nothing slow, because the command line reads it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, TypedDict, get_args

from relucid.core.errors import InputError, quoted

METADATA_KEY = "relucid.reduced"

Units: TypeAlias = Literal["auto", "filters", "windows"]
Activations: TypeAlias = Literal["float", "static", "dynamic"]
Scheme: TypeAlias = Literal["asymmetric", "symmetric", "restricted", "codebook"]
Calibration: TypeAlias = Literal["min-max", "percentile", "mse", "entropy", "learnt"]
CHOICES = {
    "units": get_args(Units),
    "activations": get_args(Activations),
    "scheme": get_args(Scheme),
    "calibration": get_args(Calibration),
}


class Method(NamedTuple):
    function: str  # "module.name" in this package. It maps a `Draft`, an amount and `ReductionInputs` to a `Draft`
    default_amount: float | None  # None: it takes no amount
    needs_data: bool = False  # or a query, whose region is then sampled
    trains: bool = False  # so it needs PyTorch


METHODS = {
    "prune-weights": Method("pruning.prune_weights", 0.1),
    "prune-units": Method("pruning.prune_units", 0.1),
    "prune-correlation": Method("pruning.prune_by_correlation", 0.1, needs_data=True),
    "dropout": Method("pruning.drop_out", 0.1),
    "dropout-train": Method("training.train_with_dropout", 0.1, needs_data=True, trains=True),
    "distill": Method("training.distill", 0.5, needs_data=True, trains=True),
    "widen": Method("widening.widen", 0.5),
    "low-rank": Method("factoring.low_rank", 0.5),
    "stabilize": Method("stability.stabilize", 0.1, needs_data=True, trains=True),
    "exact": Method("exact.remove_stable_units", None),
    "quantize": Method("", None),  # it gives the finished model, so it comes last
}


class MethodStep(NamedTuple):
    method: str
    amount: float | None = None


def steps_of(method: str | Sequence[str], amount: float | Sequence[float] | None = None) -> tuple[MethodStep, ...]:
    """Names may be joined by commas. There is one amount for all, or one for each method that takes one."""
    names = [name.strip() for each in ([method] if isinstance(method, str) else method) for name in each.split(",")]
    for name in names or [""]:
        if name not in METHODS:
            raise InputError(f"the method is one of {', '.join(METHODS)}, not {quoted(name)}")
    if "quantize" in names[:-1]:
        raise InputError("quantize must be the last method")
    defaults = [METHODS[name].default_amount for name in names]
    amounts = [default for default in defaults if default is not None]
    if amount is not None:
        given = list(amount) if isinstance(amount, Iterable) else [amount]
        if len(given) not in (1, len(amounts)):
            raise InputError(f"{len(given)} amounts are given, and {len(amounts)} of the methods take one")
        if not all(0 <= each < 1 for each in given):
            raise InputError("an amount is a share, from 0 up to but not including 1: write 10% as 0.1")
        amounts = given * len(amounts) if len(given) == 1 else given
    left = iter(amounts)
    return tuple(
        MethodStep(name, None if each is None else float(next(left)))
        for name, each in zip(names, defaults, strict=True)
    )


class ReduceOptions(TypedDict, total=False):
    """Further keyword arguments of `reduce`.

    Attributes:
        refit: After pruning or dropout, fit the weights that are left to the old layers' values by least squares.
        units: What goes from a pooled layer: whole "filters", single "windows", or by default whichever suits it.
        steps: The number of training steps; by default it depends on the method and the network's size.
        activations: For `quantize`: they stay "float" (the default), or get "static" or "dynamic" ranges.
        scheme: The levels: "asymmetric" (the default), "symmetric", "restricted", or for weights a "codebook".
        calibration: How ranges are chosen: "min-max" (the default), "percentile", "mse", "entropy" or "learnt".
        percentile: The share of values, in percent, that "percentile" keeps in range.
        per_channel: Each output channel of a layer's weights gets levels of its own.
        signed_weights: Keep symmetric 8-bit weights as int8 beside quantized activations. By default they are uint8,
            with the same levels, since onnxruntime's kernels can saturate on int8 ones.
        qdq: Give the weights a DequantizeLinear even if the activations stay float. onnxruntime runs that more slowly.
    """

    refit: bool
    units: Units
    steps: int | None
    activations: Activations
    scheme: Scheme
    calibration: Calibration
    percentile: float
    per_channel: bool
    signed_weights: bool
    qdq: bool


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    epsilon: float | None = None
    bits: int = 8
    refit: bool = False
    units: Units = "auto"
    steps: int | None = None
    activations: Activations = "float"
    scheme: Scheme = "asymmetric"
    calibration: Calibration = "min-max"
    percentile: float = 99.9
    per_channel: bool = False
    signed_weights: bool = field(default=False, repr=False)  # stored studies are matched by the repr
    qdq: bool = field(default=False, repr=False)
    # For `tune`: `stabilize` then takes the largest radius that keeps this share of the test samples right.
    least_accuracy: float | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for is_right, rule in (
            (0 <= self.seed < 2**63, "the seed must be from 0 to 2^63 - 1"),
            (self.epsilon is None or 0 < self.epsilon < math.inf, "epsilon must be above 0 and finite"),
            (self.bits in range(1, 9), "the number of bits must be from 1 to 8"),
            (self.bits != 1 or self.activations != "dynamic", "one bit has no range to find at run time: use static"),
            (self.bits != 1 or self.scheme != "codebook", "one bit is a sign, and takes no codebook"),
            (self.bits != 1 or self.calibration == "min-max", "one bit is a sign, and takes no calibration"),
            (self.steps is None or self.steps >= 1, "the number of steps must be at least 1"),
            (50 < self.percentile <= 100, "the percentile must be above 50 and at most 100"),
        ):
            if not is_right:
                raise InputError(rule)

    def trains(self, step: MethodStep) -> bool:
        return METHODS[step.method].trains or (step.method == "quantize" and self.calibration == "learnt")

    def needs_data(self, step: MethodStep) -> bool:
        is_calibrated = step.method == "quantize" and self.activations == "static"
        is_refitted = self.refit and METHODS[step.method].function.startswith("pruning.")
        return METHODS[step.method].needs_data or self.trains(step) or is_calibrated or is_refitted

    def learns_from_data(self, step: MethodStep) -> bool:
        """Whether it does if there are any. One-bit weights are then trained, and otherwise only rounded."""
        return self.needs_data(step) or (step.method == "quantize" and self.bits == 1)

    def describe(self, steps: Sequence[MethodStep]) -> str:
        def one(step: MethodStep) -> str:
            if step.method == "quantize" and self.bits == 1:
                return f"quantize 1 bit, {'Sign' if self.activations == 'static' else 'float'} activations"
            if step.method == "quantize":
                return f"quantize {self.bits} bits {self.scheme}, {self.activations} activations"
            return step.method if step.amount is None else f"{step.method} {step.amount:g}"

        parts = [" then ".join(map(one, steps))]
        if self.refit:
            parts.append("refit")
        if self.epsilon:
            parts.append(f"epsilon {self.epsilon:g}")
        return ", ".join([*parts, f"seed {self.seed}"])
