"""Fine-tuning with PyTorch: the loop, and the methods that need little more."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from relucid.core.errors import InputError
from relucid.graph.graph import Graph, Node
from relucid.reduction.data import ReductionInputs, rows_of
from relucid.reduction.draft import Draft
from relucid.reduction.layers import hidden_layer_ends, learnt_terms
from relucid.reduction.pruning import prune_units
from relucid.reduction.torch_graph import Tensor, TorchGraph, tensor

Loss: TypeAlias = Callable[[float], Tensor]  # of a new batch, given the share of the steps that is done

_BATCH = 128
_LEAST_STEPS, _MOST_STEPS = 200, 3000
_WORK = 6e8  # steps times the products in one pass: what sets the default length of training
_WORTH_THREADS = 2**20  # products in one pass
_RATE = 0.04  # of the size of a layer's weights, in one step at most
_FINE_PACE = 0.05  # matching values takes smaller steps than matching classes
_WARM_UP = 0.05
_TEMPERATURE = 2.0
_TEACHER_SHARE = 0.3  # of the loss, where there are labels too


class Batch(NamedTuple):
    inputs: Tensor
    taught: Tensor  # the original's outputs
    labels: Tensor | None


class Teacher:
    """The training inputs, and what a network should make of them: their labels and the original's outputs."""

    def __init__(self, job: ReductionInputs) -> None:
        assert job.training is not None
        self._job, self._samples, self._original = job, job.training, TorchGraph(job.original)
        outputs = job.original.sizes[job.original.last]
        self._labels = self._samples.labels if outputs > 1 else None
        self._taught = torch.empty(len(self._samples.values), outputs)
        self._is_taught = np.zeros(len(self._taught), bool)
        self._queue = np.zeros(0, np.intp)
        self.pace = 1.0 if self._labels is not None else _FINE_PACE
        self.sign = -1.0 if job.lowest_wins else 1.0
        taught = torch.cat([self.batch().taught for _ in range(8)])
        self.spread = float(taught.std(0).square().mean().sqrt()) or 1.0
        leaders = (self.sign * taught).topk(min(outputs, 2)).values
        self._typical_lead = float((leaders[:, 0] - leaders[:, -1]).median()) or self.spread

    def unlabelled(self, inputs: Tensor) -> Batch:
        with torch.no_grad():
            return Batch(inputs, self._original(inputs), None)

    def batch(self) -> Batch:
        while len(self._queue) < _BATCH:
            self._queue = np.r_[self._queue, self._job.generator.permutation(len(self._taught))]
        chosen, self._queue = self._queue[:_BATCH], self._queue[_BATCH:]
        inputs = torch.from_numpy(rows_of(self._samples, chosen))
        if not self._is_taught[chosen].all():
            self._taught[chosen], self._is_taught[chosen] = self.unlabelled(inputs).taught, True
        return Batch(inputs, self._taught[chosen], None if self._labels is None else torch.tensor(self._labels[chosen]))

    def loss(self, network: TorchGraph, batch: Batch) -> Tensor:
        outputs = network(batch.inputs)
        if batch.labels is not None:
            own = functional.cross_entropy(self.sign * outputs, batch.labels)
            return own + _TEACHER_SHARE * (_TEMPERATURE**2 * self._divergence(outputs, batch, _TEMPERATURE) - own)
        # The outputs may be quantities or scores, so both their values and their order count.
        error = functional.smooth_l1_loss(outputs / self.spread, batch.taught / self.spread, beta=0.1)
        return error + 0.1 * self._divergence(outputs, batch, self._typical_lead / 2)

    def _divergence(self, outputs: Tensor, batch: Batch, temperature: float) -> Tensor:
        ours, theirs = ((self.sign / temperature * each).log_softmax(1) for each in (outputs, batch.taught))
        return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def _products(graph: Graph) -> int:
    return sum(node.size * term.map.fan_in for node, _, term in learnt_terms(graph))


def step_count(graph: Graph, job: ReductionInputs, most: int = _MOST_STEPS) -> int:
    return job.settings.steps or int(np.clip(_WORK / (_products(graph) + 1), _LEAST_STEPS, most))


@contextmanager
def _suited_to(graph: Graph) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if _products(graph) > _WORTH_THREADS else 1)
    torch.set_flush_denormal(True)  # decayed weights would otherwise slow every step
    try:
        yield
    finally:
        torch.set_flush_denormal(False)  # bounds count on gradual underflow
        torch.set_num_threads(threads)


def optimise(
    network: TorchGraph, rates: Sequence[tuple[Tensor, float]], steps: int, loss: Loss, job: ReductionInputs
) -> None:
    """Adam, on tensors that each have a peak rate."""
    if not rates:
        return
    optimiser = torch.optim.Adam([{"params": [each]} for each, _ in rates], betas=(0.9, 0.99), fused=True)
    with _suited_to(network.graph):
        for step in range(steps):
            done = (step + 0.5) / steps
            job.on_progress(done)
            for group, (_, rate) in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * min(done / _WARM_UP, 1, 1.5 * (1 - done))
            optimiser.zero_grad()
            value = loss(done)
            if not math.isfinite(value.item()):
                raise InputError("training overflowed float32: the network's values are too large on these inputs")
            value.backward()
            optimiser.step()
            for layer in network.layers:
                layer.keep_zeros()


def train(network: TorchGraph, loss: Loss, job: ReductionInputs, pace: float) -> Graph:
    optimise(network, network.rates(_RATE * pace), step_count(network.graph, job), loss, job)
    return network.trained()


def _imitate(draft: Draft, network: TorchGraph, job: ReductionInputs) -> Draft:
    teacher = Teacher(job)
    trained = train(network, lambda done: teacher.loss(network, teacher.batch()), job, teacher.pace)
    return draft.with_weights(trained, network.graph)


def distill(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """The student starts as the pruned and refitted network, which is far closer than a random one."""
    student = prune_units(draft, amount, replace(job, settings=replace(job.settings, refit=True)))
    return _imitate(student, TorchGraph(student.for_training), job)


def train_with_dropout(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    return _imitate(draft, _WithDropout(draft.for_training, amount, job), job)


class _WithDropout(TorchGraph):
    def __init__(self, graph: Graph, rate: float, job: ReductionInputs) -> None:
        super().__init__(graph)
        self._rate, self._generator = rate, job.generator
        self._sites = hidden_layer_ends(graph)

    def nonlinear(self, node: Node, x: Tensor) -> Tensor:
        y = super().nonlinear(node, x)
        if node.id not in self._sites:
            return y
        return y * tensor((self._generator.random(y.shape, np.float32) >= self._rate) / (1 - self._rate))
