"""A Dask cluster on loopback gives the same answers, whatever happens to its workers."""

import gzip
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import perceptron, run, unit_box, vnnlib

import relucid
from relucid import InputError, Y, box
from relucid.api.demonstration import BUNDLE
from relucid.bounding.device import Device
from relucid.core.budget import Budget
from relucid.parallel import helpers
from relucid.search import heuristics

distributed = pytest.importorskip("distributed")
from relucid.api import cluster as api  # noqa: E402
from relucid.parallel import cluster as module  # noqa: E402

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs signals")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """The workers have another working folder, so a relative path leads them nowhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(elsewhere := tmp_path_factory.mktemp("workers"))
        cluster = distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, preload=f"import os; os.chdir({str(elsewhere)!r})", **LOOPBACK
        )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def killing(client, monkeypatch):
    """The worker that takes a chosen call is killed while it has it. The list has the futures of all calls."""
    submit, futures = module.Cluster.submit, []

    def arrange(number):
        def patched(self, function, *arguments):
            is_fatal = len(futures) == number
            futures.append(
                submit(self, signal.raise_signal, signal.SIGKILL) if is_fatal else submit(self, function, *arguments)
            )
            return futures[-1]

        monkeypatch.setattr(module.Cluster, "submit", patched)
        return futures

    client.wait_for_workers(2)
    with api.connected(client) as cluster:
        until(lambda: cluster.size() == 2)
    return arrange


def test_a_batch_loses_no_row_with_a_worker(client, killing):
    model = perceptron(0, 3, 8, 1)
    highest = run(model, np.random.default_rng(0).random((200, 3))).max()
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for number in range(6):
        text = vnnlib(3, 1, *unit_box(3), f"(>= Y_0 {highest + (5 if number % 2 else -0.01)})")
        Path(f"{number}.vnnlib.gz").write_bytes(gzip.compress(text.encode()))
    Path("q.rlv").write_text("Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n")
    Path("bad.vnnlib").write_text("(assert")
    rows = [f"net.onnx,{number}.vnnlib.gz" for number in range(6)]
    Path("instances.csv").write_text("\n".join([*rows, ",q.rlv", "net.onnx,bad.vnnlib", "none.onnx,0.vnnlib.gz"]))
    futures = killing(2)
    there = relucid.batch("instances.csv", "out.csv", scheduler=client.scheduler.address)
    assert isinstance(futures[2].exception(), BrokenExecutor)
    assert [row.verdict for row in there] == ["sat", "unsat"] * 3 + ["sat", "error", "error"]
    assert [row.reason for row in there] == [row.reason for row in relucid.batch("instances.csv", threads=1)]
    assert len(Path("out.csv").read_text().splitlines()) == 10


@pytest.mark.parametrize("engine", ["branch", "bisect"])
def test_a_split_query_loses_no_part_with_a_worker(client, killing, monkeypatch, engine):
    """Small steps, and waiting for the workers, make sure that they get a share of so easy a query."""
    model, region = perceptron(1, 4, 16, 14, 2), box([-1] * 4, 1)
    bracket = relucid.reach(model, 0, value_range=(-1, 1), engine="bisect", tolerance=1e-4)
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    monkeypatch.setattr(heuristics, "LEAST_PATIENCE", 0.3)
    monkeypatch.setattr(heuristics, "SHORTEST_TURN", 1e-6)
    monkeypatch.setattr(heuristics, "LONGEST_TURN", 1e-6)
    monkeypatch.setattr(Device, "batch_size", lambda *_: 16)
    size, futures = module.Cluster.size, killing(0)
    monkeypatch.setattr(module.Cluster, "size", lambda self: until(lambda: size(self)) or size(self))
    options = {"engine": engine, "attack": False, "scheduler": client, "threads": 1, "timeout": 30}
    for limit, verdict in ((bracket.upper + 1e-3, "unsat"), (bracket.lower - 1e-3, "sat")):
        assert relucid.verify(model, region & (Y[0] - Y[1] >= limit), **options).verdict == verdict
    assert isinstance(futures[0].exception(), BrokenExecutor)
    assert any(future.exception() is None for future in futures)
    assert all(isinstance(future.exception(), BrokenExecutor | None) for future in futures)


@pytest.mark.parametrize("engine", ["branch", "bisect"])
def test_the_verdicts_stand_when_every_part_is_lost(monkeypatch, engine):
    class Losing:
        def submit(self, *_):
            lost.append(self)
            raise BrokenExecutor

    model, lost = perceptron(1, 4, 16, 14, 2), []
    bracket = relucid.reach(model, 0, value_range=(-1, 1), engine="bisect", tolerance=1e-4)
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    monkeypatch.setattr(heuristics, "LONGEST_TURN", 1e-6)
    monkeypatch.setattr(Device, "batch_size", lambda *_: 16)
    monkeypatch.setattr(api, "connected", lambda *_: nullcontext())
    monkeypatch.setattr(api, "hired", lambda _: nullcontext((Losing(), lambda: 2)))
    for limit, verdict in ((bracket.upper + 1e-3, "unsat"), (bracket.lower - 1e-4, "sat")):
        query = box([-1] * 4, 1) & (Y[0] - Y[1] >= limit)
        assert (
            relucid.verify(model, query, engine=engine, attack=False, scheduler="mock", threads=1, timeout=20).verdict
            == verdict
        )
    assert lost


def test_a_data_set_and_a_study(client):
    def verdicts(**options):
        loaded = relucid.load_network(BUNDLE / "lenet.onnx")
        report = relucid.robust_dataset(loaded, BUNDLE / "digits.npz", 0.002, limit=3, **options)
        return [(each.index, each.label, each.result.verdict, each.result.arithmetic) for each in report.samples]

    assert verdicts(scheduler=client) == verdicts(threads=1)
    plan = {"methods": ["prune-weights"], "amounts": [0.1], "deltas": [-50, 50], "timeout": 20}
    study = relucid.study(perceptron(0, 3, 8, 3), scheduler=client, **plan)
    assert [row.timing.verdict for row in study.rows if not row.topic.is_boundary] == ["sat", "unsat"] * 2


def test_a_file_travels_once_and_leaving_stops_and_frees_the_workers(client):
    def endless(budget):
        while True:
            budget.check()
            time.sleep(0.01)

    def tasks():
        return client.run(lambda dask_worker: [task.state for task in dask_worker.state.tasks.values()]).values()

    (path := Path("q.vnnlib")).write_text("first")
    with api.connected(client) as cluster:
        until(cluster.size)
        assert cluster.submit(Path.read_text, path).result() == "first"
        path.unlink()
        assert cluster.submit(Path.read_text, path).result() == "first"
        cluster.submit(endless, Budget())
        until(lambda: any("executing" in states for states in tasks()))
    until(lambda: not any(tasks()))


def test_workers_of_another_version_are_refused(client, monkeypatch):
    monkeypatch.setattr(relucid, "__version__", "0.0")
    with pytest.raises(InputError, match=r"cannot run relucid: it has relucid .*, not 0\.0"):
        relucid.robust_dataset(perceptron(0, 2, 2), [[0.5, 0.5]], 0.1, scheduler=client)


def test_with_no_workers_or_no_scheduler_a_query_goes_on_and_rows_do_not(monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_FOR_A_WORKER", 0.3)
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    model = perceptron(1, 4, 16, 14, 2)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as empty:
        address = empty.scheduler_address
        assert relucid.reach(model, 0, engine="branch", tolerance=0.01, scheduler=address).verdict == "converged"
        with pytest.raises(InputError, match="no worker"):
            relucid.robust_dataset(model, [[0.5] * 4], 0.1, scheduler=address)
        monkeypatch.setattr(module, "_SECONDS_FOR_A_WORKER", 60)
        with api.connected(address, 1) as cluster, pytest.raises(InputError, match="was lost"):
            empty.close()
            until(cluster.awaited_size)


@pytest.mark.parametrize(
    ("setup", "message"), [("", "cannot be reached"), ("sys.modules['distributed'] = None", "pip install distributed")]
)
def test_one_line_says_why_there_is_no_cluster(setup, message):
    Path("q.rlv").write_text("Input x\nAssert <= 0 1 x\nAssert >= 1 1 x\n")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        arguments = "verify", "q.rlv", "--timeout", "1", "--scheduler", f"127.0.0.1:{unanswered.getsockname()[1]}"
        script = f"import sys, relucid.cli\n{setup}\nrelucid.cli.main()"
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1) and message in done.stderr
