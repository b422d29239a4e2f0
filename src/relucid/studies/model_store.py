"""The folder of a study's reduced networks, which spares making them again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from relucid.core.limits import MAX_MODEL_BYTES
from relucid.formats.files import digest, read_bytes, reading
from relucid.formats.outputs import write_whole
from relucid.reduction.methods import Settings
from relucid.reduction.reducer import Reducer
from relucid.studies.rows import Row
from relucid.studies.variants import Recipe, Variant


@dataclass(frozen=True)
class ModelStore:
    folder: Path

    def path(self, recipe: Recipe) -> Path:
        return self.folder.absolute() / recipe.file_name

    def find(self, recipe: Recipe, rows: Iterable[Row]) -> Variant | None:
        """The network that these rows timed, if its file is still the same."""
        variant = next((row.variant for row in rows if row.variant.recipe == recipe), None)
        if variant is None or not self.path(recipe).is_file():
            return None
        with reading(self.path(recipe)):
            return variant if digest(read_bytes(self.path(recipe), MAX_MODEL_BYTES)) == variant.digest else None

    def make(
        self, recipe: Recipe, reducer: Reducer, settings: Settings, on_status: Callable[[str, float], None]
    ) -> Variant:
        reduction = reducer.reduce(
            recipe.steps, recipe.applied_to(settings), lambda _, share: on_status(f"making {recipe.name}", share)
        )
        content = reduction.model.SerializeToString()
        write_whole(self.path(recipe), content)
        return Variant.of(recipe, reduction.after, digest(content))

    def distinct(self, variants: Iterable[Variant]) -> list[Variant]:
        """A method that draws nothing at random gives the same network for every seed, and that is timed once."""
        first: dict[tuple[str, str], Variant] = {}
        for variant in variants:
            graph = onnx.load(self.path(variant.recipe)).graph
            first.setdefault((variant.recipe.name, digest(graph.SerializeToString())), variant)
        return list(first.values())
