"""VNN-LIB, .rlv and instances.csv, clean and as people save them."""

import gzip
from fractions import Fraction

import pytest
from models import IDENTITY, vnnlib

import relucid
from relucid import InputError
from relucid.formats.instances import read_instances

REGION = "(>= X_0 -1)", "(<= X_0 1)"


def verdict(tmp_path, text, name="query.vnnlib"):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return relucid.verify(None if ".rlv" in name.lower() else IDENTITY, path, attack=False).verdict


@pytest.mark.parametrize(
    ("met", "missed"),
    [
        ("(>= Y_0 1)", "(> Y_0 1)"),
        ("(<= 1.0 Y_0)", "(< 1.0 Y_0)"),
        ("(>= (* 2 X_0) 2)", "(>= (* X_0 2) 2.001)"),
        ("(<= Y_0 (- 1.0))", "(< Y_0 (- 1.0))"),
        ("(>= Y_0 1000e-3)", "(>= Y_0 1.001E+0)"),
        ("(>= (- Y_0 0.25 .25) +0.5)", "(> (- Y_0 0.25 .25) 0.5)"),
        ("(>= (/ (+ Y_0 X_0 1) 3) 1)", "(> (/ (+ Y_0 X_0 1) 3) 1)"),
        ("(>= (+ Y_0 0.1 0.2) 1.3)", "(> (+ Y_0 0.1 0.2) 1.3)"),
        ("(not (< Y_0 1))", "(not (<= Y_0 1))"),
        ("(= Y_0 0.5)", "(distinct Y_0 X_0)"),
        ("(< 0 Y_0 0.5)", "(< 0.5 Y_0 0)"),
        ("(=> (> X_0 -1) false)", "(=> (>= X_0 -1) false)"),
        ("(or (and (> Y_0 2) true) (and (or (> Y_0 3) (< Y_0 0))))", "(or (and (> Y_0 0) (or (> Y_0 3) (< X_0 0))))"),
    ],
)
def test_vnnlib_meaning(tmp_path, met, missed):
    assert [verdict(tmp_path, vnnlib(1, 1, *REGION, each)) for each in (met, missed)] == ["sat", "unsat"]


SPELLINGS = {
    "no spaces": lambda text: text.replace("\n", "").replace(" (", "("),
    "CRLF and BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR and comments": lambda text: text.replace("\n", " ; (assert false)\r"),
    "tabs and blank lines": lambda text: text.replace(" ", "\t").replace("\n", "\n\n"),
    "upper case": str.upper,
    "SMT-LIB commands": lambda text: f'(set-logic QF_LRA)(set-info :source "a ) b"){text}(check-sat)',
    "declare-fun": lambda text: text.replace("declare-const", "declare-fun").replace(" Real", " () Real"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_vnnlib_spelling(tmp_path, spelling):
    texts = (SPELLINGS[spelling](vnnlib(1, 1, *REGION, f"(>= Y_0 {level})")) for level in (0.5, 2))
    assert [verdict(tmp_path, text) for text in texts] == ["sat", "unsat"]


def test_long_chains_of_binary_operators(tmp_path):
    chained = "(or (> Y_0 5) " * 2000 + "(>= " + "(+ 0.001 " * 2000 + "Y_0" + ")" * 2000 + " 3)" + ")" * 2000
    assert verdict(tmp_path, vnnlib(1, 1, *REGION, chained)) == "sat"


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        ("(>= Y_1 0)", "line 5: 'Y_1' is not declared"),
        ("(>= Y_0 1,5)", "line 5: '1,5' is not a number"),
        ("(>= Y_0 1e999999999)", "line 5: .* beyond the range"),
        ("(>= Y_0 (* 1e300 1e300))", "line 5: .* beyond the range"),
        ("(>= (* Y_0 X_0) 0)", "line 5: a product of two variables"),
        ("(>= (/ Y_0 0) 0)", "line 5: a divisor"),
        ("(>= (sin Y_0) 0)", "line 5: 'sin' is not a supported operator"),
        ("(and Y_0)", "line 5: 'and' needs comparisons"),
        ("(>= Y_0)", "line 5: '>=' needs at least 2 arguments"),
        ("(>= Y_0 0", r"line 5: this '\(' is never closed"),
        ("(>= Y_0 0))", r"line 5: this '\)' closes nothing"),
        ("(and " * 6000, "line 5: nested more than"),
        ("(and (> Y_0 0) (or (> Y_0 1) " * 60 + "(> Y_0 2)" + "))" * 60, "line 5: .* alternate more than"),
    ],
    ids=lambda value: value[:24],
)
def test_vnnlib_errors(tmp_path, assertion, message):
    with pytest.raises(InputError, match=r"query\.vnnlib: " + message):
        verdict(tmp_path, vnnlib(1, 1, *REGION, assertion))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (vnnlib(0, 1, "(>= Y_0 0)"), "input X_0 has no lower bound"),
        (vnnlib(1, 2, *REGION, "(>= Y_1 0)"), "the property names Y_1, but the network has 1 output"),
        ("", "it has no assertions"),
        ("(declare-const X_0 Real)(vnnlib-version <2.0>)", "line 1: 'vnnlib-version' is VNN-LIB 2.0"),
        ("(declare-const Y_0 Int)", "line 1: Y_0 has the type 'Int'"),
        (b"(declare-const X_\xe9 Real)", "line 1: .* is neither an input"),
    ],
    ids=range(6),
)
def test_query_errors(tmp_path, text, message):
    with pytest.raises(InputError, match=r"query\.vnnlib: " + message):
        verdict(tmp_path, text)


# m = max(b, 2a - 0.1, relu(-a)) pools nodes of three depths, and `twice` lists one source twice.
RLV = """Input a
Input b
Linear twice -0.1 1.0 a 1.0 a
Linear copy 0.0 1.0 a
ReLU r 0.0 -1.0 copy
MaxPool m b twice r
Assert <= -1.0 1.0 a
Assert >= 0.6 1.0 a
Assert <= 0.0 1.0 b
Assert >= 0.5 1.0 b
"""


@pytest.mark.parametrize(
    ("assertions", "expected"),
    [
        ("Assert <= 1.1 1.0 m", "sat"),
        ("Assert <= 1.100000000000000000001 1.0 m", "unsat"),
        ("Assert <= 0.9 1.0 m\nAssert >= 0.0 1.0 twice", "sat"),
        ("Assert <= 0.1 1.0 r\nAssert <= 0.0 1.0 twice", "unsat"),
        ("Assert >= -0.01 1.0 m -1.0 b", "unsat"),
    ],
)
def test_rlv_meaning(solve, tmp_path, assertions, expected):
    (tmp_path / "query.rlv").write_text(RLV + assertions)
    assert solve(tmp_path / "query.rlv").verdict == expected


def test_rlv_witness_is_exact(tmp_path):
    (tmp_path / "query.rlv").write_text(RLV + "Assert <= 1.1 1.0 m")
    witness = relucid.verify(tmp_path / "query.rlv").witness
    assert (witness.element_type, witness.exact_inputs[0]) == ("real", Fraction("0.6"))


def test_rlv_as_windows_saves_it_and_gzipped(tmp_path):
    text = "\ufeff# a title\r\n\r\n" + (RLV + "Assert <= 1.1 1.0 m").replace("\n", " \r\n").replace("ReLU", "Relu")
    assert verdict(tmp_path, gzip.compress(text.encode()), "QUERY.RLV.GZ") == "sat"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Linear n 0.0 1.0 ghost", "node 'ghost' is not defined"),
        ("Linear n 0.0 1.0", "expected a constant, then pairs"),
        ("Linear n 0.0 nan a", "'nan' is not a number"),
        ("Input a", "node 'a' is defined twice"),
        ("Sigmoid n 0.0", "'Sigmoid' is none of"),
        ("Assert < 0.0 1.0 a", "Assert takes <= or >="),
        ("MaxPool n", "MaxPool takes a name and some nodes"),
    ],
)
def test_rlv_errors(tmp_path, line, message):
    with pytest.raises(InputError, match=r"query\.rlv: line 11: " + message):
        verdict(tmp_path, RLV + line, "query.rlv")


@pytest.mark.parametrize("content", [b"plain text", gzip.compress(b"Input a\n" * 99, mtime=0)[:20]])
def test_broken_gzip(tmp_path, content):
    with pytest.raises(InputError, match=r"query\.rlv\.gz: "):
        verdict(tmp_path, content, "query.rlv.gz")


def test_instances_as_a_spreadsheet_saves_them(tmp_path):
    path = tmp_path / "instances.csv"
    path.write_bytes(b'\xef\xbb\xbfNetwork,Property,Timeout\r\n"a, b.onnx", p.vnnlib ,1.5,\r\n,,\r\n\r\n,q.rlv\r\n')
    rows = [(row.network, row.property, row.timeout) for row in read_instances(path)]
    assert rows == [("a, b.onnx", "p.vnnlib", 1.5), ("", "q.rlv", None)]


def test_a_title_above_instances_is_skipped_but_a_damaged_row_is_not(tmp_path):
    (path := tmp_path / "instances.csv").write_text("My benchmark,,\n# Exported today\na.onnx,p.vnnlib,60\n")
    assert [row.network for row in read_instances(path)] == ["a.onnx"]
    path.write_text("b.onnx q.vnnlib 60\na.onnx,p.vnnlib,60\n")
    with pytest.raises(InputError, match="line 1"):
        read_instances(path)


@pytest.mark.parametrize("row", ["a.onnx p.vnnlib 60", "My benchmark", "a.onnx,p.vnnlib,soon", "a.onnx,p.vnnlib,1,5"])
def test_instances_errors(tmp_path, row):
    (tmp_path / "instances.csv").write_text(row)
    with pytest.raises(InputError, match=r"instances\.csv: line 1: .*network,property,timeout"):
        read_instances(tmp_path / "instances.csv")


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [("Größe …", "cp1252"), ("表示", "shift_jis"), ("скорость", "koi8-r"), ("a\u2028b", "utf-8"), ("Größe", "utf-16")],
)
def test_a_comment_in_any_encoding(tmp_path, comment, encoding):
    assert verdict(tmp_path, f"; {comment}\n{vnnlib(1, 1, *REGION, '(>= Y_0 5)')}".encode(encoding)) == "unsat"
    text = f"# {comment}\nInput x\nAssert <= 0 1 x\nAssert >= 1 1 x\nAssert <= 5 1 x\n"
    (tmp_path / "q.rlv").write_bytes(text.encode(encoding))
    assert relucid.verify(tmp_path / "q.rlv").verdict == "unsat"
