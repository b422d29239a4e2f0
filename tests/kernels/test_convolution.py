import math

import numpy as np
import pytest

from relucid.kernels import lanes
from relucid.kernels.convolution import by_site, convolve, reached, roundings
from relucid.ops.maps import Convolution, Dense
from relucid.ops.stencil import stencil_of
from relucid.ops.views import AveragePool, View
from relucid.ops.windows import Windows


def random_map(random):
    kind = random.choice(["dense", "pool", "convolution", "convolution", "convolution"])
    if kind == "dense":
        return Dense(random.normal(size=random.integers(1, 250, 2)))
    axes = random.integers(1, 3)
    image, kernel, strides, dilations, pads = (
        random.integers(low, high, axes) for low, high in [(5, 9), (1, 4), (1, 3), (1, 3), (0, 2)]
    )
    positions = (image + 2 * pads - dilations * (kernel - 1) - 1) // strides + 1
    windows = Windows(*(tuple(each.tolist()) for each in (image, kernel, strides, dilations, pads, positions)))
    if kind == "pool":
        size = 3 * math.prod(image)
        return AveragePool(np.full(math.prod(positions), 0.3), View(np.arange(size).reshape(3, *image), size), windows)
    shape = random.choice([1, 3]), random.choice([1, 2, 7]), random.choice([1, 4, 30]), math.prod(kernel)
    return Convolution(random.normal(size=shape), windows, transposed=random.random() < 0.4)


@pytest.mark.parametrize("seed", range(40))
def test_tiles_go_through_a_stencil_as_through_the_listed_matrix(seed):
    random = np.random.default_rng(seed)
    linear, transposed, dtype = random_map(random), seed % 2 == 1, np.dtype("float32" if seed % 4 < 2 else "float64")
    matrix = np.zeros(linear.shape)
    rows, columns, weights = linear.entries()
    np.add.at(matrix, (rows, columns), weights)
    matrix = matrix.T if transposed else matrix
    stencil = stencil_of(linear, transposed, dtype.name)
    tiles = [random.permutation(matrix.shape[1])[: int(share * matrix.shape[1])] for share in (0.05, 0, 1, 0.5)]
    starts, sources = np.cumsum([0, *map(len, tiles)]), np.concatenate(tiles).astype(np.int32)
    values = random.normal(size=(len(sources), random.integers(1, 3) * lanes.BYTES // dtype.itemsize)).astype(dtype)
    wanted = np.flatnonzero(random.random(len(matrix)) < 0.7)

    target_starts, targets = reached(stencil, starts, sources, by_site(stencil, wanted))
    sums = convolve(stencil, starts, sources, values, target_starts, targets)

    for tile, elements in enumerate(tiles):
        own, given = slice(*target_starts[tile : tile + 2]), values[starts[tile] : starts[tile + 1]].astype(float)
        assert len(set(targets[own])) == len(targets[own])
        assert set(targets[own]) <= set(wanted)
        result = np.zeros((len(matrix), values.shape[1]))
        result[targets[own]] = sums[own]
        allowed = roundings(stencil) * np.finfo(dtype).eps * (np.abs(matrix[:, elements]) @ np.abs(given))
        assert (np.abs(result - matrix[:, elements] @ given) <= allowed)[wanted].all()
