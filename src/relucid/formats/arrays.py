"""The binary files that hold inputs: images, .npy, .npz and IDX."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_DATA_BYTES
from relucid.formats.files import PathLike, read_bytes

TRAINING_NAMES = ("x_train", "train_images")
INPUT_NAMES = ("x_test", "test_images", "x", "images", "inputs", "data", "arr_0", *TRAINING_NAMES)
_LABEL_NAMES = ("y", "labels", "label", "target", "targets", "class", "arr_1")
_IMAGE_FORMATS = "PNG", "JPEG", "BMP"
_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@contextmanager
def _opened_image(path: PathLike) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            yield image
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:  # Pillow's ways to say that it is damaged
        raise InputError(str(error)) from None


def image_size(path: PathLike) -> tuple[int, int]:
    """Its height and its width."""
    with _opened_image(path) as image:
        return image.height, image.width


def read_image(path: PathLike, layout: Indices) -> Array:
    """[row, column, channel], of the size and colours of `layout`, in uint8 or for 16-bit grey in uint16."""
    if layout.shape[2] not in (1, 3):
        raise InputError(f"the network takes {layout.shape[2]} channels, so no grey or RGB image")
    with _opened_image(path) as image:
        if image.size != layout.shape[1::-1]:
            raise InputError("it is {}x{} and the network takes {}x{}".format(*image.size, *layout.shape[1::-1]))
        if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
            raise InputError("it is partly transparent; save it on the background that the network expects")
        if image.mode.startswith("I"):
            return np.broadcast_to(np.asarray(image).astype(np.uint16)[..., None], layout.shape)
        return np.asarray(image.convert("L" if layout.shape[2] == 1 else "RGB")).reshape(layout.shape)


def read_numpy(path: PathLike, input_names: Iterable[str] = INPUT_NAMES) -> tuple[Array, Array | None]:
    """The inputs, under the first of `input_names` that an .npz file has, and their labels if it has any."""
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
            raise InputError(f"none of its arrays is named as inputs are: {', '.join(INPUT_NAMES)}")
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


def read_idx(path: PathLike) -> Array:
    content = read_bytes(path, MAX_DATA_BYTES)
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES:
        raise InputError("not an image, .npy, .npz, .csv, .tsv or IDX file")
    try:
        sizes = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + sizes.nbytes).reshape(sizes.tolist())
    except ValueError:
        raise InputError("the IDX file is not as long as its header says") from None
