"""Certificates of quantized networks, against running every input code through onnxruntime."""

import itertools
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from api.test_compare_quantized import with_quantized_copy
from certificates import assert_no_mutation_proves, certified, claim, forge
from formats.test_integer_kernels import BRIGHT, bright_pair
from models import RELU, chain, dense, node
from planted import kernels_saturate
from search.test_quantized import outputs, random_network, rounded
from search.test_quantized_forms import DYNAMIC, between_quantizers, mixed_slopes_case

import relucid
from relucid import X, Y, box
from relucid.api.claims import claim_to_refute, proof_part, query_statement
from relucid.api.options import Options
from relucid.checker.arithmetic import Enclosure, gamma_of
from relucid.checker.claim import SCORES, SPANS, TABLES, WHOLE_STEPS, Claim
from relucid.checker.rules import whole_query
from relucid.formats.certificate import Certificate, CertificatePart, Kind, as_bytes, read_certificate
from relucid.search import heuristics
from relucid.search.proofs.steps import ProofStep, bounded, flattened
from relucid.spec.pair import paired
from relucid.spec.statement import EXECUTIONS

STORED = Path(__file__).parents[1] / "stored" / "certificates-2" / "quantized"
OF_VERSION_4 = STORED.parents[1] / "certificates-4"
RUN = ProofStep(Kind.CODES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "proof"


def checked(path, network, formula, *steps, forms=(WHOLE_STEPS, TABLES)):
    """Check a certificate with the right hashes and these steps. The last step serves for any further execution."""
    whole = query_statement(network, formula, None, Options(), "own")
    executions = whole.ways[EXECUTIONS]() if EXECUTIONS in whole.ways else [whole]
    parts, choices = [CertificatePart(EXECUTIONS)] * (len(executions) - 1), dict.fromkeys(forms, ())
    for statement, step in zip(executions, [*steps, steps[-1]], strict=False):
        parts.append(proof_part(claim_to_refute(statement, choices), flattened([step])[0], choices))
    path.write_bytes(as_bytes(Certificate("unsat", "quantized", tuple(parts), {})))
    return relucid.check(path, network, formula)


def ties(step, *inputs):
    return ProofStep(Kind.TIES, 0, (step,), slots=np.array(inputs), values=np.zeros(len(inputs)))


def both_runs(model, inputs):
    return np.concatenate([outputs(model, inputs, as_written) for as_written in (False, True)])


@pytest.mark.parametrize("seed", range(4))
def test_the_extremes_over_all_codes(path, seed, monkeypatch):
    monkeypatch.setattr(heuristics, "CODE_BATCH_RANGE", (64, 64))
    model, region, inputs = random_network(seed)
    network, truth = relucid.load_network(model), both_runs(model, inputs)
    lead, least = (truth[:, 0] - truth[:, 1]).max(), truth[:, 0].min()
    for false, true in ((Y[0] - Y[1] >= lead, Y[0] - Y[1] >= lead + 1e-3), (Y[0] <= least, Y[0] <= least - 1e-3)):
        certified(path, network, region & true, engine=("auto", "branch")[seed // 2])
        assert checked(path, network, region & true, RUN)
        assert not checked(path, network, region & false, RUN)
        assert not checked(path, network, region & false, bounded(RUN), forms=())
    certified(path, network, region & (Y[0] <= least), "sat")


@pytest.mark.parametrize("engine", ["bisect", "branch"])
def test_a_search_with_tables_and_no_mutation_of_it(path, engine, monkeypatch):
    monkeypatch.setattr(heuristics, "CODE_BATCH_RANGE", (16, 16))
    model, inputs = between_quantizers("HardSwish"), np.array(list(itertools.product(range(-8, 9), repeat=2))) * 0.1
    network, highest = relucid.load_network(model), both_runs(model, inputs)[:, 0].max()
    region = box([-0.8, -0.8], 0.8)
    _, kinds = certified(path, network, region & (Y[0] >= highest + 0.01), engine=engine, arithmetic="as-written")
    assert Kind.WHOLE in kinds or Kind.COVER in kinds
    assert TABLES in read_certificate(path).parts[0].choices
    false = region & (Y[0] >= outputs(model, inputs, as_written=True)[:, 0].max())
    assert_no_mutation_proves(path, network, false, np.random.default_rng(0), count=10)


@pytest.mark.parametrize("activation", ["Tanh", "LeakyRelu"])
def test_a_table_holds_what_onnxruntime_gives_for_each_code(activation):
    model = chain([1, 1], *rounded(0.04, 3), node(activation), *rounded(1 / 64, -10))
    own = claim(model, box(-6, 6) & (Y[0] >= 9), "as-written", **{TABLES: ()})
    (table,) = filter(None, (each.op.as_lookup for each in own.graph.nodes))
    truth = 64 * outputs(model, np.arange(-131, 125)[:, None] * 0.04, as_written=True)[:, 0]
    assert ((table.lows <= truth) & (truth <= table.highs)).all() and (table.lows == table.highs).mean() > 0.9


@pytest.mark.parametrize(("low", "high", "least"), [(0.4, 0.5, 1), (2.4, 2.5, 3)])
def test_an_end_at_a_tie_goes_to_even(path, low, high, least):
    network, total = relucid.load_network(chain([1, 40], *rounded(1))), sum(Y[i] for i in range(40))
    assert Kind.TIES in certified(path, network, box([low] * 40, high) & (total >= 40 * least - 0.5))[1]
    odd = box([low + 1] * 40, high + 1) & (total >= 40 * (least + 1) - 0.5)
    assert not checked(path, network, odd, ties(bounded(ProofStep()), *range(40)))


def test_a_strict_bound_leaves_out_the_step_behind_its_tie(path):
    network = relucid.load_network(chain([1, 1], *rounded(1)))
    for near, far, unwanted in ((X[0] > 0.5, X[0] <= 3, Y[0] <= 0.5), (X[0] < 1.5, X[0] >= -3, Y[0] >= 1.5)):
        assert Kind.TIES in certified(path, network, near & far & unwanted)[1]
    for near in (X[0] >= 0.5, X[0] > Fraction(1, 2) - Fraction(1, 10**30), (X[0] > 0) & (X[0] >= 0.5)):
        assert not checked(path, network, near & (X[0] <= 3) & (Y[0] <= 0.5), ties(bounded(ProofStep()), 0))


def test_weights_that_onnxruntime_multiplies_by_rounded_activations(path):
    weights = node("DequantizeLinear", np.ones((40, 1), np.int8), np.float32(0.5), source=None, name="W")
    model = chain([1, 40], weights, node("MatMul", "W", source="X"), opset=21)
    model.ir_version = 10
    # Zeros are not rounded, so the one other input errs by half a step at most.
    region = box([0] * 40, [1, *[0] * 39])
    assert certified(path, model, region & (Y[0] >= 0.51), arithmetic=None)[0].arithmetic == "quantized"
    assert not checked(path, relucid.load_network(model), region & (Y[0] >= 0.5), bounded(ProofStep()))


def test_each_arithmetic_counts_at_a_tie(path):
    """Where float32 rounds a quotient to a tie, the runtime and the reals give different codes."""
    scale = np.float32(0.1)
    model, seen = chain([1, 1], *rounded(scale)), set()
    network = relucid.load_network(model)
    for end in (np.arange(2, 14, dtype=np.float32) + np.float32(0.5)) * scale:
        over_reals, in_runtime = round(Fraction(float(end)) / Fraction(float(scale))), outputs(model, [[end]]) / scale
        seen.add(np.sign(over_reals - round(in_runtime.item())))
        most = max(over_reals, round(in_runtime.item()))
        for step in (RUN, ties(bounded(ProofStep()), 0)):
            assert not checked(path, network, box(0, float(end)) & (Y[0] >= (most - 0.5) * 0.1), step)
        assert checked(path, network, box(0, float(end)) & (Y[0] >= (most + 0.5) * 0.1), RUN)
    assert seen == {-1, 0, 1}


def test_codes_are_run_only_where_nothing_else_reads_the_inputs(path):
    quantized = node("Identity", name="x"), *rounded(1)
    hidden = [
        (chain([1, 1], *quantized, node("Sub", "x")), Y[0] >= 0.3),
        (chain([1, 1], *quantized), Y[0] - X[0] >= 0.3),
        (chain([1, 1], dense([[1], [-1]]), RELU, *rounded(1)), Y[1] >= 1),
    ]
    for (model, unwanted), step in itertools.product(hidden, (RUN, ties(RUN, 0))):
        assert "a step" in checked(path, relucid.load_network(model), box(-2, 2) & unwanted, step).reason
    scaled = relucid.load_network(chain([1, 1], node("Mul", 3.0), *rounded(1)))
    assert "own quantizer" in checked(path, scaled, box(0, 1) & (Y[0] >= 9), ties(RUN, 0)).reason


def test_a_box_of_too_many_codes_is_not_run(path):
    network = relucid.load_network(chain([1, 40], *rounded(1)))
    assert not checked(path, network, box([0] * 40, 9) & (sum(Y[i] for i in range(40)) >= 360), RUN)
    assert not checked(path, network, Y[0] >= 9, RUN)


def test_both_executions_need_a_proof(path):
    """onnxruntime rounds this bias, so it gives 2 where the graph as written gives 1.625."""
    weights = node("DequantizeLinear", np.ones((1, 1), np.int8), np.float32(1), np.int8(0), source=None, name="W")
    quantize, dequantize = rounded(1, 0, np.uint8)
    dequantize.name = "x"
    steps = quantize, dequantize, weights, node("Gemm", "W", np.array([0.6]), source="x"), *rounded(0.125, 0, np.uint8)
    network, point = relucid.load_network(chain([1, 1], *steps)), box([1], 1)
    certified(path, network, point & (Y[0] >= 1.7) & (Y[0] <= 1.9))
    for unwanted, replays in ((Y[0] >= 2, "fused"), (Y[0] <= 1.7, "as written")):
        assert certified(path, network, point & unwanted, "sat")[0].witness.replays == (replays,)
        for step in (RUN, bounded(ProofStep()), ProofStep(Kind.UNSATURATED)):
            assert not checked(path, network, point & unwanted, step)
    certified(path, network, point & (Y[0] >= 2), arithmetic="as-written")
    for asked in (None, "float32"):
        assert "made for as-written" in relucid.check(path, network, point & (Y[0] >= 2), arithmetic=asked).reason


def test_kernels_that_saturate_are_those_of_this_processor(path):
    network, dim, proof = relucid.load_network(bright_pair("initializer")), box([0] * 4, 0.1), bounded(ProofStep())
    _, kinds = certified(path, network, dim & (Y[0] >= 0.5))
    assert (Kind.UNSATURATED in kinds) == kernels_saturate()
    # This is true with exact sums, so it has a proof on a processor with VNNI.
    unwanted = BRIGHT & (Y[0] <= 1.5)
    assert bool(checked(path, network, unwanted, proof)) != kernels_saturate()
    assert not checked(path, network, unwanted, ProofStep(Kind.UNSATURATED), proof)
    assert not checked(path, network, dim & (Y[0] >= 0.1), ProofStep(Kind.UNSATURATED))


@pytest.mark.parametrize("shift", [-3, 0, 3])
@pytest.mark.parametrize("choices", [{}, {SPANS: ()}], ids=["plain", SPANS])
def test_a_dynamic_quantizers_planes_hold_what_onnxruntime_gives(shift, choices):
    model, random = chain([1, 24], *DYNAMIC), np.random.default_rng(0)
    network = relucid.load_network(model)
    for scale, width in itertools.product((1e-33, 1, 1e6), (0, 1e-4, 1e-2, 1)):
        low = scale * (random.normal(size=24) * (random.random(24) < 0.8) + shift)
        points = np.float32(low + scale * width * random.normal(0.5, 1, (40, 24)).clip(0, 1)).astype(float)
        own = claim(
            network, box(points.min(axis=0), points.max(axis=0)) & (sum(Y[i] for i in range(24)) <= 1e30), **choices
        )
        (quantizer,) = (each.id for each in own.graph.nodes if each.op.as_coupled)
        with np.errstate(all="ignore"):
            enclosure = Enclosure.of_all_nodes(own, whole_query(own), gamma_of(own))
        truth, (least, most) = outputs(model, points), enclosure.ends(quantizer)
        assert ((least <= truth) & (truth <= most)).all()
        a = np.vstack([np.eye(24), -np.eye(24)])
        slopes, constants = enclosure.pull({quantizer: a}, np.zeros(48, np.intp))
        assert (points @ slopes.T + constants <= truth @ a.T).all()
        for sign, share in itertools.product((1, -1), (-1, 0, 0.4, 1, 2.5, np.nan)):
            for row in sign * np.eye(24)[:, None]:
                stated = np.full((1, own.slot_count), np.nan)
                stated[:, own.arguments[quantizer]] = np.where(row, share * row, 0)
                slopes, constants = enclosure.pull({quantizer: row}, np.zeros(1, np.intp), stated)
                assert (points @ slopes.T + constants <= truth @ row.T).all()


def test_tuned_slopes_through_a_dynamic_quantizer(path):
    model, region, least = mixed_slopes_case()
    certified(path, model, region & (Y[0] <= least - 0.05), engine="branch", arithmetic="as-written")
    assert_no_mutation_proves(path, model, region & (Y[0] <= least + 0.01), np.random.default_rng(0))
    assert not checked(path, relucid.load_network(model), region & (Y[0] <= least - 0.05), bounded(ProofStep()))


@pytest.mark.parametrize("inputs", [2, 40])
def test_a_margin_below_half_a_dynamic_step(path, inputs):
    """Input 0 sets the step to 1, so the others, from 7.1 to 7.4, round to 7."""
    network = relucid.load_network(chain([1, inputs], RELU, *DYNAMIC, dense([np.arange(inputs) > 0])))
    region, total = box([255, *[7.1] * (inputs - 1)], [255, *[7.4] * (inputs - 1)]), 7.0 * (inputs - 1)
    certified(path, network, region & (Y[0] >= total * 1.05))
    assert not checked(path, network, region & (Y[0] <= total), bounded(ProofStep()))
    unwanted = region & (Y[0] >= total)
    certified(path, network, unwanted, "sat", attack=True)
    assert "only in onnxruntime" in forge(path, network, unwanted, witness_type="real").reason


@pytest.mark.parametrize("seed", range(2))
def test_a_float_network_beside_its_quantized_copy(path, seed):
    """The truth is onnxruntime's near the corners of every cell. A step of 1/128 saturates within the box."""
    step, (low, high) = (0.03, 1 / 128)[seed], ((0.3, 0.6), (0.93, 1))[seed]
    models = with_quantized_copy(seed, 2, 6, step)
    marks = np.unique(np.clip(np.add.outer(np.arange(-1, 130), [-0.4999, 0.4999]) * step, low, high))
    points = np.array(list(itertools.product(marks, repeat=2)))
    most = np.subtract(*(outputs(model, points)[:, 0] for model in models)).max()
    pair, square = paired(*map(relucid.load_network, models)), box([low, low], high)
    false, true = (square & (Y[0] - Y[2] >= most + room) for room in (-1e-6, 1e-3))
    assert Kind.CELLS in certified(path, pair, true)[1]
    assert_no_mutation_proves(path, pair, false, np.random.default_rng(0), count=10)
    own = claim(pair, false)
    first = own.spans[next(each.id for each in own.graph.nodes if each.op.as_quantizer)].start
    run = bounded(ProofStep(Kind.CELLS, first, (ProofStep(),), 1e9))
    assert not checked(path, pair, false, run)
    assert "single inputs" in checked(path, pair, false, ProofStep(Kind.CELLS, first + 1, (run,))).reason


@pytest.mark.parametrize("name", ["tables", "ties", "dynamic"])
def test_a_stored_certificate_holds_for_its_own_query_alone(name, path):
    folder, check = STORED / name, partial(relucid.check, arithmetic="as-written")
    for verdict in ("sat", "unsat"):
        result = check(folder / f"{verdict}.cert.gz", folder / "f.onnx", folder / f"{verdict}.vnnlib")
        assert result and (result.verdict, result.arithmetic) == (verdict, "as-written"), result.reason
    proof, witness = (read_certificate(folder / f"{verdict}.cert.gz") for verdict in ("unsat", "sat"))
    path.write_bytes(as_bytes(replace(proof, parts=(replace(proof.parts[0], query=witness.parts[0].query),))))
    assert "does not rule out" in check(path, folder / "f.onnx", folder / "sat.vnnlib").reason


def test_a_stored_certificate_of_cells_holds():
    file, *models = (STORED / "cells" / name for name in ("unsat.cert.gz", "f.onnx", "g.onnx"))
    assert Kind.CELLS in read_certificate(file).parts[0].proof.steps["kind"]
    assert relucid.check(file, relucid.compare, *models, box([0, 0], 0.5), 0.0285, arithmetic="as-written")


def test_a_stored_certificate_holds_by_its_slopes_through_a_dynamic_quantizer(path):
    file, model, true, false = (
        OF_VERSION_4 / "dynamic" / name for name in ("unsat.cert", "f.onnx", "unsat.vnnlib", "sat.vnnlib")
    )
    assert relucid.check(file, model, true, arithmetic="as-written")
    path.write_bytes(file.read_bytes())
    assert "does not rule out" in forge(path, model, relucid.load_property(false), "as-written").reason

    query, proof = relucid.load_property(true), read_certificate(file).parts[0].proof
    are_slopes = proof.slots >= claim(model, query, "as-written").element_count
    flat = replace(proof, values=np.where(are_slopes, 0, proof.values))
    assert "does not rule out" in forge(path, model, query, "as-written", proof=flat).reason


def test_a_stored_certificate_holds_by_the_scores_behind_a_quantized_softmax(monkeypatch):
    file, model = (OF_VERSION_4 / "scores" / name for name in ("unsat.cert", "f.onnx"))
    options = {"label": 3, "value_range": (-9, 9), "arithmetic": "as-written"}
    assert SCORES in read_certificate(file).parts[0].choices
    assert relucid.check(file, relucid.robust, model, np.float32([[1, 1]]), 0.9, **options)

    # With the hash out of the way, only the proof can give away a radius at which another class wins.
    assert relucid.robust(model, np.float32([[1, 1]]), 1, threads=1, **options).verdict == "sat"
    monkeypatch.setattr(Claim, "query_hash", lambda _: read_certificate(file).parts[0].query)
    assert "does not rule out" in relucid.check(file, relucid.robust, model, np.float32([[1, 1]]), 1, **options).reason
