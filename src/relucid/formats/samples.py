"""Inputs for a network, one or many, out of a file or a folder. Whatever would need a guess is refused."""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.errors import InputError
from relucid.formats.arrays import INPUT_NAMES, TRAINING_NAMES, image_size, read_idx, read_image, read_numpy
from relucid.formats.columns import Columns, split_columns
from relucid.formats.files import PathLike, reading, suffix
from relucid.formats.tables import read_table
from relucid.spec.classes import Classes, Label
from relucid.spec.images import SET_CHANNELS, Channels, channels_of, needed_layout, pixel_layout, squeezed

if TYPE_CHECKING:
    from relucid.spec.features import Features

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
_TABLE_SUFFIXES = (".csv", ".tsv")
_IDX_IMAGES = re.compile(r"images([-._])idx[34]", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_TEST = re.compile(r"(?<![a-z])(test(ing)?|t10k|val(id(ation)?)?)(?![a-z])", re.IGNORECASE)
WHITE, _DEEP_WHITE = 255, 65535


@dataclass(frozen=True, eq=False)
class Samples:
    """`values` is [sample, input], as stored. `labels` is [sample], and has the positions of the classes' scores."""

    values: Array
    labels: Indices | None
    white: int | None = None  # the greatest value that a pixel can have; None for numbers that are no pixels
    divisor: float = 1  # turns `values` into inputs

    def input(self, index: int | Indices) -> Floats:
        return self.values[index].astype(float) / self.divisor

    def take(self, chosen: Indices | slice) -> Samples:
        return replace(self, values=self.values[chosen], labels=None if self.labels is None else self.labels[chosen])


@dataclass(frozen=True)
class Hints:
    """What the user or the model says, where the data does not."""

    channels: Channels | None = None  # where the network has them
    columns: Columns = field(default_factory=Columns)
    class_names: tuple[Label, ...] | None = None
    features: Features | None = None  # by whose names a table's columns are found


_NO_HINTS = Hints()


def fit_samples(array: Array, labels: Array | None, shape: Shape, classes: int, hints: Hints = _NO_HINTS) -> Samples:
    """Arrange one input, or several along the first axis, as a network of this input shape takes them.

    What goes with the inputs of a network that has fewer than two `classes` is a quantity, and is left out.
    """
    if array.dtype.kind not in "fiub":
        raise InputError(f"it holds {array.dtype}, not numbers")
    size = math.prod(shape)
    batch = array.reshape(1, *squeezed(array.shape)) if array.size == size else array
    own = squeezed(batch.shape[1:])
    order = _order(own, shape, hints.channels) if array.size and math.prod(own) == size else None
    if order is None:
        raise InputError(f"its shape {list(array.shape)} does not fit the input {list(shape)}")
    values = batch.reshape(-1, size)[:, order]
    is_image = len(own) > 1 or len(squeezed(shape)) > 1
    white = WHITE if array.dtype == np.uint8 and (is_image or _runs_to_white(values)) else None
    if labels is None or classes < 2:
        return Samples(values, None, white)
    positions = Classes(hints.class_names or tuple(range(classes))).positions(labels)
    if len(positions) != len(values):
        raise InputError(f"it has {len(values)} inputs and {len(positions)} labels")
    return Samples(values, positions, white)


def _order(own: Shape, shape: Shape, channels: Channels | None) -> Indices | slice | None:
    """For each of the network's inputs, its place in a sample of the shape `own`. None if they do not match."""
    wanted, places = squeezed(shape), np.arange(math.prod(own)).reshape(own)
    if own == wanted or len(own) < 2:
        return slice(None)
    if len(wanted) == 1:
        own_channels = channels_of(own) if len(own) == 3 else None
        if own_channels == "last" and channels is None:
            # Keras flattens such images as they are, and PyTorch moves the channels first.
            raise InputError(f"the network's input is flat, so the order of its colours is not known; {SET_CHANNELS}")
        if own_channels is None or channels in (None, own_channels):
            return slice(None)
        return (places.transpose(2, 0, 1) if channels == "first" else places.transpose(1, 2, 0)).ravel()
    layout = pixel_layout(shape, channels)
    for arrangement in () if layout is None else (layout, layout.transpose(2, 0, 1)):
        if own == squeezed(arrangement.shape):
            return arrangement.ravel().argsort()
    return None


def _are_bytes(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= WHITE and (values == values.round()).all())


def _runs_to_white(values: Array) -> bool:
    return bool(values.min() == 0 and values.max() == WHITE) and _are_bytes(values)


def read_samples(path: PathLike, shape: Shape, classes: int, hints: Hints = _NO_HINTS) -> Samples:
    path = Path(path)
    if (hints.columns.label is not None or hints.columns.ignored) and suffix(path) not in _TABLE_SUFFIXES:
        raise InputError(f"{path}: it is no table, so --label-column and --ignore-columns do not go with it")
    if path.is_dir():
        return _read_folder(path, shape, classes, hints)
    if suffix(path) in _IMAGE_SUFFIXES:
        return _read_images([path], shape, hints)
    with reading(path):
        if suffix(path) in _TABLE_SUFFIXES:
            return _read_table(path, shape, classes, hints)
        if suffix(path) in (".npy", ".npz"):
            return fit_samples(*read_numpy(path), shape, classes, hints)
        images = read_idx(path)
    labels = None
    for found in _label_files(path)[:1]:
        with reading(found):
            labels = read_idx(found)
    with reading(path):
        return fit_samples(images, labels, shape, classes, hints)


def stored_shapes(source: object) -> list[Shape]:
    """The shapes in which a network could take this data, for one whose file leaves some dimensions open."""
    if not isinstance(source, str | os.PathLike):
        with suppress(ValueError):
            return [np.shape(source)]  # type: ignore[call-overload]
        return []
    files = [file for file in files_of_data(source) if suffix(file) not in _TABLE_SUFFIXES]
    if not files:
        return []
    with reading(file := files[0]):
        if suffix(file) not in _IMAGE_SUFFIXES:
            return [(read_numpy(file)[0] if suffix(file) in (".npy", ".npz") else read_idx(file)).shape]
        size = image_size(file)
    return [size, (3, *size), (*size, 3)]


def _label_files(images: Path) -> list[Path]:
    partner = _IDX_IMAGES.sub(r"labels\1idx1", images.name)
    if partner == images.name:
        return []
    names = partner, partner + ".gz", partner.removesuffix(".gz")
    return [each for each in map(images.with_name, names) if each.exists()]


def files_of_data(source: object) -> list[Path]:
    """Every file that reading a data set may open."""
    if not isinstance(source, str | os.PathLike):
        return []
    found = filter(_is_sample_file, Path(source).rglob("*")) if os.path.isdir(source) else [Path(source)]
    return [each for file in found for each in (file, *_label_files(file))]


def _is_set(path: Path) -> bool:
    return suffix(path) in (".npz", *_TABLE_SUFFIXES) or bool(_IDX_IMAGES.search(path.name))


def _is_sample_file(path: Path) -> bool:
    return _is_set(path) or suffix(path) in _IMAGE_SUFFIXES


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))


def read_split(path: PathLike, shape: Shape, classes: int, hints: Hints = _NO_HINTS) -> tuple[Samples, Samples | None]:
    """The training set and the test set. Where names do not tell two apart, all the samples and None."""
    path = Path(path)
    if path.is_dir():
        entries = [entry for entry in _entries(path) if _is_set(entry) or entry.is_dir()]
        first, second = (
            next((each for each in entries if name.search(each.name)), None) for name in (_TRAINING, _TEST)
        )
        if first and second and first != second:
            return _alike(*(read_samples(part, shape, classes, hints) for part in (first, second)))
    elif suffix(path) == ".npz":
        with reading(path):
            training, test = (read_numpy(path, names) for names in (TRAINING_NAMES + INPUT_NAMES, INPUT_NAMES))
            if not np.array_equal(training[0], test[0], equal_nan=test[0].dtype.kind == training[0].dtype.kind == "f"):
                return _alike(*(fit_samples(*part, shape, classes, hints) for part in (training, test)))
    return read_samples(path, shape, classes, hints), None


def _alike(training: Samples, test: Samples) -> tuple[Samples, Samples]:
    """Two parts of one table of pixels are both pixels, even if only one has a white one."""
    if {training.white, test.white} == {WHITE, None} and _are_bytes(training.values) and _are_bytes(test.values):
        return replace(training, white=WHITE), replace(test, white=WHITE)
    return training, test


def _read_table(path: Path, shape: Shape, classes: int, hints: Hints) -> Samples:
    size = math.prod(shape)
    if hints.features:
        from relucid.formats.feature_rows import split_by_name

        numbers, labels, has_header = split_by_name(read_table(path), hints.features, hints.columns)
    else:
        numbers, labels, has_header = split_columns(read_table(path), size, hints.columns)
    # A grid may be one image, but named columns are features.
    if numbers.shape[1] not in (1, size) and (labels is not None or has_header or numbers.size != size):
        extra = "" if labels is None else " besides the label"
        raise InputError(f"a row of {numbers.shape[1]} values{extra} does not fit the input {list(shape)}")
    samples = fit_samples(numbers, labels, shape, classes, hints)
    return replace(samples, white=WHITE) if _runs_to_white(numbers) else samples


def _read_images(files: list[Path], shape: Shape, hints: Hints) -> Samples:
    images = []
    for file in files:
        with reading(file):
            layout = needed_layout(shape, hints.channels, "an image file")
            images.append(read_image(file, layout))
    white = WHITE if all(image.dtype == np.uint8 for image in images) else _DEEP_WHITE
    values = np.empty((len(images), layout.size), np.min_scalar_type(white))
    for row, image in zip(values, images, strict=True):
        row[layout] = image.astype(values.dtype) * (white // np.iinfo(image.dtype).max)
    return Samples(values, None, white)


def _read_folder(folder: Path, shape: Shape, classes: int, hints: Hints) -> Samples:
    entries = _entries(folder)
    if sets := [entry for entry in entries if entry.is_file() and _IDX_IMAGES.search(entry.name)]:
        return read_samples(min(sets, key=lambda entry: "train" in entry.name.lower()), shape, classes, hints)
    folders = [entry for entry in entries if entry.is_dir()]
    files = [file for entry in folders for file in _entries(entry) if suffix(file) in _IMAGE_SUFFIXES]
    if not files:
        raise InputError(f"{folder}: it has neither IDX files nor a folder of images for each class")
    images = _read_images(files, shape, hints)
    if classes < 2:
        return images
    known = Classes(hints.class_names or tuple(range(classes)))
    names = tuple(entry.name for entry in folders)
    # Training tools number such folders in sorted order, which tells nothing once one of them is missing.
    if known.are_positions and len(names) == classes and not all(map(str.isdecimal, names)):
        known = Classes(names)
    with reading(folder):
        return replace(images, labels=known.positions(np.array([file.parent.name for file in files])))
