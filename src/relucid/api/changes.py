"""The changes that `robust` and `radius` allow besides noise: of a table's features, of lighting, and patches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from relucid.api.inputs import Reading
from relucid.api.loading import refuse_whole_inputs
from relucid.api.noise import Noise, NoiseOptions, radius_of
from relucid.api.numbers import as_decimal
from relucid.api.options import divided
from relucid.core.errors import InputError, located, quoted
from relucid.graph.network import Network
from relucid.spec.classes import check_is_classifier
from relucid.spec.classifier import Neighbourhood
from relucid.spec.formula import ONE, Number
from relucid.spec.images import needed_layout
from relucid.spec.surroundings import Surroundings

if TYPE_CHECKING:
    from relucid.api.features import FeaturesLike
    from relucid.spec.features import Features, Tolerance

ToleranceLike: TypeAlias = Number | str
OTHERS = "*"  # in `vary`, the real and integer features that have no tolerance of their own


class RobustOptions(NoiseOptions, total=False):
    """Keyword arguments of `robust`, `radius` and their functions for data sets, beyond `NoiseOptions`.

    Attributes:
        max_change: Ask whether an output can move by more than this, in place of whether the class can change.
        features: A features file, or the result of `load_features`. It gives the ranges, and columns are matched by
            name.
        vary: A tolerance for each feature's name: a number, a percentage of its value such as "5%", or "any". They
            replace all those in the features file. A single one, or that for "*", is for every other real or integer
            feature.
        brightness: Up to this share of the range is added to all pixels, or taken from them.
        contrast: The pixels' distances from their mean grow or shrink by up to this share.
        patch: The noise is confined to a square of this side, or to (height, width) pixels, anywhere in the picture.
    """

    max_change: Number | None
    features: FeaturesLike | None
    vary: Mapping[str, ToleranceLike] | ToleranceLike | None
    brightness: Number | None
    contrast: Number | None
    patch: int | tuple[int, int] | None


def checked_change(max_change: Number | None, network: Network) -> Fraction | None:
    """How far an output may move. Without a limit, the question is about the class."""
    if max_change is not None:
        return as_decimal(max_change, "the change (--max-change)", least=0)
    check_is_classifier(network, ", or --max-change for a regressor")
    return None


@dataclass(frozen=True, eq=False)
class Changes:
    """The values of `RobustOptions`."""

    max_change: Number | None = None
    features: FeaturesLike | None = None
    vary: Mapping[str, ToleranceLike] | ToleranceLike | None = None
    brightness: Number | None = None
    contrast: Number | None = None
    patch: int | tuple[int, int] | None = None

    @staticmethod
    def split(options: Mapping[str, Any]) -> tuple[Changes, Any]:
        """The changes that these keyword arguments ask for, and the `NoiseOptions`."""
        own, others = divided(Changes.__dataclass_fields__, options)
        return Changes(**own), others

    @property
    def is_lit(self) -> bool:
        return self.brightness is not None or self.contrast is not None

    def unit_of_radius(self, epsilon: Number | None) -> Number | None:
        """The epsilon for `radius`, which finds a multiple of the amounts that are given, or else an epsilon."""
        if epsilon is not None and not (self.is_lit or self.features is not None):
            raise InputError("radius finds the epsilon; it takes one only with --features, --brightness or --contrast")
        return epsilon

    def around(self, network: Network, noise: Noise, reading: Reading, epsilon: Number | None) -> Surroundings:
        """The surroundings of an input that is still to be filled in. `reading` has the features, if there are any."""
        radius = None if epsilon is None else radius_of(epsilon)
        if reading.features:
            return self._nearby_rows(reading.features, noise, radius)
        if self.vary is not None:
            raise InputError("--vary names features, so it needs a features file (--features)")
        around = noise.around(network, reading)
        if self.patch is not None:
            around = self._patch(around, network, reading)
        return self._lighting(around, network, radius) if self.is_lit else around

    def _nearby_rows(self, features: Features, noise: Noise, epsilon: Fraction | None) -> Surroundings:
        from relucid.spec.rows import NearbyRows

        is_confined = noise.mask is not None or bool(noise.keep_border) or noise.smooth is not None
        unfit = {
            "--brightness or --contrast": self.is_lit,
            "--patch": self.patch is not None,
            "--norm": noise.norm not in ("inf", np.inf),
            "--range": tuple(noise.value_range) != (0, 1),
            "--mask, --keep-border or --smooth": is_confined,
        }
        for option, is_given in unfit.items():
            if is_given:
                raise InputError(f"{option} does not go with --features, which says what each input can be")
        return NearbyRows(np.zeros(len(features.columns)), features, self._tolerances(features, epsilon))

    def _tolerances(self, features: Features, epsilon: Fraction | None) -> dict[str, Tolerance]:
        from relucid.formats.features import parse_tolerance

        given: dict[str, ToleranceLike] = {}
        if isinstance(self.vary, Mapping):
            given.update(self.vary)
        elif self.vary is not None:
            given[OTHERS] = self.vary
        if OTHERS in given and epsilon is not None:
            raise InputError("--epsilon and a --vary with no name are both for all other features; give one of them")
        default = given.pop(OTHERS, epsilon)
        tolerances = {each.name: each.tolerance for each in features.members if each.tolerance and self.vary is None}
        for name, tolerance in given.items():
            with located(f"the tolerance of {quoted(name)}"):
                tolerances[features.named(name).name] = parse_tolerance(tolerance)
        for feature in features.members:
            if default is not None and not feature.categories:
                tolerances.setdefault(feature.name, parse_tolerance(default))
            if feature.kind == "one-hot" and (own := tolerances.get(feature.name)) and own.amount:
                raise InputError(f"{quoted(feature.name)} is a one-hot group, so its tolerance can only be any")
        if not tolerances:
            raise InputError("no feature may change; give --vary or --epsilon, or tolerances in the features file")
        return tolerances

    def _patch(self, around: Neighbourhood, network: Network, reading: Reading) -> Neighbourhood:
        from relucid.spec.patches import Patch

        layout, sides = needed_layout(network.input_shape, reading.channels, "--patch"), np.ravel(self.patch or 0)
        if sides.dtype.kind not in "iu" or len(sides) not in (1, 2) or sides.min() < 1:
            raise InputError("a patch's size is one whole number above 0, or two: its height and its width")
        height, width = int(sides[0]), int(sides[-1])
        if height > layout.shape[0] or width > layout.shape[1]:
            raise InputError(
                f"a {height} x {width} patch is too large for a picture of {layout.shape[0]} x {layout.shape[1]}"
            )
        fields = {name: getattr(around, name) for name in Neighbourhood.__dataclass_fields__}
        return Patch(**fields, layout=layout, height=height, width=width)

    def _lighting(self, around: Neighbourhood, network: Network, epsilon: Fraction | None) -> Surroundings:
        from relucid.spec.lighting import Lighting

        refuse_whole_inputs(network, "given other brightness or contrast")
        if around.norm != "inf":
            raise InputError("with --brightness or --contrast, the noise's norm can only be inf")
        amounts = {name: as_decimal(getattr(self, name) or 0, name, least=0) for name in ("brightness", "contrast")}
        if max(amounts.values()) > ONE:
            raise InputError("brightness and contrast are shares of at most 1, such as 0.2 for 20%")
        if not around.may_change.any():
            raise InputError("the mask and the border leave no pixel that may change")
        width = around.value_range[1] - around.value_range[0]
        has_noise = epsilon != 0 and (epsilon is not None or self.patch is not None)
        return Lighting(
            around.centre,
            around.value_range,
            around.may_change,
            **amounts,
            noise=replace(around, value_range=(-width, width)) if has_noise else None,
            epsilon=epsilon,
            shape=network.input_shape,
            dtype=network.element_type if network.replay else "float64",
        )
