"""The networks that are compared: how each is made, and what it is like."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relucid.core.errors import InputError
from relucid.reduction.methods import METHODS, MethodStep, Settings, steps_of
from relucid.reduction.reducer import Summary

ORIGINAL = "original"
_PAPERS_PLAN = {"prune-weights": (0.1, 0.2, 0.3), "dropout": (0.1, 0.2, 0.4, 0.5)}
_AMOUNTS, _BITS = (0.1, 0.3, 0.5), (8, 4, 2)


def percent(summary: Summary) -> float:
    assert summary.accuracy is not None
    return round(100 * summary.accuracy, 6)


@dataclass(frozen=True)
class Recipe:
    """The arguments of `reduce` that make a network. Methods that are applied in turn are joined by "+"."""

    method: str = ORIGINAL
    amount: float | None = None
    bits: int | None = None
    seed: int | None = None

    @property
    def steps(self) -> tuple[MethodStep, ...]:
        return steps_of(self.method.split("+"), self.amount)

    def applied_to(self, settings: Settings) -> Settings:
        return replace(settings, seed=self.seed or 0, bits=settings.bits if self.bits is None else self.bits)

    @property
    def strength(self) -> str:
        parts = []
        if self.amount is not None:
            parts.append(f"{100 * self.amount:g}%")
        if self.bits is not None:
            parts.append(f"{self.bits} bits")
        return ", ".join(parts)

    @property
    def name(self) -> str:
        """Without the seed."""
        return f"{self.method} {self.strength}".strip()

    @property
    def file_name(self) -> str:
        parts = ("", self.amount), ("bits", self.bits), ("seed", self.seed)
        return "_".join([self.method, *(f"{word}{value}" for word, value in parts if value is not None)]) + ".onnx"


def plan(
    methods: Sequence[str] | None, amounts: Sequence[float] | None, bits: Sequence[int] | None, seeds: Sequence[int]
) -> list[Recipe]:
    """Each method at each amount and number of bits that it takes, for each seed."""
    if any(each is not None and not len(each) for each in (methods, amounts, bits, seeds)):
        raise InputError("a list of methods, amounts, bits or seeds is empty")
    recipes: list[Recipe] = []
    for method in _PAPERS_PLAN if methods is None else methods:
        names = [step.method for step in steps_of(method.split("+"))]
        own_amounts: Sequence[float | None] = [None]
        own_bits: Sequence[int | None] = [None]
        if any(METHODS[name].default_amount is not None for name in names):
            own_amounts = [float(each) for each in (_PAPERS_PLAN.get(method, _AMOUNTS) if amounts is None else amounts)]
        if "quantize" in names:
            own_bits = [int(each) for each in (_BITS if bits is None else bits)]
        for amount, width, seed in itertools.product(own_amounts, own_bits, seeds):
            recipes.append(Recipe("+".join(names), amount, width, int(seed)))
    if amounts is not None and all(recipe.amount is None for recipe in recipes):
        raise InputError("none of the methods takes an amount; quantize takes bits")
    if bits is not None and all(recipe.bits is None for recipe in recipes):
        raise InputError("bits go with the method quantize")
    return list(dict.fromkeys(recipes))


@dataclass(frozen=True)
class Variant:
    """`accuracy` is in percent. Where there are no labels, it is the agreement with the original."""

    recipe: Recipe
    units: int
    parameters: int
    accuracy: float
    digest: str  # of its file

    @staticmethod
    def of(recipe: Recipe, summary: Summary, digest: str) -> Variant:
        return Variant(recipe, summary.units, summary.parameters, percent(summary), digest)

    @property
    def is_original(self) -> bool:
        return self.recipe.method == ORIGINAL
