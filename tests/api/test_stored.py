"""What earlier releases stored still opens, whole. These tests outlive any rebuilding, so they use no internals."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import call

import relucid

STORED = Path(__file__).parents[1] / "stored" / "0.2.0"
CERTIFICATES = sorted(STORED.glob("certificates/*/*.cert*"))
PROOFS = [path for path in CERTIFICATES if path.name.startswith("unsat")]
# As docs/certificates.md describes version 1.
KINDS = "CASES", "SPLIT", "POOL", "LEMMAS", "EXACT", "LEAF", "BOUND"
STEP = np.dtype([("kind", "<i4"), ("subject", "<i4"), ("others", "<i4", 4), ("cut", "<f8")])


def name_of(certificate):
    return f"{certificate.parent.name}/{certificate.name}"


def facts(certificate):
    """Its verdict, arithmetic and engine."""
    return tuple(certificate.name.partition(".")[0].split("-"))


def question(folder, verdict):
    (query,) = folder.glob(f"{verdict}.*")
    return {path.stem: path for path in folder.glob("*.onnx")} or None, query


def opened(certificate):
    """Its header, and the bytes of its tables."""
    content = certificate.read_bytes()
    title, header, tables = (gzip.decompress(content) if certificate.suffix == ".gz" else content).split(b"\n", 2)
    assert title == b"relucid-certificate 1"
    return json.loads(header), tables


def written(folder, header, tables):
    (folder / "changed.cert").write_bytes(b"\n".join([b"relucid-certificate 1", json.dumps(header).encode(), tables]))
    return folder / "changed.cert"


def kinds_in(certificate):
    header, tables = opened(certificate)
    return {KINDS[kind] for kind in np.frombuffer(tables, STEP, header["steps"])["kind"]}


def test_the_certificates_have_every_engine_and_every_kind_of_step():
    assert set().union(*map(kinds_in, PROOFS)) == set(KINDS)
    engines = "auto", "bisect", "branch", "planet"
    present = {(verdict, engine) for verdict, _, engine in map(facts, CERTIFICATES)}
    assert present == {(verdict, engine) for verdict in ("sat", "unsat") for engine in engines}
    assert {opened(path)[0]["witness_type"] for path in CERTIFICATES} == {"", "real", "float16", "float32", "float64"}


@pytest.mark.parametrize("certificate", CERTIFICATES, ids=name_of)
def test_a_certificate_holds_for_its_own_query_alone(certificate, tmp_path):
    verdict, arithmetic, _ = facts(certificate)
    folder, opposite = certificate.parent, "sat" if verdict == "unsat" else "unsat"
    # With no arithmetic named, a typed query would ask for more than a proof over the reals.
    options = {"arithmetic": "real"} if (folder.name, arithmetic) == ("vnnlib2", "real") else {}
    checked = relucid.check(certificate, *question(folder, verdict), **options)
    assert checked.holds, checked.reason
    assert (checked.verdict, checked.arithmetic) == (verdict, arithmetic)

    # With the opposite query's hash in it, only the proof or the witness itself can give it away.
    header, tables = opened(certificate)
    header["query"] = opened(min(folder.glob(f"{opposite}-{arithmetic}-*")))[0]["query"]
    forged = relucid.check(written(tmp_path, header, tables), *question(folder, opposite), **options)
    assert not forged.holds
    assert "made for" not in forged.reason


@pytest.mark.parametrize("name", ["clipping", "nogoods", "attention", "quotients", "softmax", "tilts"])
def test_a_proof_of_version_2_holds_for_its_own_query_alone(name, tmp_path):
    folder, forged = STORED.parent / "certificates-2" / name, tmp_path / "forged.cert"
    assert relucid.check(folder / "unsat.cert.gz", folder / "f.onnx", folder / "unsat.vnnlib").holds

    proof, witness = (gzip.decompress((folder / f"{verdict}.cert.gz").read_bytes()) for verdict in ("unsat", "sat"))
    own, opposite = (json.loads(each.split(b"\n")[1])["parts"][0]["query"].encode() for each in (proof, witness))
    forged.write_bytes(proof.replace(own, opposite))
    assert "does not rule out" in relucid.check(forged, folder / "f.onnx", folder / "sat.vnnlib").reason


QUESTIONS = STORED.parent / "certificates-2" / "questions"


@pytest.mark.parametrize(
    "row", [*csv.DictReader((QUESTIONS / "questions.csv").read_text().splitlines())], ids=lambda row: row["certificate"]
)
def test_a_certificate_of_any_question_holds_for_that_one_alone(row, monkeypatch):
    monkeypatch.chdir(QUESTIONS)
    check = f"check {row['certificate']}.cert.gz"
    assert call(f"{check} {row['question']}")[:2] == (0, row["printed"] + "\n")
    assert call(f"{check} {row['another']}")[:2] == (1, "invalid\n")


@pytest.mark.parametrize("case", ["dense", "convolution", "pool", "residual", "normalised", "plumbing"])
def test_a_tampered_certificate_fails(case, tmp_path):
    folder = STORED / "certificates" / case
    (certificate,) = folder.glob("unsat-real-planet.*")
    networks, query = question(folder, "unsat")
    header, tables = opened(certificate)
    assert relucid.check(written(tmp_path, header, tables), networks, query).holds

    values = 8 * header["values"]
    without_multipliers = written(tmp_path, header, tables[:-values] + bytes(values))
    assert not relucid.check(without_multipliers, networks, query).holds
    with pytest.raises(relucid.InputError, match="cut short"):
        relucid.check(written(tmp_path, header, tables[:-1]), networks, query)

    model = onnx.load(networks["f"])
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) > 1)
    weights.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weights), weights.name))
    assert "another network" in relucid.check(certificate, model, query).reason


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of a stored folder."""
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def assert_has_rows(path, earlier):
    """Columns may be added, and the cells that are only for resuming may change."""
    columns = [name for name in earlier[0] if name not in ("settings", "format_version")]

    def cells(row):
        return [row[name].removesuffix(".0") for name in columns]

    now = list(map(cells, rows_of(path)))
    for row in earlier:
        assert cells(row) in now


def printed(line):
    status, out, err = call(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


STUDIES = {
    "delta": "--data data.npz --methods prune-weights quantize --amounts 0.3 --bits 4 --class 1 --timeout 20",
    "epsilon": "--data data.csv --methods prune-units+low-rank --amounts 0.25 --epsilons 0.01 0.3 --images 2"
    " --timeout 20",
    "instances": "--instances instances.csv --methods dropout --amounts 0.25 --seeds 0 1 --engine branch"
    " --arithmetic float32",
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_finished_study_opens_with_no_row_run_again(name, enter):
    enter("studies")
    earlier = rows_of(f"{name}/results.csv")
    study = printed(f"study model.onnx {STUDIES[name]} --out {name} --threads 1")
    assert study["rows"] == study["resumed"] == len(earlier)
    assert_has_rows(f"{name}/results.csv", earlier)
    assert earlier[-1]["method"] in Path(name, "report.html").read_text()
    for model in (STORED / "studies" / name / "models").iterdir():
        assert Path(name, "models", model.name).read_bytes() == model.read_bytes()


def test_an_interrupted_study_goes_on(enter):
    enter("studies")
    earlier = rows_of("interrupted/results.csv")
    sweep = {"label": 1, "deltas": [0.01, 0.2, 9], "timeout": 20, "threads": 1}
    study = relucid.study(
        "model.onnx", data="data.npz", methods=["prune-weights"], amounts=[0.2, 0.4], out="interrupted", **sweep
    )
    assert (len(earlier), study.resumed, len(study.rows)) == (7, 7, 12)
    assert_has_rows("interrupted/results.csv", earlier)


def test_a_study_with_quantized_activations_opens(enter):
    enter("studies")
    earlier = rows_of("quantized/results.csv")
    options = "--methods quantize --bits 8 --activations static --deltas 0.01 9 --class 1 --timeout 20"
    assert printed(f"study model.onnx --data data.npz {options} --out quantized --threads 1")["rows"] == len(earlier)
    # The proofs that 0.2.0 made about quantized networks are made again.
    proofs = [
        row for row in rows_of("quantized/results.csv") if row["method"] != "original" and row["verdict"] == "unsat"
    ]
    assert proofs and all("on this processor" in row["reason"] for row in proofs)
    assert_has_rows(
        "quantized/results.csv", [row for row in earlier if row["method"] == "original" or row["verdict"] == "sat"]
    )


def test_an_interrupted_batch_goes_on(enter):
    enter("batch")
    earlier, finished = rows_of("interrupted.csv"), rows_of("finished.csv")
    answers = [json.loads(path.read_text()) for path in Path(".interrupted.csv.resume").iterdir()]
    rows = relucid.batch("instances.csv", "interrupted.csv", threads=1)
    assert [row.is_resumed for row in rows] == [True] * 7 + [False] * 2
    assert [row.verdict for row in rows] == [row["verdict"] for row in finished]
    assert list(rows_of("interrupted.csv")[0])[:6] == list(finished[0])
    assert_has_rows("interrupted.csv", earlier)

    results = {row.result.seconds: row.result for row in rows}
    for answer in answers:
        result = results[answer["seconds"]]
        assert (result.arithmetic, result.statistics) == (answer["arithmetic"], answer["statistics"])
        if witness := answer["witness"]:
            assert result.witness.inputs.ravel().tolist() == witness["inputs"]["flat"]
            assert result.witness.outputs.ravel().tolist() == witness["outputs"]["flat"]
    assert list(map(float, rows[2].result.witness.exact_inputs)) == rows[2].result.witness.inputs.tolist()
    assert list(rows[3].result.witness.assignments) == ["X", "Y", "U", "V"]


def test_a_batch_takes_over_old_witnesses_but_no_old_proof_about_a_quantized_model(enter):
    enter("batch")
    assert [row["verdict"] for row in rows_of("quantized.csv")] == ["unsat", "sat"]
    rows = relucid.batch("quantized-instances.csv", "quantized.csv", threads=1)
    assert [row.is_resumed for row in rows] == [False, True, False]


def assert_has_form(now, earlier):
    """Keys may be added. None is removed, and none changes its type."""
    if isinstance(earlier, dict):
        for key in earlier.keys() - {"statistics"}:
            assert_has_form(now[key], earlier[key])
        assert now.get("verdict") == earlier.get("verdict")
    elif isinstance(earlier, list):
        for pair in zip(now, earlier, strict=True):
            assert_has_form(*pair)
    else:
        assert type(now) is type(earlier)


COMMANDS = {
    "json/verify-sat": "verify batch/unsafe.vnnlib --network batch/model.onnx",
    "json/verify-unsat": "verify batch/safe.vnnlib --network batch/model.onnx",
    "json/verify-real": "verify batch/sat.rlv",
    "json/verify-vnnlib2": "verify batch/pair-sat.vnnlib --network f=batch/f.onnx --network g=batch/g.onnx",
    "json/check": "check certificates/rlv/unsat-real-branch.cert certificates/rlv/unsat.rlv",
    "json/bounds": "bounds batch/safe.vnnlib --network batch/model.onnx --domain interval",
    "json/reach": "reach batch/model.onnx --class 1",
    "json/compare": "compare batch/f.onnx batch/g.onnx batch/external.vnnlib --tolerance 50",
    "json/robust-data": "robust studies/model.onnx --data studies/data.npz --epsilon 0.001 --threads 1",
    "json/study": "study studies/model.onnx --out studies/instances --threads 1 "
    + STUDIES["instances"].replace("instances.csv", "studies/instances.csv"),
    "batch/finished": "batch batch/instances.csv --out results.csv --threads 1",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_json_has_all_that_it_had(name, enter):
    enter(".")
    now, earlier = printed(COMMANDS[name]), json.loads(Path(f"{name}.json").read_text())
    assert now["format_version"] == earlier["format_version"]
    assert_has_form(now, earlier)
