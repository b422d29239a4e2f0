"""From the user's data to a network's inputs: the scale of pixels, the normalisation and the names of classes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from relucid.api.loading import origin
from relucid.api.numbers import as_decimal, checked_range
from relucid.api.options import divided
from relucid.core.arrays import Array, Floats, Shape
from relucid.core.errors import InputError
from relucid.formats.columns import Columns
from relucid.formats.files import PathLike
from relucid.formats.samples import WHITE, Hints, Samples, fit_samples, read_samples, read_split
from relucid.graph.network import Network
from relucid.graph.normalisation import Normalisation
from relucid.spec.classes import Classes, Label
from relucid.spec.formula import Number
from relucid.spec.images import Channels, needed_layout, pixel_layout, squeezed

if TYPE_CHECKING:
    from relucid.spec.features import Features

InputLike: TypeAlias = PathLike | ArrayLike | Mapping[str, Any]  # values by name go with features
ValueRange: TypeAlias = tuple[Number, Number]


class ModelOptions(TypedDict, total=False):
    """Keyword arguments that say what a model's file does not.

    Attributes:
        mean, std: The model takes (x - mean) / std. Each is a number, or one for each channel or for each input. Data,
            epsilon, the range and witnesses are in the units of x.
        channels: Whether a flat input has its colours "first", as in PyTorch, or "last", as in Keras.
        class_names: The name of each score's class, in place of those that the model has.
        threshold: The model has one output, and gives its second class where that is above this number, such as 0.5
            for a probability or 0 for a logit. Its scores are then the threshold and the output.
    """

    mean: ArrayLike | None
    std: ArrayLike | None
    channels: Channels | None
    class_names: Sequence[Label] | None
    threshold: float | None


class DataOptions(ModelOptions, total=False):
    """Keyword arguments of every function that reads data, beyond those of `ModelOptions`.

    Attributes:
        divide_by: Every value is divided by this. By default, only pixels are scaled, as the range says.
        label_column: In a table, the name of the labels' column or its position from 0; or "first", "last" or "none".
        ignore_columns: Those of a table that are neither inputs nor labels, named likewise.
        decimal: "point" or "comma", for a table whose numbers could have either.
    """

    divide_by: float | None
    label_column: str | int | None
    ignore_columns: Sequence[str | int]
    decimal: Literal["point", "comma"] | None


@dataclass(frozen=True, eq=False)
class Reading:
    """The values of `DataOptions`."""

    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    channels: Channels | None = None
    class_names: Sequence[Label] | None = None
    threshold: float | None = None
    divide_by: float | None = None
    label_column: str | int | None = None
    ignore_columns: Sequence[str | int] = ()
    decimal: str | None = None
    features: Features | None = None  # set by the functions that take them

    def __post_init__(self) -> None:
        if self.channels not in (None, "first", "last"):
            raise InputError(f"the channels are first or last, not {self.channels!r}")
        if self.divide_by is not None and as_decimal(self.divide_by, "--divide-by") <= 0:
            raise InputError(f"--divide-by must be above 0, not {self.divide_by}")

    @staticmethod
    def split(options: Mapping[str, Any]) -> tuple[Reading, dict[str, Any]]:
        """The reading that these keyword arguments ask for, and the others."""
        own, others = divided(DataOptions.__annotations__, options)
        return Reading(**own), others

    @property
    def of_model(self) -> dict[str, Any]:
        """The `ModelOptions` that were given. They go with an input that is read already."""
        given = {name: getattr(self, name) for name in ModelOptions.__annotations__}
        return {name: value for name, value in given.items() if value is not None}

    def to_be_reduced(self, network: Network) -> Network:
        """The network with its own inputs and outputs, and the user's names for its classes."""
        if self.threshold is not None:
            raise InputError("--threshold goes with a question about a model, and not with reducing one")
        return self._named(network)

    def _with_scores(self, network: Network) -> Network:
        """The network with a score for each class, if it has one output and a threshold."""
        if self.threshold is None:
            return network
        if (outputs := len(network.variables["Y"])) != 1:
            raise InputError(f"--threshold is for a network with one output, and this one has {outputs}")
        dtype = np.dtype(network.output_type if network.replay else "float64")
        if abs(as_decimal(self.threshold, "--threshold")) > float(np.finfo(dtype).max):
            raise InputError(f"--threshold is too large for {dtype}")
        from relucid.graph.thresholds import with_threshold

        return with_threshold(network, np.array([self.threshold], dtype))

    def _named(self, network: Network) -> Network:
        """The network with the user's names for its classes."""
        if self.class_names is None:
            return network
        names = np.asarray(self.class_names, dtype=object)
        own = [name.item() if isinstance(name, np.generic) else name for name in names.ravel().tolist()]
        if names.ndim != 1 or not all(isinstance(name, int | str) for name in own) or len(set(own)) < len(own):
            raise InputError("the class names (--class-names) must be a list of different words or whole numbers")
        renamed = replace(network, classes=tuple(own))
        Classes.of(renamed)  # which counts them
        return renamed

    def normalisation(self, network: Network) -> Normalisation:
        mean = _for_each_input(0 if self.mean is None else self.mean, "--mean", network, self.channels)
        std = _for_each_input(1 if self.std is None else self.std, "--std", network, self.channels)
        # A number that the model's type holds only roughly, or not at all, would round by more than a proof allows.
        limits = np.finfo(network.element_type if network.replay else "float64")
        if not (limits.tiny <= std).all():
            raise InputError(f"--std must be above 0, and at least {limits.tiny:g} for this model")
        if max(np.abs(mean).max(), std.max()) > float(limits.max):
            raise InputError(f"--mean and --std must lie within {limits.max:g} of zero for this model")
        if (whole := network.whole_inputs) and (mean[whole.positions].any() or (std[whole.positions] != 1).any()):
            raise InputError("the model takes integers, so --mean and --std do not go with it")
        return Normalisation(mean, std)

    def as_asked(self, network: Network) -> Network:
        """The network on inputs in the user's units, with a score for each class that the user names."""
        return self.normalisation(network).before(self._named(self._with_scores(network)))

    def samples(
        self, source: InputLike, network: Network, value_range: ValueRange, labels: ArrayLike | None = None
    ) -> Samples:
        """The scaled samples of a file or an array. Only an array takes `labels`."""
        form = self._form(source, network, labels)
        if isinstance(source, str | os.PathLike):
            stored = read_samples(source, *form)
        else:
            stored = fit_samples(self._array(source), None if labels is None else _as_array(labels), *form)
        return self._scaled(stored, source, value_range)

    def parts(
        self, source: InputLike, network: Network, value_range: ValueRange, labels: ArrayLike | None = None
    ) -> tuple[Samples, Samples | None]:
        """The training set and the test set. Where nothing tells two apart, all the samples and None."""
        if not isinstance(source, str | os.PathLike):
            return self.samples(source, network, value_range, labels), None
        training, test = read_split(source, *self._form(source, network, labels))
        return self._scaled(training, source, value_range), test and self._scaled(test, source, value_range)

    def inputs(self, source: InputLike, network: Network, value_range: ValueRange) -> Samples:
        """The scaled samples, with any labels left unread."""
        return self._scaled(self.stored(source, network), source, value_range)

    def stored(self, source: InputLike, network: Network) -> Samples:
        """The samples as they are stored, with any labels left unread."""
        hints = Hints(self.channels, self._columns(source, network), features=self.features)
        if isinstance(source, str | os.PathLike):
            return read_samples(source, network.input_shape, 0, hints)
        return fit_samples(self._array(source), None, network.input_shape, 0, hints)

    def _array(self, source: Any) -> Array:
        """A mapping or a pandas DataFrame has its values by name."""
        if self.features and hasattr(source, "items"):
            from relucid.formats.feature_rows import rows_by_name

            return rows_by_name(source, self.features)
        return _as_array(source)

    def _form(self, source: InputLike, network: Network, labels: ArrayLike | None) -> tuple[Shape, int, Hints]:
        outputs = len(network.variables["Y"])
        if isinstance(source, str | os.PathLike) and labels is not None:
            raise InputError("labels go with an array; a file brings its own")
        names = Classes.of(network).names if outputs > 1 else None
        return network.input_shape, outputs, Hints(self.channels, self._columns(source, network), names, self.features)

    def _columns(self, source: InputLike, network: Network) -> Columns:
        columns = Columns.of(self.label_column, self.ignore_columns, self.decimal)
        if not isinstance(source, str | os.PathLike) and (columns.label is not None or columns.ignored):
            raise InputError("a column's name goes with a table in a file; give an array's labels as labels")
        return replace(columns, input_names=tuple(getattr(network.replay, "input_shapes", ())))

    def _scaled(self, samples: Samples, source: InputLike, value_range: ValueRange) -> Samples:
        low, high = map(float, checked_range(value_range))
        if self.divide_by is not None:
            return replace(samples, divisor=float(self.divide_by))
        if samples.white is None or self.features:
            return samples
        with origin(source):
            if low <= 0 and high >= WHITE:
                return replace(samples, divisor=samples.white / WHITE)
            if not 0 <= low < high <= 1:
                raise InputError(
                    f"it holds pixels, and the range {low:g} to {high:g} is neither 0 to 1 nor 0 to 255; give the "
                    "model's normalisation with --mean and --std and the range before it, or set --divide-by"
                )
            if self.mean is not None and np.max(np.asarray(self.mean, dtype=float)) > 1:
                raise InputError("its pixels are scaled to 0 to 1, and --mean is above 1; set --range 0 255")
        return replace(samples, divisor=samples.white)


def _as_array(source: Any) -> Array:
    if hasattr(source, "detach"):  # a PyTorch tensor, which may have gradients or be on a GPU
        source = source.detach().cpu()
    try:
        return np.asarray(source)
    except TypeError as error:
        raise InputError(f"it cannot be read as a NumPy array: {error}") from None
    except ValueError:
        raise InputError(
            "the rows of an array must all have the same length; give labels separately, and join the inputs of a"
            " model that has several with np.concatenate(inputs, axis=None)"
        ) from None


def _for_each_input(given: ArrayLike, option: str, network: Network, channels: Channels | None) -> Floats:
    """[input], from one number, one for each input, or one for each channel."""
    array, shape = _as_array(given), network.input_shape
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise InputError(f"{option} must be finite numbers")
    values, size, sizes = array.astype(float).ravel(), math.prod(shape), squeezed(shape)
    if len(values) == 1:
        return np.full(size, values[0])
    if len(values) == size:
        return fit_samples(array, None, shape, 0, Hints(channels)).input(0)
    if len(sizes) == 2 and sizes.count(len(values)) == 1:  # a signal with several channels
        return np.broadcast_to(values[:, None] if sizes[0] == len(values) else values, sizes).ravel()
    in_order = pixel_layout(shape, channels or "first")
    layout = None if in_order is None else needed_layout(shape, channels, option)
    if layout is None or layout.shape[2] != len(values):
        raise InputError(
            f"{option} has {len(values)} values; give one, or one for each channel or value of the input {list(shape)}"
        )
    spread = np.empty(size)
    spread[layout] = values
    return spread
