"""The same pictures and labels, in every form that a user may have them."""

import gzip
import struct
from functools import partial

import numpy as np
import pytest
from PIL import Image

from relucid import InputError
from relucid.formats import samples

read_samples = partial(samples.read_samples, classes=11)

SHAPE = (1, 1, 8, 9)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 9), dtype=np.uint8)
PIXELS[:, 0, :2] = PIXELS[:, -1, -2:] = 0
LABELS = np.array([0, 1, 10], np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def csv_text(*columns, header="", newline="\n"):
    rows = np.column_stack([np.reshape(each, (3, -1)) for each in columns]).tolist()
    return (header + "".join(",".join(map(str, row)) + newline for row in rows)).encode()


def write_idx_folder(folder):
    (folder / "train-images-idx3-ubyte").write_bytes(idx(PIXELS[:1]))
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (folder / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS))
    return folder


def write_class_folders(folder, names=("0", "1", "10")):
    for pixels, name in zip(PIXELS, names, strict=True):
        (folder / name).mkdir()
        Image.fromarray(pixels).convert("RGBA").save(folder / name / "digit.PNG")
        (folder / name / ".DS_Store").write_bytes(b"")
    return folder


def write(name, content):
    def writer(folder):
        np.savez(folder / name, **content) if isinstance(content, dict) else (folder / name).write_bytes(content)
        return folder / name

    return writer


FORMS = {
    "IDX folder": write_idx_folder,
    "IDX file": lambda folder: write_idx_folder(folder) / "t10k-images-idx3-ubyte.gz",
    "class folders": write_class_folders,
    "npz": write("set.npz", {"X": PIXELS[:, None] / 255, "y": np.eye(11)[LABELS]}),
    "Keras npz": write("set.npz", {"x_train": PIXELS[:1], "y_train": [4], "x_test": PIXELS, "y_test": LABELS}),
    "CSV, label first": write("set.csv", csv_text(LABELS, PIXELS)),
    "CSV, label last, gzipped": write("set.csv.gz", gzip.compress(csv_text(PIXELS, LABELS))),
    "CSV of fractions": write("set.csv", csv_text(LABELS, PIXELS / 255)),
    "CSV from a spreadsheet": write(
        "SET.CSV",
        csv_text(PIXELS, LABELS, header="\ufeffMy digits\r\n" + "p," * 72 + "Label\r\n,,\r\n", newline=",\r\n"),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_set(tmp_path, form):
    read = read_samples(FORMS[form](tmp_path), SHAPE)
    np.testing.assert_array_equal([read.input(i) for i in range(3)], PIXELS.reshape(3, -1) / 255)
    assert read.labels.tolist() == LABELS.tolist()


def test_named_class_folders_count_in_order(tmp_path):
    assert read_samples(write_class_folders(tmp_path, ("cat", "dog", "ant")), SHAPE).labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("shape", "axes"), [((1, 3, 8, 9), (0, 1, 2)), ((1, 8, 9, 3), (1, 2, 0))])
def test_colour_goes_where_the_network_has_it(tmp_path, shape, axes):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save(tmp_path / "a.png")
    np.save(tmp_path / "first.npy", PIXELS)
    np.save(tmp_path / "last.npy", PIXELS.transpose(1, 2, 0))
    for name in ("a.png", "first.npy", "last.npy"):
        np.testing.assert_array_equal(read_samples(tmp_path / name, shape).values[0], PIXELS.transpose(axes).ravel())


def test_sixteen_bit_image_and_csv_grid(tmp_path):
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    np.savetxt(tmp_path / "a.csv", PIXELS[0], "%d", delimiter=",")
    for name in ("a.png", "a.csv"):
        np.testing.assert_allclose(read_samples(tmp_path / name, SHAPE).input(0), PIXELS[0].ravel() / 255)


def test_a_short_row_of_whole_numbers_is_not_scaled(tmp_path):
    (tmp_path / "a.csv").write_text("2,30\n")
    assert read_samples(tmp_path / "a.csv", (1, 2)).input(0).tolist() == [2, 30]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"0.1;0.2;0.3\n", "line 1: values must be separated by commas"),
        ("a.csv", b"1,2\n1,2,3\n", "line 2: it has 3 values"),
        ("a.csv", b"1,x,3\n", "line 1: 'x' is not a number"),
        ("a.csv", csv_text(LABELS, PIXELS + 1), "add a header that names the 'label' column"),
        ("a.npz", {"x": np.array([{}], dtype=object)}, "pickled objects are never loaded"),
        ("a.npz", {"x": PIXELS, "y": LABELS[:2]}, "3 inputs and 2 labels"),
        ("a.npz", {"x": PIXELS, "y": [0.5, 1, 2]}, "not a class number"),
        ("a.npz", {"x": PIXELS.transpose(0, 2, 1)}, "does not fit"),
        ("a.npz", {"x": PIXELS, "lbl": LABELS}, "named as labels are"),
        ("a.csv", csv_text(LABELS, PIXELS, header="id" + ",p" * 72 + "\n"), "names the 'label' column"),
        ("a.csv", csv_text(PIXELS, header="label" + ",p" * 71 + "\n"), "does not fit"),
        ("a.png", b"not a picture", "cannot identify"),
        ("a-images-idx3-ubyte", idx(PIXELS)[:-1], "not as long as its header says"),
        ("a.txt", b"some plain text", "not an image"),
    ],
    ids=range(14),
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_samples(write(name, content)(tmp_path), SHAPE)


def test_label_zero_first_is_not_taken_for_a_pixel(tmp_path):
    (tmp_path / "a.csv").write_text(",".join(map(str, [0, *range(100, 172)])))
    read = read_samples(tmp_path / "a.csv", SHAPE)
    assert (read.labels.tolist(), read.values[0, 0]) == ([0], 100)


def test_pixels_are_not_scaled_when_the_range_takes_them(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    assert read_samples(tmp_path / "a.png", SHAPE).input(0, 0, 255).tolist() == PIXELS[0].ravel().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "gap,speed,label\nm,m/s,\n1.5,2,1\n3,4,0\n",
        ",gap,speed,label\n0,1.5,2,1\n1,3,4,0\n",
        "Label,0,1\n1,1.5,2\n0,3,4\n",
    ],
    ids=["a row of units", "row numbers", "numbered columns"],
)
def test_headers_as_spreadsheets_and_pandas_write_them(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    read = read_samples(tmp_path / "a.csv", (1, 2))
    assert (read.values.tolist(), read.labels.tolist()) == ([[1.5, 2], [3, 4]], [1, 0])


def test_a_first_row_of_nan_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("nan,nan\n3,4\n")
    assert read_samples(tmp_path / "a.csv", (1, 2)).input(1).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"), [("10,5;20,25\n", "separated by commas"), ("a,b,label\n1,2,\n", "header names 3 columns")]
)
def test_a_refused_table_has_its_cause_named(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path / "a.csv", (1, 2))
