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
from relucid.reduction.intervals import IntervalPass
from relucid.reduction.layers import hidden_layer_ends, trained_terms
from relucid.reduction.pruning import prune_units
from relucid.reduction.torch_graph import TorchGraph
from relucid.reduction.torch_operators import Tensor, tensor

Loss: TypeAlias = Callable[[float], Tensor]  # of a new batch, given the share of the steps that is done

_BATCH = 128
_LEAST_STEPS, _MOST_STEPS = 200, 3000
_WORK = 6e8  # steps times the products in one pass: what sets the default length of training
_WORTH_THREADS = 2**20  # products in one pass
RATE = 0.04  # of the size of a layer's weights, in one step at most
_FINE_PACE = 0.05  # matching values takes smaller steps than matching classes
_LONGEST_GRADIENT = 10.0  # bounds through a normalisation give spikes, which would upset Adam for many steps
_WARM_UP = 0.05
_TEMPERATURE = 2.0
_TEACHER_SHARE = 0.3  # of the loss, where there are labels too
_LEAST_PROBABILITY = 1e-6


class Batch(NamedTuple):
    inputs: Tensor
    taught: Tensor  # the original's outputs
    labels: Tensor | None


class Teacher:
    """The training inputs, and what a network should make of them: their labels and the original's outputs."""

    def __init__(self, job: ReductionInputs) -> None:
        assert job.training is not None
        self._job, self._samples, self._original = job, job.training, TorchGraph(job.source.graph)
        outputs = job.source.graph.sizes[job.source.graph.last]
        self._labels = self._samples.labels if outputs > 1 else None
        self._taught = torch.empty(len(self._samples.values), outputs)
        self._is_taught = np.zeros(len(self._taught), bool)
        self._queue = np.zeros(0, np.intp)
        self.pace = 1.0 if self._labels is not None else _FINE_PACE
        self.sign = -1.0 if job.lowest_wins else 1.0
        taught = torch.cat([self.batch().taught for _ in range(8)])
        # A classifier of two classes often ends in a sigmoid, and then has no scores.
        self._gives_probabilities = outputs > 1 and bool((taught >= 0).all() and (taught.sum(1) - 1).abs().max() < 1e-4)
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
            scores, taught = self._scores(outputs), self._scores(batch.taught)
            own = functional.cross_entropy(scores, batch.labels)
            return own + _TEACHER_SHARE * (_TEMPERATURE**2 * _divergence(scores, taught, _TEMPERATURE) - own)
        # The outputs may be quantities or scores, so both their values and their order count.
        error = functional.smooth_l1_loss(outputs / self.spread, batch.taught / self.spread, beta=0.1)
        return error + 0.1 * _divergence(self.sign * outputs, self.sign * batch.taught, self._typical_lead / 2)

    def worst_scores(self, bounds: IntervalPass, labels: Tensor) -> Tensor:
        """[box, class]: scores that are worse for each label than any that the network gives in its box."""
        if not self._gives_probabilities or self.sign < 0:
            return bounds.worst_scores(labels, self.sign)
        outputs = bounds.outputs
        return self._scores(outputs.high.scatter(1, labels[:, None], outputs.low.gather(1, labels[:, None])))

    def _scores(self, outputs: Tensor) -> Tensor:
        return self.sign * ((outputs.relu() + _LEAST_PROBABILITY).log() if self._gives_probabilities else outputs)


def _divergence(scores: Tensor, taught: Tensor, temperature: float) -> Tensor:
    ours, theirs = ((each / temperature).log_softmax(1) for each in (scores, taught))
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def _products(graph: Graph) -> int:
    return sum(node.size * term.map.fan_in for node, _, term in trained_terms(graph))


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


def rate_share(done: float) -> float:
    """The learning rate as a share of its peak, when this share of the steps is done."""
    return min(done / _WARM_UP, 1, 1.5 * (1 - done))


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
                group["lr"] = rate * rate_share(done)
            optimiser.zero_grad()
            value = loss(done)
            if not math.isfinite(value.item()):
                raise InputError("training overflowed float32: the network's values are too large on these inputs")
            value.backward()
            torch.nn.utils.clip_grad_norm_([each for each, _ in rates], _LONGEST_GRADIENT, foreach=True)
            optimiser.step()
            for layer in network.layers.values():
                layer.keep_zeros()


def imitate(network: TorchGraph, job: ReductionInputs) -> None:
    teacher = Teacher(job)
    rates, steps = network.rates(RATE * teacher.pace), step_count(network.graph, job)
    optimise(network, rates, steps, lambda done: teacher.loss(network, teacher.batch()), job)


def _after_imitating(draft: Draft, network: TorchGraph, job: ReductionInputs) -> Draft:
    imitate(network, job)
    return draft.with_weights(network.trained())


def distill(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    """The student starts as the pruned and refitted network, which is far closer than a random one."""
    student = prune_units(draft, amount, replace(job, settings=replace(job.settings, refit=True)))
    return _after_imitating(student, TorchGraph(student.trainable), job)


def train_with_dropout(draft: Draft, amount: float, job: ReductionInputs) -> Draft:
    return _after_imitating(draft, _WithDropout(draft.trainable, amount, job), job)


class _WithDropout(TorchGraph):
    def __init__(self, graph: Graph, rate: float, job: ReductionInputs) -> None:
        super().__init__(graph)
        self._rate, self._generator = rate, job.generator
        self._sites = hidden_layer_ends(graph)

    def nonlinear(self, node: Node, *sources: Tensor) -> Tensor:
        y = super().nonlinear(node, *sources)
        if node.id not in self._sites:
            return y
        return y * tensor((self._generator.random(y.shape, np.float32) >= self._rate) / (1 - self._rate))
