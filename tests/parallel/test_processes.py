"""Worker processes suit any caller, lose only their own work, and leave nothing running."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import EXAMPLES, posix_only
from models import RELU, chain, dense, perceptron
from search.test_quantized import rounded

import relucid
from relucid import Y, box
from relucid.api import options
from relucid.api.options import Options
from relucid.api.workers import Workers
from relucid.core.budget import Budget
from relucid.core.errors import OutOfTime
from relucid.parallel import helpers, items, pool
from relucid.parallel.helpers import SharedArgument
from relucid.parallel.pool import ProcessPool


@pytest.fixture(autouse=True)
def two_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "available_cores", lambda: 2)
    monkeypatch.chdir(tmp_path)


def until(condition, seconds=50):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children(parent=None):
    """Without the two idle resource trackers, of which Python and loky keep one each until the program ends."""
    found = set()
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(child.cmdline()):
                found.add(child)
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def leaving_nothing():
    threads, processes = set(threading.enumerate()), children()
    yield
    assert children() <= processes
    until(lambda: set(threading.enumerate()) <= threads, seconds=5)  # one may be inside a call of a kernel
    before = time.process_time()
    time.sleep(0.15)
    assert time.process_time() - before < 0.03


def hard_query():
    return relucid.load_network(perceptron(3, 20, *[48] * 8, 1)), box([-1] * 20, 1) & (Y[0] >= 30)


def test_a_death_fails_only_its_own_call_and_the_process_is_replaced():
    def wait_for(path):
        while not path.exists():
            time.sleep(0.01)
        return "done"

    with leaving_nothing(), ProcessPool(2, int) as processes:
        slow = processes.submit(wait_for, Path("go"))
        assert isinstance(processes.submit(os._exit, 1).exception(), BrokenExecutor)
        assert isinstance(processes.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        Path("go").touch()
        assert slow.result() == "done" and processes.size() == 2


def test_a_shared_argument_is_sent_once_and_abandoned_calls_stop():
    def count(shared):
        shared.contents.append(None)
        return len(shared.contents)

    with ProcessPool(1, int) as processes:
        shared = SharedArgument([])
        assert [processes.submit(count, shared).result() for _ in range(3)] == [1, 2, 3]
        running, queued = processes.submit(time.sleep, 99), processes.submit(Path("ran").touch)
        until(running.running)
        processes.abandon_calls()
        assert isinstance(running.exception(), BrokenExecutor) and queued.cancelled()
        assert processes.submit(count, shared).result() == 1 and not Path("ran").exists()


def test_a_file_in_the_working_folder_hides_none_of_pythons_modules():
    with ProcessPool(1, int) as processes:
        processes.submit(int).result()
        Path("queue.py").write_text("raise SystemExit(1)")
        processes.grow_to(2)
        until(lambda: processes.size() == 2 or processes._given_up)
        assert processes.size() == 2


def process_ids(count, seconds, **more):
    def process_id(_, options):
        time.sleep(seconds)
        return os.getpid()

    with Workers(process_id, None, Options(engine="planet"), **more) as own, own.outputs(range(count)) as outputs:
        yield from outputs


def test_a_short_job_waits_for_no_process():
    assert set(process_ids(3, 0)) == {os.getpid()}


def test_in_a_long_job_the_caller_is_relieved(monkeypatch):
    monkeypatch.setattr(items, "_STAND_IN_SECONDS", 0)
    seen = []
    with leaving_nothing():
        for each in process_ids(1000, 0.05):
            seen.append(each)
            if len(set(seen)) == 3:
                break
    second_worker = len(seen) - 1
    assert seen[0] == os.getpid() and len(set(seen)) == 3 and os.getpid() not in seen[second_worker - 1 :]


def test_the_caller_does_the_work_if_no_process_can_start(monkeypatch):
    def refuse(_):
        raise OSError("no more processes")

    monkeypatch.setattr(pool.LokyProcess, "start", refuse)
    assert list(process_ids(3, 0, suits_caller=False)) == [os.getpid()] * 3


@pytest.mark.parametrize("model", [perceptron(0, 4, 8, 3), chain([1, 4], *rounded(0.1), dense(np.eye(3, 4)), RELU)])
def test_a_loaded_network_reaches_the_workers(model, monkeypatch):
    def verdicts(**options):
        inputs = np.random.default_rng(0).random((4, 4))
        report = relucid.robust_dataset(relucid.load_network(model), inputs, 0.1, engine="branch", **options)
        return [each.result.verdict for each in report.samples]

    alone = verdicts(threads=1)
    monkeypatch.setattr(items.PoolWithCaller, "submit", lambda self, *call: self._pool.submit(*call))
    assert verdicts() == alone and set(alone) <= {"sat", "unsat"}


@pytest.mark.parametrize("kills_the_first", [False, True])
def test_processes_take_parts_of_a_search(kills_the_first, monkeypatch):
    """Small batches, and waiting for the helper, make sure that it gets a share of so easy a query."""
    model, futures, submit, size = perceptron(1, 4, 16, 14, 2), [], ProcessPool.submit, ProcessPool.size
    bracket = relucid.reach(model, 0, value_range=(-1, 1), engine="bisect", tolerance=1e-4, threads=1)

    def noted(self, *call):
        futures.append(submit(self, os._exit, 1) if kills_the_first and not futures else submit(self, *call))
        return futures[-1]

    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    monkeypatch.setattr("relucid.bounding.device.Device.batch_size", lambda *_: 8)
    monkeypatch.setattr(ProcessPool, "submit", noted)
    monkeypatch.setattr(ProcessPool, "size", lambda self: until(lambda: size(self)) or 1)
    query = box([-1] * 4, 1) & (Y[0] - Y[1] >= bracket.upper + 1e-3)
    with leaving_nothing():
        assert relucid.verify(model, query, engine="branch", attack=False).verdict == "unsat"
    assert isinstance(futures[0].exception(), BrokenExecutor) == kills_the_first
    assert any(future.exception() is None for future in futures)


@pytest.mark.parametrize("engine", ["auto", "bisect", "planet", "star", "milp"])
def test_nothing_computes_after_a_time_out(engine, monkeypatch):
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    network, query = hard_query()
    relucid.verify(perceptron(0, 2, 4, 1), box([0, 0], 1) & (Y[0] >= 0), engine=engine, attack=False, threads=1)
    with leaving_nothing():
        assert relucid.verify(network, query, engine=engine, attack=False, timeout=1).verdict == "timed-out"


def test_a_loop_that_never_looks_at_the_clock_is_stopped_and_cleans_up():
    def endless():
        try:
            while True:
                pass
        finally:
            time.sleep(0.05)
            Path("cleaned up").touch()

    with leaving_nothing(), pytest.raises(OutOfTime):
        Budget(0.05).enforce(endless)
    assert Path("cleaned up").exists()


def test_an_import_is_not_broken_off(monkeypatch):
    def import_then_loop():
        import slow_to_import

        while slow_to_import.IS_WHOLE:
            pass

    Path("slow_to_import.py").write_text("import time\nfor _ in range(50): time.sleep(0.01)\nIS_WHOLE = True")
    monkeypatch.syspath_prepend(".")
    with leaving_nothing():
        with pytest.raises(OutOfTime):
            Budget(0).enforce(import_then_loop)
        until(lambda: hasattr(sys.modules["slow_to_import"], "IS_WHOLE"))


def test_cutting_a_budget_short_ends_its_parts_but_not_the_whole():
    whole = Budget(99)
    first, second = whole.part(), whole.part().part(50)
    first.shorten(0)
    assert first.remaining <= 0 < second.remaining <= 50 < whole.remaining
    whole.shorten(0)
    assert second.remaining <= 0


@posix_only
@pytest.mark.parametrize("is_data_set", [False, True])
def test_nothing_computes_after_ctrl_c(is_data_set, monkeypatch, heeds_ctrl_c):
    monkeypatch.setattr(helpers, "_SOLO_SECONDS", 0)
    network, query = hard_query()
    classifier = perceptron(3, 20, *[48] * 8, 2)

    def press():
        until(multiprocessing.active_children)
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with leaving_nothing(), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press).start()
        if is_data_set:
            relucid.robust_dataset(classifier, np.full((4, 20), 0.5), 0.4, attack=False, engine="planet")
        else:
            relucid.verify(network, query, attack=False)


@posix_only
def test_ctrl_c_in_a_terminal_gets_no_traceback_from_a_process_that_is_starting(heeds_ctrl_c):
    script = (
        "import time; from relucid.parallel.pool import ProcessPool\n"
        "try:\n"
        "    with ProcessPool(2, int): time.sleep(99)\n"
        "except KeyboardInterrupt: time.sleep(0.2)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, start_new_session=True) as caller:
        until(lambda: len(children(caller.pid)) == 2)
        time.sleep(0.03)
        os.killpg(caller.pid, signal.SIGINT)
        assert (caller.stderr.read(), caller.wait()) == (b"", 0)


def test_workers_end_with_a_caller_that_is_killed():
    script = (
        "import time; from relucid.parallel.pool import ProcessPool\n"
        "pool = ProcessPool(1, int); pool.submit(int).result(); pool.submit(time.sleep, 99)\n"
        "print(flush=True); time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        descendants = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert descendants
    until(lambda: all(map(is_gone, descendants)))


# It has no guard, and it makes the workers take every row.
CALLER = f"""
import os, relucid, relucid.api.batch, relucid.api.options
print("begun")
if os.name == "posix": os.register_at_fork(before=lambda: print("forked"))
relucid.api.options.available_cores = lambda: 2
relucid.api.batch._SMALL_FILE_BYTES = 0
relucid.api.batch.decision = None
rows = relucid.batch({str(EXAMPLES / "instances.csv")!r}, engine="planet", on_row=lambda row, _: print(row.verdict))
"""
# As in a notebook: `__main__` has no file, an event loop runs, output is captured, and other threads run.
NOTEBOOK = f"""
import asyncio, contextlib, io, threading
holder = threading.Thread(target=threading.Event().wait, daemon=True)
holder.start()
async def cell():
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        exec({CALLER!r}, {{"__name__": "__main__"}})
    print(output.getvalue(), end="")
asyncio.run(cell())
"""


@pytest.mark.parametrize("arguments", [["script.py"], ["-c", NOTEBOOK]], ids=["script", "notebook"])
def test_any_caller_gets_workers_and_is_neither_forked_nor_run_again(arguments):
    Path("script.py").write_text(CALLER)
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["begun", "unsat", "sat"], "")


def test_workers_may_use_the_device_that_the_caller_has_used(monkeypatch):
    """CUDA, where there is a GPU. Neither that nor PyTorch's own threads survive a fork."""
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "torch"
    ones = torch.ones(300, 300, device="cuda" if device == "cuda" else "cpu")
    assert (ones @ ones).min() == 300
    monkeypatch.setattr("relucid.api.batch._SMALL_FILE_BYTES", 0)
    rows = relucid.batch(EXAMPLES / "instances.csv", device=device, engine="branch", attack=False)
    assert [row.verdict for row in rows] == ["unsat", "sat"]


def test_only_a_caller_that_loads_the_kernel_on_purpose_counts_on_it():
    def is_ready(_, options):
        return options.basis(None, Budget())[1].is_kernel_ready

    assert not is_ready(None, Options())  # though this process has loaded it
    for needs_bisection in (False, True):
        with Workers(is_ready, None, Options(), needs_bisection) as own, own.outputs([0]) as outputs:
            assert list(outputs) == [needs_bisection]
