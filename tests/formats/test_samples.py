"""The same pictures and labels, in every form that a user may have them."""

import gzip
import struct
from functools import partial

import numpy as np
import pytest
from PIL import Image

from relucid import InputError
from relucid.formats import samples
from relucid.formats.columns import Columns
from relucid.formats.samples import Hints

read_samples = partial(samples.read_samples, classes=11)

SHAPE = (1, 1, 8, 9)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 9), dtype=np.uint8)
PIXELS[:, 0, :2] = PIXELS[:, -1, -2:] = 0
PIXELS[:, 4, 4] = 255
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
    "CSV, label first": write("set.csv", csv_text(LABELS, PIXELS, header="label" + ",p" * 72 + "\n")),
    "CSV, label last, gzipped": write(
        "set.csv.gz", gzip.compress(csv_text(PIXELS, LABELS, header="p," * 72 + "class\n"))
    ),
    "CSV of fractions": write("set.csv", csv_text(LABELS, PIXELS / 255, header="# target" + ",p" * 72 + "\n")),
    "CSV from a spreadsheet": write(
        "SET.CSV",
        csv_text(PIXELS, LABELS, header="\ufeffMy digits\r\n" + "p," * 72 + "Label\r\n,,\r\n", newline=",\r\n"),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_set(tmp_path, form):
    read = read_samples(FORMS[form](tmp_path), SHAPE)
    np.testing.assert_array_equal(read.values / (read.white or 1), PIXELS.reshape(3, -1) / 255)
    assert read.labels.tolist() == LABELS.tolist()


def test_class_folders_with_words_for_names(tmp_path):
    write_class_folders(tmp_path, ("cat", "dog", "ant"))
    assert read_samples(tmp_path, SHAPE, classes=3).labels.tolist() == [0, 1, 2]
    named = Hints(class_names=("dog", "eel", "cat", "ant"))
    assert read_samples(tmp_path, SHAPE, classes=4, hints=named).labels.tolist() == [3, 2, 0]
    with pytest.raises(InputError, match=r"label 'ant' is not one of .* --class-names"):
        read_samples(tmp_path, SHAPE, classes=4)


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
        read = read_samples(tmp_path / name, SHAPE)
        np.testing.assert_allclose(read.values[0] / read.white, PIXELS[0].ravel() / 255)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"0.1;0.2;0.3\n", "a row of 3 values does not fit"),
        ("a.csv", b"1,2\n1,2,3\n", "line 2: it has 3 values"),
        ("a.csv", b"1,x,3\n", "line 1: 'x' is not a number"),
        ("a.csv", csv_text(LABELS, PIXELS), "name the label's column with --label-column"),
        ("a.npz", {"x": np.array([{}], dtype=object)}, "pickled objects are never loaded"),
        ("a.npz", {"x": PIXELS, "y": LABELS[:2]}, "3 inputs and 2 labels"),
        ("a.npz", {"x": PIXELS, "y": [0.5, 1, 2]}, "label 0.5 is not one of"),
        ("a.npz", {"x": PIXELS.transpose(0, 2, 1)}, "does not fit"),
        ("a.npz", {"x": PIXELS, "lbl": LABELS}, "named as labels are"),
        ("a.csv", csv_text(LABELS, PIXELS, header="id" + ",p" * 72 + "\n"), "--label-column"),
        ("a.csv", csv_text(PIXELS, header="label" + ",p" * 71 + "\n"), "does not fit"),
        ("a.png", b"not a picture", "cannot identify"),
        ("a-images-idx3-ubyte", idx(PIXELS)[:-1], "not as long as its header says"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\1IHDR" + bytes(20), "Truncated"),
        ("a.csv", b"0.25,0.5\n" * 40 + b"0.25,\0\n", "line 41: it has a zero byte"),
        ("a.txt", b"some plain text", "not an image"),
        ("a.npz", {"x": PIXELS, "y": np.zeros((3, 11))}, "marks no class"),
        ("a.npz", {"x": PIXELS, "y": np.eye(3)}, "not one-hot over 11"),
    ],
    ids=range(18),
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_samples(write(name, content)(tmp_path), SHAPE)


TABLES = {
    "semicolons": "gap;speed;label\n1.5;2;1\n3;1065.25;0\n",
    "tabs": "gap\tspeed\tlabel\n1.5\t2\t1\n3\t1065.25\t0",
    "decimal commas": "gap, in m;speed, in m/s;label\r\n1,5;2;1,0\r\n3;1065,25;0,0\r\n",
    "quoted decimal commas": 'gap,speed,label\n"1,5",2,1\n3,"1065,25",0\n',
    "points between thousands": "gap;speed;label\n1,5;2;1\n3;1.065,25;0\n",
    "commas between thousands": 'gap,speed,label\n1.5,2,1\n3,"1,065.25",0\n',
    "a title, and old line ends": "Größen, roh\r\rgap;speed;label\r1,5;2;1\r;;\r3;1065,25;0\r",
    "spaces between thousands": "sep=;\ngap;speed;label\n1,5;2;1\n3;1\u00a0065,25;0\n",
    "a row of units": "gap,speed,label\nµm,m/s,\n1.5,2,1\n3,1065.25,0\n",
    "row numbers": ",gap,speed,label\n0,1.5,2,1\n1,3,1065.25,0\n",
    "numbered columns": "Label,0,1\n1,1.5,2\n0,3,1065.25\n",
    "coordinates": "label,x,y\n1,1.5,2\n0,3,1065.25\n",
    "y of x": "x1,x2,y\n1.5,2,1\n3,1065.25,0\n",
    "a feature named class": "label,class,speed\n1,1.5,2\n0,3,1065.25\n",
}


def read_table(folder, text, encoding="utf-8", class_names=None, **columns):
    (folder / "a.csv").write_bytes(text.encode(encoding))
    return read_samples(folder / "a.csv", (1, 2), classes=2, hints=Hints(None, Columns(**columns), class_names))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("form", TABLES)
def test_tables_as_people_and_spreadsheets_save_them(tmp_path, form, encoding):
    read = read_table(tmp_path, TABLES[form], encoding)
    assert (read.values.tolist(), read.labels.tolist()) == ([[1.5, 2], [3, 1065.25]], [1, 0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_words_for_labels_in_any_encoding(tmp_path, encoding):
    read = read_table(tmp_path, "a;b;class\n1;2;grün\n3;4;Rosé\n", encoding, class_names=("rosé", "grün"))
    assert read.labels.tolist() == [1, 0]


def test_a_class_named_target_does_not_make_its_row_a_header(tmp_path):
    read = read_table(tmp_path, "5,2,target\n3,4,other\n", label="last", class_names=("other", "target"))
    assert read.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("1,0,1\n0,1,1\n", "first"),
        ("0,1,1\n1,1,0\n", "last"),
        ("0,1,1\n1,0,1\n", 1),
        ("400,Kind,410\n0,1,1\n1,0,1\n", "kind"),
        (",a,b,c\n0,0,1,1\n1,1,0,1\n", "2"),
        ("label,y,target\n0,1,1\n1,1,0\n", "target"),
    ],
)
def test_the_label_column_that_is_named(tmp_path, text, column):
    read = read_table(tmp_path, text, label=column)
    assert (read.values.tolist(), read.labels.tolist()) == ([[0, 1], [1, 1]], [1, 0])


def test_columns_that_are_left_out(tmp_path):
    read = read_table(tmp_path, "id,a,b,label,note\n7,1,2,1,fine\n8,3,4,0,odd\n", ignored=("first", "Note"))
    assert (read.values.tolist(), read.labels.tolist()) == ([[1, 2], [3, 4]], [1, 0])
    with pytest.raises(InputError, match="it has no columns 'c'"):
        read_table(tmp_path, "a,b\n1,2\n", ignored=("c",))


def test_a_feature_with_a_labels_name(tmp_path):
    with pytest.raises(InputError, match=r"--label-column .* none"):
        read_table(tmp_path, "class,age\n1,30\n")
    assert read_table(tmp_path, "class,age\n1,30\n", label="none").values.tolist() == [[1, 30]]


def test_a_number_that_may_have_thousands(tmp_path):
    with pytest.raises(InputError, match=r"line 2: '1,065' may be a decimal or thousands; set --decimal"):
        read_table(tmp_path, "1\t2\n1,065\t3\n")
    both = [read_table(tmp_path, "1\t2\n1,065\t3\n", decimal=mark).values[1, 0] for mark in ("point", "comma")]
    assert both == [1065, 1.065]
    assert read_table(tmp_path, "1.065,3\n").values[0, 0] == 1.065


@pytest.mark.parametrize(
    "row", ["NA,NA", "N/A,n/a", "?,?", "-,-", "null,null", "#N/A,#DIV/0!", "NA,1", ",1", "1 m,2 s"]
)
@pytest.mark.parametrize("header", ["", "gap,speed\n"])
def test_a_first_row_with_missing_values_is_refused(tmp_path, header, row):
    line = 2 if header else 1
    with pytest.raises(InputError, match=rf"line {line}: (.* is not a number|a value is missing)"):
        read_table(tmp_path, f"{header}{row}\n3,4\n")


def test_a_typographic_minus(tmp_path):
    (path := tmp_path / "a.csv").write_text("\u22121,5;2e\u22121\n3;4\n", encoding="utf-8")
    assert samples.read_samples(path, (1, 2), 0).values.tolist() == [[-1.5, 0.2], [3, 4]]


def test_a_first_row_of_nan_is_no_header(tmp_path):
    assert read_table(tmp_path, "nan,nan\n3,4\n").input(1).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,\n", "header names 3 columns"),
        ("1,5;2\n3.5;4\n", "line 2: '3.5' is not a number"),
        ("0,1\n5,6\n", "it counts 0, 1, 2"),
        ("7,0.5,1\n8,0.5,0\n", "--label-column"),
        ("id,x,y\n7,0.5,1\n8,0.5,0\n", "--label-column"),
        ("class,age,target\n1,30,1\n", "--label-column"),
        ("a,b,label\n1,2,NA\n", "label 'NA' is not one of"),
        ("id,a,b,label\n7,1,2,0\n", "a row of 3 values does not fit .* --ignore-columns"),
    ],
)
def test_a_refused_table_has_its_cause_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_table(tmp_path, text)


def test_both_parts_of_a_table_of_pixels_are_pixels(tmp_path):
    (tmp_path / "train.csv").write_text("0,255\n")
    (tmp_path / "test.csv").write_text("0,254\n")
    assert [part.white for part in samples.read_split(tmp_path, (1, 2), 2)] == [255, 255]


def test_an_idx_file_with_as_many_axes_as_numpy_allows(tmp_path):
    path = tmp_path / "a-images-idx3-ubyte"
    path.write_bytes(idx(np.arange(4, dtype=np.uint8).reshape((1,) * 63 + (4,))))
    assert read_samples(path, (1, 4)).values.tolist() == [[0, 1, 2, 3]]
