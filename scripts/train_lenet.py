"""Train the demo's network, and pick its digits. Needs PyTorch, onnx and mlxtend.

    python scripts/train_lenet.py MNIST_FOLDER

The folder holds MNIST's four gzipped IDX files (Yann LeCun, Corinna Cortes and Christopher Burges). The architecture
is the one of Ehlers (2017): three 4x4 filters at stride 2, a 4x4 MaxPool at stride 3, 8 ReLUs and 10 outputs.
"""

import gzip
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from torch import nn

BUNDLE = Path(__file__).parent.parent / "src" / "relucid" / "data"
BATCH, DIGITS_PER_CLASS = 256, 200
SEEDS, TRIAL_EPOCHS, EPOCHS = 10, 5, 50  # so small a network depends much on its start


def load(folder, prefix):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images.reshape(-1, 1, 28, 28) / np.float32(255)), torch.tensor(labels.astype(np.int64))


def accuracy(network, images, labels):
    return (network(images).argmax(dim=1) == labels).float().mean()


def untrained(seed):
    """Batch normalisation helps the training, and `folded` takes it out again."""
    torch.manual_seed(seed)
    features = nn.Conv2d(1, 3, 4, 2), nn.MaxPool2d(4, 3), nn.Flatten(), nn.BatchNorm1d(48, affine=False)
    return nn.Sequential(*features, nn.Linear(48, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 10))


@torch.no_grad()
def folded(network):
    *features, before, hidden, after, relu, scores = network
    linear = nn.Linear(48, 8)
    linear.bias[:] = after(hidden(before(torch.zeros(1, 48))))[0]
    linear.weight[:] = (after(hidden(before(torch.eye(48)))) - linear.bias).T
    return nn.Sequential(*features, linear, relu, scores).eval()


def train(network, epochs, images, labels):
    optimiser = torch.optim.AdamW(network.train().parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=epochs * -(-len(images) // BATCH))
    for _ in range(epochs):
        for chosen in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[chosen]), labels[chosen]).backward()
            optimiser.step()
            schedule.step()
    return network.eval()


def save_digits():
    """mlxtend's MNIST sample, arranged so that the labels count 0 to 9 over and over."""
    table = np.loadtxt(
        distribution("mlxtend").locate_file("mlxtend/data/data/mnist_5k.csv.gz"), np.uint8, delimiter=","
    )
    order = np.column_stack([np.flatnonzero(table[:, -1] == label)[:DIGITS_PER_CLASS] for label in range(10)]).ravel()
    np.savez_compressed(BUNDLE / "digits.npz", images=table[order, :-1].reshape(-1, 28, 28), labels=table[order, -1])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    training, (images, labels) = load(folder, "train"), load(folder, "t10k")
    trials = [train(untrained(seed), TRIAL_EPOCHS, *training) for seed in range(SEEDS)]
    network = folded(train(max(trials, key=lambda trial: accuracy(trial, *training)), EPOCHS, *training))
    print(f"test accuracy: {accuracy(network, images, labels):.2%}")
    names = {"input_names": ["X"], "output_names": ["Y"]}
    torch.onnx.export(network, (images[:1],), BUNDLE / "lenet.onnx", opset_version=13, dynamo=False, **names)
    save_digits()
