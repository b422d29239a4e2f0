"""Robustness of small transformers for MNIST, by `auto` and by `branch`, which lacks the search behind attention.

    taskset -c 0 python benchmarks/attention.py MNIST_FOLDER [--timeout S]

Each network is trained here, from a fixed seed. Queries are on the first ten test images. Seconds are for verifying
alone, and an undecided query counts as its limit.
"""

import argparse
import gzip
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import nn

import relucid

GREY_LEVELS, IMAGES, STEPS, WIDTH = 2, 10, 1200, 32


class Layer(nn.Module):
    def __init__(self, heads, norm, activation):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([norm(WIDTH), norm(WIDTH)])
        self.projections, self.merging = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.hidden = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), activation(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        projected = self.projections(self.norms[0](x)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        shares = (queries @ keys.mT * (WIDTH / self.heads) ** -0.5).softmax(-1)
        x = x + self.merging((shares @ values).transpose(1, 2).flatten(2))
        return x + self.hidden(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, side, depth, heads, norm, activation):
        """It has `side` by `side` tokens."""
        super().__init__()
        self.embedding = nn.Conv2d(1, WIDTH, 28 // side, 28 // side)
        self.places = nn.Parameter(torch.randn(1, side * side, WIDTH))
        self.layers = nn.Sequential(*(Layer(heads, norm, activation) for _ in range(depth)), norm(WIDTH))
        self.scores = nn.Linear(WIDTH, 10)

    def forward(self, x):
        return self.scores(self.layers(self.embedding(x).flatten(2).mT + self.places).mean(1))


SHAPES = {
    "4 tokens, 2 layers, LayerNorm, ReLU": (2, 2, 2, nn.LayerNorm, nn.ReLU),
    "4 tokens, 2 layers, RMSNorm, SiLU": (2, 2, 4, nn.RMSNorm, nn.SiLU),
    "16 tokens, 1 layer, LayerNorm, GELU": (4, 1, 2, nn.LayerNorm, nn.GELU),
    "16 tokens, 2 layers, LayerNorm, GELU": (4, 2, 4, nn.LayerNorm, nn.GELU),
}


def trained(shape, folder):
    def read(name, offset):
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset))

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255
    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    torch.manual_seed(0)
    module = Transformer(*shape)
    optimiser = torch.optim.AdamW(module.parameters(), 2e-3)
    for batch in torch.randint(len(images), (STEPS, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimiser.step()
    return relucid.load_network(module.eval(), input_shape=(1, 1, 28, 28))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--timeout", type=float, default=5)
    given = parser.parse_args()
    print("| network | `auto` | `branch` |\n|---|---|---|")
    for name, shape in SHAPES.items():
        network, cells = trained(shape, given.mnist), []
        for engine in ("auto", "branch"):
            options = {"limit": IMAGES, "timeout": given.timeout, "threads": 1, "engine": engine}
            report = relucid.robust_dataset(network, given.mnist, Fraction(GREY_LEVELS, 255), **options)
            seconds = [each.result.seconds for each in report.samples if each.result.verdict in ("sat", "unsat")]
            cells.append(f"{len(seconds)} in {sum(seconds) + given.timeout * (IMAGES - len(seconds)):.1f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
