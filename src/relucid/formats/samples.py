"""Inputs for a network, one or many: images, .npy, .npz, CSV, IDX, and folders."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relucid.basics.arrays import Array, Floats, Indices, Shape
from relucid.basics.errors import InputError, quoted
from relucid.basics.limits import MAX_DATA_BYTES
from relucid.formats.files import DECIMAL, PathLike, read_bytes, read_text, reading, suffix
from relucid.model.images import pixel_layout

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
_IDX_IMAGES = re.compile(r"images([-._])idx[34]", re.IGNORECASE)
_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_TEST = re.compile(r"(?<![a-z])(test(ing)?|t10k|val(id(ation)?)?)(?![a-z])", re.IGNORECASE)
_TRAINING_NAMES = ("x_train", "train_images")
_INPUT_NAMES = ("x_test", "test_images", "x", "images", "inputs", "data", "arr_0", *_TRAINING_NAMES)
_LABEL_NAMES = ("y", "labels", "label", "target", "targets", "class", "arr_1")
_COMMAS = "values must be separated by commas"
_LEAST_IMAGE_SIZE = 64  # a shorter CSV row of whole numbers is not taken for 8-bit pixels


@dataclass(frozen=True, eq=False)
class Samples:
    """`values` has a flat input in each row. They are 8-bit pixels if their type is uint8."""

    values: Array
    labels: Indices | None
    may_be_pixels: bool = False  # text does not say whether 0 to 255 are pixels

    def input(self, index: int | Indices, low: float = 0, high: float = 1) -> Floats:
        """8-bit pixels are scaled to [0, 1], unless the inputs' range has room for them as they are."""
        is_8_bit = self.values.dtype == np.uint8 or (self.may_be_pixels and (low, high) == (0, 1))
        return self.values[index].astype(float) / (255 if is_8_bit and high < 255 else 1)

    def take(self, chosen: Indices) -> Samples:
        return Samples(self.values[chosen], None if self.labels is None else self.labels[chosen], self.may_be_pixels)


def fit_samples(array: Array, labels: Array | None, shape: Shape) -> Samples:
    """Arrange one input, or several along the first axis, as a network of this input shape takes them."""
    if array.dtype.kind not in "fiub":
        raise InputError(f"it holds {array.dtype}, not numbers")
    size, layout = math.prod(shape), pixel_layout(shape)
    array = array[None] if array.size == size else array
    own, values = _squeezed(array.shape[1:]), None
    if own in (_squeezed(shape), (size,)):
        values = array.reshape(-1, size)
    for order in () if layout is None else (layout, layout.transpose(2, 0, 1)):
        if values is None and own == _squeezed(order.shape):
            values = array.reshape(-1, size)[:, order.ravel().argsort()]
    if values is None and len(_squeezed(shape)) == 1 and math.prod(own) == size:
        values = array.reshape(-1, size)
    if values is None or not len(values):
        raise InputError(f"its shape {list(array.shape[array.size == size :])} does not fit the input {list(shape)}")
    return Samples(values, None if labels is None else _labels(labels, len(values)))


def _labelled(array: Array, labels: Array | None, shape: Shape, classes: int) -> Samples:
    """What goes with the inputs of a network that has one output is a quantity, and no class."""
    return fit_samples(array, labels if classes > 1 else None, shape)


def _squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _labels(labels: Array, count: int) -> Indices:
    if labels.ndim == 2 and labels.shape[1] > 1:
        labels = labels.argmax(axis=1)
    if labels.size != count:
        raise InputError(f"it has {count} inputs and {labels.size} labels")
    numbers = labels.astype(float) if labels.dtype.kind in "fiub" else np.array(np.nan)
    if not ((numbers >= 0) & (numbers < 2**31) & (numbers == numbers.round())).all():
        raise InputError("a label is not a class number: 0, 1, 2 and so on")
    return labels.ravel().astype(np.intp)


def read_samples(path: PathLike, shape: Shape, classes: int) -> Samples:
    path = Path(path)
    if path.is_dir():
        return _read_folder(path, shape, classes)
    kind = suffix(path)
    if kind in _IMAGE_SUFFIXES:
        return fit_samples(read_image(path, shape), None, shape)
    with reading(path):
        if kind == ".csv":
            return _read_csv(read_text(path), shape, classes)
        if kind in (".npy", ".npz"):
            return _labelled(*read_numpy(path), shape, classes)
        images = _read_idx(path)
    labels = None
    for found in _label_files(path)[:1]:
        with reading(found):
            labels = _read_idx(found)
    with reading(path):
        return fit_samples(images, labels, shape)


def _label_files(images: Path) -> list[Path]:
    partner = _IDX_IMAGES.sub(r"labels\1idx1", images.name)
    names = (partner, partner + ".gz", partner.removesuffix(".gz")) if partner != images.name else ()
    return [each for each in map(images.with_name, names) if each.exists()]


def files_of_data(path: PathLike) -> list[Path]:
    """Every file that reading a data set may open."""
    found = filter(_is_sample_file, Path(path).rglob("*")) if os.path.isdir(path) else [Path(path)]
    return [each for file in found for each in (file, *_label_files(file))]


def _is_sample_file(path: Path) -> bool:
    return suffix(path) in (".csv", ".npz", *_IMAGE_SUFFIXES) or bool(_IDX_IMAGES.search(path.name))


def read_split(path: PathLike, shape: Shape, classes: int) -> tuple[Samples, Samples | None]:
    """The training set and the test set. Where names do not tell two apart, all the samples and None."""
    path = Path(path)
    if path.is_dir():
        entries = [entry for entry in sorted(path.iterdir()) if _may_hold_samples(entry)]
        parts = [next((entry for entry in entries if name.search(entry.name)), None) for name in (_TRAINING, _TEST)]
        if parts[0] and parts[1] and parts[0] != parts[1]:
            return read_samples(parts[0], shape, classes), read_samples(parts[1], shape, classes)
    elif suffix(path) == ".npz":
        with reading(path):
            training, test = (read_numpy(path, names) for names in (_TRAINING_NAMES + _INPUT_NAMES, _INPUT_NAMES))
            if not np.array_equal(training[0], test[0], equal_nan=test[0].dtype.kind == training[0].dtype.kind == "f"):
                return _labelled(*training, shape, classes), _labelled(*test, shape, classes)
    return read_samples(path, shape, classes), None


def _may_hold_samples(entry: Path) -> bool:
    is_table = suffix(entry) in (".csv", ".npz") or bool(_IDX_IMAGES.search(entry.name))
    return not entry.name.startswith((".", "__")) and (is_table or entry.is_dir())


def read_image(path: PathLike, shape: Shape) -> Array:
    """[row, column, channel], in grey or in colour as the network needs."""
    from PIL import Image

    layout = pixel_layout(shape)
    with reading(path):
        if layout is None or layout.shape[2] not in (1, 3):
            raise InputError(f"the network's input {list(shape)} is not a grey or RGB image")
        try:
            with Image.open(path, formats=("PNG", "JPEG", "BMP")) as image:
                if image.size != layout.shape[1::-1]:
                    raise InputError(
                        "it is {}x{} and the network takes {}x{}".format(*image.size, *layout.shape[1::-1])
                    )
                if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
                    raise InputError("it is partly transparent; save it on the background that the network expects")
                if image.mode.startswith("I"):  # 16-bit grey
                    return np.broadcast_to(np.asarray(image)[..., None] / 65535, layout.shape)
                return np.asarray(image.convert("L" if layout.shape[2] == 1 else "RGB")).reshape(layout.shape)
        except (Image.DecompressionBombError, SyntaxError) as error:
            raise InputError(str(error)) from None


def read_numpy(path: PathLike, input_names: Iterable[str] = _INPUT_NAMES) -> tuple[Array, Array | None]:
    content = io.BytesIO(read_bytes(path, MAX_DATA_BYTES))
    try:
        loaded = np.load(content, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded, None
        if sum(member.file_size for member in loaded.zip.infolist()) > MAX_DATA_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_DATA_BYTES // 2**20} MiB")
        keys = {key.lower(): key for key in loaded.files}
        inputs = next((name for name in input_names if name in keys), next(iter(keys)) if len(keys) == 1 else None)
        if inputs is None:
            raise InputError(f"none of its arrays is named as inputs are: {', '.join(_INPUT_NAMES)}")
        is_one_part = "test" in inputs or "train" in inputs
        names = [inputs.replace("x_", "y_").replace("images", "labels")] if is_one_part else _LABEL_NAMES
        labels = next((keys[name] for name in names if name in keys), None)
        if labels is None and len(keys) > 1 and not is_one_part:
            raise InputError(f"none of its other arrays is named as labels are: {', '.join(_LABEL_NAMES)}")
        return loaded[keys[inputs]], None if labels is None else loaded[labels]
    except (InputError, MemoryError):
        raise
    except Exception:  # NumPy lets through whatever zipfile, or Python's own parser, makes of a damaged file
        raise InputError("not a NumPy file of plain numbers (pickled objects are never loaded)") from None


def _read_idx(path: Path) -> Array:
    content = read_bytes(path, MAX_DATA_BYTES)
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES:
        raise InputError("not an image, .npy, .npz, .csv or IDX file")
    try:
        sizes = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + sizes.nbytes).reshape(sizes.tolist())
    except ValueError:
        raise InputError("the IDX file is not as long as its header says") from None


def _read_csv(text: str, shape: Shape, classes: int) -> Samples:
    header, rows, reader = list[str](), list[Floats](), csv.reader(io.StringIO(text, newline=None))
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) == 1 and re.search(r"[;\t]", cells[0]):
                raise InputError(_COMMAS)
            if cells and not rows and _is_heading(cells):
                header = header if _names_label(header) else [cell.lower() for cell in cells]  # units may follow it
            elif cells:
                rows.append(_numbers(cells, len(rows[0]) if rows else len(cells)))
    except (InputError, csv.Error) as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
    table, size, labels = np.array(rows), math.prod(shape), None
    if not rows:
        raise InputError("it has no row of numbers")
    if not header and len(table) > 1 and len(table[0]) > 1 and np.array_equal(table[0], np.arange(len(table[0]))):
        raise InputError("line 1: it counts 0, 1, 2, which may be a header or an input; name the columns in a header")
    if header[:1] == [""] and len(header) == table.shape[1] > size:  # the row numbers that pandas writes
        header, table = header[1:], table[:, 1:]
    if _names_label(header) and len(header) != table.shape[1]:
        raise InputError(f"its header names {len(header)} columns, and its rows have {table.shape[1]} values")
    named = [column for column, name in enumerate(header) if name in _LABEL_NAMES and len(header) == table.shape[1]]
    if table.shape[1] == size + 1 or _names_label(header):
        column = named[-1] if named else _label_column(table, classes, len(header) == table.shape[1])
        table, labels = np.delete(table, column, axis=1), table[:, column]
    samples = _labelled(table, labels, shape, classes)
    is_8_bit = size >= _LEAST_IMAGE_SIZE and table.max() > 1 and (table == table.round().clip(0, 255)).all()
    return Samples(samples.values, samples.labels, bool(is_8_bit))


def _names_label(header: list[str]) -> bool:
    return any(name in _LABEL_NAMES and name != "y" for name in header)  # y may be a coordinate


def _is_heading(cells: list[str]) -> bool:
    are_words = not any(DECIMAL.fullmatch(end) or _NOT_FINITE.fullmatch(end) for end in (cells[0], cells[-1]))
    return are_words or _names_label([cell.lower() for cell in cells])


def _numbers(cells: list[str], count: int) -> Floats:
    if len(cells) != count:
        raise InputError(f"it has {len(cells)} values and the rows above have {count}")
    try:
        return np.array(cells, dtype=float)
    except ValueError:
        cell = next(each for each in cells if not DECIMAL.fullmatch(each))
        raise InputError(f"{quoted(cell)} is not a number" + f"; {_COMMAS}" * (";" in cell)) from None


def _label_column(table: Floats, classes: int, has_header: bool) -> int:
    fits = [end for end in (0, -1) if not has_header and np.isin(table[:, end], np.arange(classes)).all()]
    if len(fits) == 2 and table.shape[1] > _LEAST_IMAGE_SIZE and not table[:, [1, -2]].any():
        fits = [end for end in fits if table[:, end].any()]  # the other is the corner of a black background
    if len(fits) != 1:
        raise InputError(
            "its rows have one value more than the network takes; add a header that names the 'label' column"
        )
    return fits[0]


def _read_folder(folder: Path, shape: Shape, class_count: int) -> Samples:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    if sets := [entry for entry in entries if entry.is_file() and _IDX_IMAGES.search(entry.name)]:
        return read_samples(min(sets, key=lambda entry: "train" in entry.name.lower()), shape, class_count)
    classes = [entry for entry in entries if entry.is_dir()]
    are_numbered = all(entry.name.isdecimal() for entry in classes)
    files = [
        (file, int(entry.name) if are_numbered else rank)
        for rank, entry in enumerate(classes)
        for file in sorted(entry.iterdir())
        if suffix(file) in _IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
    if not files:
        raise InputError(f"{folder}: it has neither IDX files nor a folder of images for each class")
    images = [read_image(file, shape) for file, _ in files]
    if any(image.dtype != np.uint8 for image in images):
        images = [image / 255 if image.dtype == np.uint8 else image for image in images]
    return fit_samples(np.array(images), np.array([label for _, label in files]), shape)
