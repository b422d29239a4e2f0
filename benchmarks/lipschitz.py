"""Local Lipschitz bounds in the L-infinity norm, against auto_LiRPA's if that is installed. All is on one core.

python benchmarks/lipschitz.py [--radius 0.01] [--networks small,deep,tanh,convolutional]

The networks have PyTorch's initial weights. Each of auto_LiRPA's bounds gets a row, with the CPU time that relucid
takes to come as low. The product of the layers' norms is there for scale.
"""

import argparse
import io
import itertools
import math
import time
import warnings

import numpy as np
import onnx
import torch
from torch import nn

import relucid


def perceptron(between, *widths):
    layers = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), between())]
    return nn.Sequential(*layers[:-1]), (1, widths[0])


def convolutional():
    front = [nn.Conv2d(1, 4, 4, stride=2, padding=1), nn.ReLU(), nn.Conv2d(4, 8, 4, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*front, nn.Flatten(), nn.Linear(392, 32), nn.ReLU(), nn.Linear(32, 1)), (1, 1, 28, 28)


NETWORKS = {
    "small": lambda: perceptron(nn.ReLU, 12, 48, 48, 1),
    "deep": lambda: perceptron(nn.ReLU, 16, 64, 64, 64, 64, 4),
    "wide": lambda: perceptron(nn.ReLU, 784, 100, 100, 10),
    "tanh": lambda: perceptron(nn.Tanh, 8, 32, 32, 2),
    "convolutional": convolutional,
}


def their_bounds(model, centre, radius):
    """Each mode's name, bound and CPU seconds. Building the graph is left out, as loading is for relucid."""
    try:
        from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
        from auto_LiRPA.jacobian import JacobianOP
    except ImportError:
        return

    class WithJacobian(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return JacobianOP.apply(self.model(x), x)

    for mode, optimize in (("CROWN", False), ("alpha-CROWN", True)):
        bounded = BoundedModule(WithJacobian(), centre, bound_opts={"conv_mode": "matrix"})
        region, started = BoundedTensor(centre, PerturbationLpNorm(norm=np.inf, eps=radius)), time.process_time()
        low, high = bounded.compute_jacobian_bounds(region, optimize=optimize)
        yield mode, float(torch.maximum(-low, high).detach().flatten(2).sum(2).max()), time.process_time() - started


class Reached(Exception):
    pass


def our_bound(network, region, wanted, timeout):
    """The first bound that is at most `wanted`, and its CPU seconds; or else the bound at the end."""
    started = time.process_time()

    def watch(progress):
        if progress.bracket[1] <= wanted:
            raise Reached(progress.bracket[1])

    try:
        upper = relucid.lipschitz(
            network, region, arithmetic="real", threads=1, timeout=timeout, on_progress=watch
        ).upper
    except Reached as reached:
        (upper,) = reached.args
    return upper, time.process_time() - started


def product_of_norms(model):
    layers = (layer for layer in model if hasattr(layer, "weight"))
    return math.prod(float(layer.weight.detach().flatten(1).abs().sum(1).max()) for layer in layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--radius", type=float, default=0.01)
    parser.add_argument("--networks", default=",".join(NETWORKS))
    parser.add_argument("--timeout", type=float, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.networks.split(","):
        torch.manual_seed(0)
        (model, shape), file = NETWORKS[name](), io.BytesIO()
        centre = torch.rand(shape)
        torch.onnx.export(model, (centre,), file, dynamo=False)
        network, point = relucid.load_network(onnx.load_from_string(file.getvalue())), centre.double().numpy().ravel()
        region = relucid.box(point - options.radius, point + options.radius)
        last = relucid.lipschitz(network, region, threads=1, timeout=options.timeout)
        print(f"{name}: [{last.lower:.5g}, {last.upper:.5g}] after {last.seconds:.2f} s;", end=" ")
        print(f"the product of norms is {product_of_norms(model):.5g}", flush=True)
        for mode, theirs, their_seconds in their_bounds(model, centre, options.radius):
            ours, seconds = our_bound(network, region, theirs * (1 + 1e-5), options.timeout)  # theirs is in float32
            print(f"  {mode} {theirs:.5g} in {their_seconds:.3f} s; relucid {ours:.5g} in {seconds:.3f} s", flush=True)


if __name__ == "__main__":
    main()
