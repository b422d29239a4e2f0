import compileall
import os
from functools import partial
from pathlib import Path

import pytest

import relucid
from relucid.core.options import ENGINES

# The test processes inherit this. They fill the cores already, and idle BLAS threads would spin on them.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")


def pytest_configure(config):
    """Where Python is told to keep no bytecode, each process that a test starts would compile the package."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(relucid.__file__).parent, quiet=2)


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    relucid.warmup()


@pytest.fixture(
    params=[*((engine, False) for engine in ENGINES), ("auto", True)], ids=lambda pair: f"{pair[0]}-{pair[1]}"
)
def solve(request):
    """`relucid.verify` on each engine with the attack off, since a good attack hides an unsound proof; then on.

    It is over the reals unless a test says otherwise, so that a margin of zero has an answer.
    """
    engine, attack = request.param
    return partial(relucid.verify, engine=engine, attack=attack, timeout=60, arithmetic="real")
