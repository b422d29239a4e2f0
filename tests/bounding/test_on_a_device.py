"""What the batches need on a GPU, tried on PyTorch's CPU."""

import os
from fractions import Fraction

import numpy as np
import pytest
from models import RELU, chain, dense, node

import relucid
from relucid import Y, box
from relucid.api import options, workers
from relucid.bounding.device import Device, TorchDevice
from relucid.bounding.dual import FROM_PARENT, Dual
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import back_substitute
from relucid.core.budget import Budget
from relucid.search import heuristics
from relucid.spec.ball import Ball

torch = pytest.importorskip("torch")
pytest.importorskip("array_api_compat.torch")


def model():
    random = np.random.default_rng(0)
    return chain(
        [1, 1, 4, 4],
        node("Conv", random.normal(0, 0.5, (3, 1, 3, 3)), random.normal(0, 0.2, 3), pads=[1] * 4),
        RELU,
        node("MaxPool", kernel_shape=[2, 2]),
        node("Conv", random.normal(0, 0.3, (3, 3, 2, 2))),
        node("Tanh"),
        node("AveragePool", kernel_shape=[2, 1]),
        node("Flatten"),
        dense(random.normal(size=(2, 6))),
    )


def split_roots(device, order=None):
    network = relucid.load_network(model())
    graph = network.measuring(network.variables["Y"], np.arange(2), np.ones(2))
    ball = order and Ball(np.zeros(16), Fraction(1, 2), order)
    folded = FoldedNetwork.of(back_substitute(graph, (np.full(16, -0.3), np.full(16, 0.2)), ball, Budget()), Budget())
    dual = Dual(folded, folded.reading(graph.last, np.arange(2)), device, optimises_weights=True)
    roots = dual.roots(np.array([[1, 0], [0, 1], [0.5, 0.5]]), np.full(3, -np.inf))
    return dual, dual.split(dual.improve(roots, FROM_PARENT, np.inf, Budget()).subproblems)


@pytest.mark.parametrize("order", [None, 1, 2])
def test_nothing_is_copied_within_the_loop(order):
    from devices import LikeAGpu

    (dual, batch), copies = split_roots(TorchDevice("cpu"), order), []
    for steps in (2, 4):
        with LikeAGpu() as gpu:
            found = dual.improve(batch, FROM_PARENT._replace(steps=steps), 1e3, Budget())
        copies.append((gpu.uploads, gpu.downloads))
    assert copies[0] == copies[1]
    on_host = split_roots(Device(), order)[0].improve(batch, FROM_PARENT._replace(steps=4), 1e3, Budget())
    assert np.allclose(found.proved, on_host.proved, atol=1e-3)


def limit_columns(monkeypatch, most, error):
    """Returns the list of the widths that are tried."""
    pull, widths = Dual._pull, []

    def limited(self, weights, *others):
        widths.append(weights.shape[1])
        if weights.shape[1] > most:
            raise error("out of memory")
        return pull(self, weights, *others)

    monkeypatch.setattr(Dual, "_pull", limited)
    return widths


@pytest.mark.parametrize("is_torch", [False, True])
def test_running_out_of_memory_halves_the_batch(is_torch, monkeypatch):
    dual, batch = split_roots(TorchDevice("cpu") if is_torch else Device())
    whole = dual.improve(batch, FROM_PARENT, np.inf, Budget())
    widths = limit_columns(monkeypatch, 2, torch.cuda.OutOfMemoryError if is_torch else MemoryError)
    halved = dual.improve(batch, FROM_PARENT, np.inf, Budget())
    assert widths[:3] == [6, 3, 2] and max(widths[2:]) == dual.batch_size(2**30) == 2
    assert np.allclose(halved.proved, whole.proved, atol=1e-4) and np.allclose(halved.point, whole.point, atol=1e-4)
    assert np.array_equal(halved.subproblems.states, batch.states)
    for number, pull in whole.pulls.items():
        assert np.allclose(halved.pulls[number].on_arguments, torch.as_tensor(pull.on_arguments).cpu(), atol=1e-3)


@pytest.mark.parametrize(("most", "verdict"), [(3, "unsat"), (0, "unknown")])
def test_a_search_goes_on_while_one_subproblem_fits(most, verdict, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    network = chain([1, 3], dense(random.normal(size=(8, 3))), RELU, dense(random.normal(size=(1, 8))))
    region = box([-1] * 3, 1)
    query = region & (Y[0] <= relucid.bounds(network, region, "exact").lower[0] - 0.01)
    monkeypatch.setattr(heuristics, "SMALL_LP_ENTRIES", 0)
    widths = limit_columns(monkeypatch, most, torch.cuda.OutOfMemoryError)
    result = relucid.verify(network, query, engine="branch", attack=False, device="torch", certificate=tmp_path / "c")
    assert result.verdict == verdict and max(widths) > most
    assert relucid.check(tmp_path / "c", network, query) if most else "memory" in result.reason


@pytest.mark.parametrize(
    ("device", "visible", "expected"),
    [("cuda", "5,3", {"5", "3"}), ("cuda", None, {"0", "1"}), ("cuda:1", "5,3", None)],
)
def test_each_gpu_gets_one_process(device, visible, expected, tmp_path, monkeypatch):
    def where(*_, **__):
        """A worker waits for the other, so that both get an item."""
        import time

        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 30
        while expected and len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(options, "available_cores", lambda: 8)
    monkeypatch.setattr(workers, "_run", where)  # the real one would look for its GPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    settings = options.Options(device=device, engine="planet")
    with workers.Workers(where, lambda _, error: error, settings) as crew, crew.outputs(range(6)) as outputs:
        places = set(outputs)
    if expected:
        assert len(places) == 2 and {gpu for _, gpu in places} == expected and os.getpid() not in dict(places)
    else:
        assert places == {(os.getpid(), visible)}
