"""Timing queries on networks, each on one core. A trial holds all that it needs, so any process can run it."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Unpack

import onnx

from relucid.api.classifier import as_classifier
from relucid.api.loading import load_network, whole_contents
from relucid.api.noise import Defence, Noise, NoiseOptions
from relucid.api.options import Options, limited_threads
from relucid.api.verification import UNSTARTED
from relucid.api.workers import Workers, why_lost
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.core.result import Bracket, Result
from relucid.formats.onnx import exported, is_module
from relucid.formats.samples import Samples
from relucid.graph.network import Network
from relucid.studies.rows import Timing

_SHORT_SECONDS = 0.3  # a query is run again until its runs add up to this
_LEAST_SECONDS = 1e-6
_COUNTED_MEGABYTES = 1024
# The engines import these when they first need them, which would count against whichever query came first.
_LATE_IMPORTS = ("quantized.cells", "branch.lp_tree", "attack.polish", "planet", "star", "milp")


@dataclass(frozen=True, eq=False)
class Trial:
    """`ask` is a function such as `robust`, with all arguments filled in but the network and the search options."""

    model: Path | bytes
    ask: Callable[..., Result | Bracket]
    timeout: float
    most_runs: int = 1  # for a short timing; its median is taken

    def lost(self, error: BaseException) -> Timing:
        return Timing("unknown", self.timeout, 1, self.timeout, why_lost(error))


def portable(model: object) -> Path | bytes:
    model = exported(model) if is_module(model) else model
    if isinstance(model, onnx.ModelProto):
        return model.SerializeToString()
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the network must be a path, an ONNX model or a Module here, not {type(model).__name__}")
    return Path(model).absolute()


def contents_of(model: Path | bytes) -> bytes:
    return whole_contents(model) if isinstance(model, Path) else model


def model_name(model: Path | bytes) -> str:
    return model.name if isinstance(model, Path) else "a model in memory"


def limited_training(cores: int, trains: bool) -> AbstractContextManager[object]:
    """Keep training to so many cores. PyTorch is imported first, since only a loaded library can be limited."""
    if trains:
        importlib.import_module("torch")
    return limited_threads(cores)


def counted_robustness(
    network: Network, input: Floats, position: int, epsilon: float, limit: float, **options: Unpack[NoiseOptions]
) -> Result:
    """As `robust` for the class at this position, but the result's seconds are counted work, up to about `limit`."""
    from relucid.search.counted import CountedDecision

    noise, reading, settings = Noise.split(options)
    # The size of a batch depends on the memory, which must not follow what happens to be free.
    settings = replace(settings, memory=min(settings.memory or math.inf, _COUNTED_MEGABYTES))

    def prepare(budget: Budget) -> CountedDecision:
        asked = as_classifier(network, None, reading, settings, budget)
        defence = Defence.of(asked, noise.around(asked, reading), Samples(input[None], None), 0, position, None)
        return CountedDecision(defence.decision(asked, epsilon, settings, budget), limit)

    return settings.run_alone(prepare, UNSTARTED)


class _Timer:
    """Runs trials in one process. It keeps the last two networks, since the next trial is mostly on one of them."""

    def __init__(self) -> None:
        self._networks: dict[Path | bytes, Network] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_networks": {}}  # each worker loads its own

    def _network(self, model: Path | bytes) -> Network:
        networks = self._networks  # which another thread may replace
        if model not in networks:
            for name in _LATE_IMPORTS:
                importlib.import_module(f"relucid.search.{name}")
            loaded = load_network(model if isinstance(model, Path) else onnx.load_from_string(model))
            self._networks = networks = dict([*list(networks.items())[-1:], (model, loaded)])
        return networks[model]

    def __call__(self, trial: Trial, options: Options) -> Timing:
        own = vars(options) | {"timeout": trial.timeout, "threads": 1}

        def run() -> Result | Bracket:
            return trial.ask(self._network(trial.model), **own)

        try:
            first = run()
            times = [first.seconds]
            while first.verdict in ("sat", "unsat") and sum(times) < _SHORT_SECONDS and len(times) < trial.most_runs:
                times.append(run().seconds)
        except InputError as error:
            return Timing("error", 0.0, 0, trial.timeout, str(error))
        seconds = max(round(median(times), 6), _LEAST_SECONDS)
        bracket = (first.lower, first.upper) if isinstance(first, Bracket) else None
        return Timing(first.verdict, seconds, len(times), trial.timeout, first.reason, bracket)


def timing_workers(options: Options, needs_bisection: bool) -> Workers[Trial, Timing]:
    """No more trials run at once than there are cores, so that none slows another."""
    return Workers(_Timer(), Trial.lost, options, needs_bisection)
