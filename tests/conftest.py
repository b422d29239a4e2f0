import compileall
import gc
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import relucid
from relucid.core.options import ENGINES

# The test processes inherit this. They fill the cores already, and idle BLAS threads would spin on them.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

# The bisection kernel takes about as long to compile as all the others together.
_KERNEL_LOADERS = (
    "from relucid.kernels import explorer; explorer.load_kernel(int)",
    "from relucid.bounding import dual, patches; patches.load_kernels(int); dual.load_kernels()"
    "; from relucid.kernels import annealing, shallow; annealing.load_kernel(); shallow.load_kernel()"
    "; from relucid.checker import compiled; compiled.load_loops()",
)
_COMPILERS = pytest.StashKey[list[subprocess.Popen]]()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the first GPU whatever would run on PyTorch's CPU")


def pytest_configure(config):
    gc.set_threshold(100_000)  # as in the command: imports and graphs make many objects and little garbage
    # Where Python is told to keep no bytecode, each process that a test starts would compile the package.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(relucid.__file__).parent, quiet=2)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Each kernel is compiled once, while the workers collect the tests, and not by every worker afterwards."""
    config.stash[_COMPILERS] = [subprocess.Popen([sys.executable, "-c", line]) for line in _KERNEL_LOADERS]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node):
    for compiler in node.config.stash[_COMPILERS]:
        compiler.wait()


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    relucid.warmup()
    gc.freeze()  # or each full collection would walk PyTorch, Numba and every collected test


@pytest.fixture(scope="session", autouse=True)
def no_work_for_speed_alone():
    """Unless its test asks, a search starts no helper process, and no second engine races it on a tiny network.

    So what a search counts does not depend on the machine's speed. A study repeats a query only briefly.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("relucid.parallel.helpers._SOLO_SECONDS", float("inf"))
        patch.setattr("relucid.search.heuristics.TINY_PRODUCTS", 0)
        patch.setattr("relucid.api.trials._SHORT_SECONDS", 0.02)
        yield


@pytest.fixture(scope="session", autouse=True)
def tensors_on_the_gpu(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("gpu"):
            from relucid.bounding.device import TorchDevice

            construct = TorchDevice.__init__
            patch.setattr(TorchDevice, "__init__", lambda self, name: construct(self, name.replace("cpu", "cuda")))
        yield


@pytest.fixture
def no_attained_ranges(monkeypatch):
    """The attack of `bounds` has no part in the bounds, and takes longer than they do."""
    monkeypatch.setattr("relucid.search.output_ranges.Setting.attack", lambda *_: None)


@pytest.fixture
def cpu_clock(monkeypatch):
    """Time limits count this process's CPU time, so a busy machine gets as much done within them as an idle one."""
    monkeypatch.setattr("relucid.core.budget.time", SimpleNamespace(monotonic=time.process_time))


@pytest.fixture
def heeds_ctrl_c():
    """A shell starts a background job with SIGINT ignored, which this process and its children would inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def no_grace(monkeypatch):
    """For a query that has no better answer than the first, which a search would go on looking for."""
    monkeypatch.setattr("relucid.search.heuristics.GRACE_SECONDS", 0.05)


@pytest.fixture
def few_samples(monkeypatch):
    """A reduction without data runs both networks on samples of the region, which takes longer than all the rest."""
    monkeypatch.setattr("relucid.reduction.data._SAMPLED", (2**13, 500))


@pytest.fixture
def few_pieces(monkeypatch):
    """`exact` bounds hundreds of pieces of the box, which takes seconds on curves. A few go the same way."""
    monkeypatch.setattr("relucid.reduction.exact._MOST_PIECES", 8)


@pytest.fixture(
    params=[*((engine, False) for engine in ENGINES), ("auto", True)], ids=lambda pair: f"{pair[0]}-{pair[1]}"
)
def solve(request):
    """`relucid.verify` on each engine with the attack off, since a good attack hides an unsound proof; then on.

    It is over the reals unless a test says otherwise, so that a margin of zero has an answer.
    """
    engine, attack = request.param
    return partial(relucid.verify, engine=engine, attack=attack, timeout=60, arithmetic="real")
