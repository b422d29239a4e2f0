"""Tiny random transformers, with their normalisations spelt as the exporters spell them."""

import numpy as np
from models import chain, dense, node, shaped

TOKENS, WIDTH = 3, 4
LAST_AXIS = np.array([-1])


def _layer_norm(name):
    return [node("LayerNormalization", np.ones(WIDTH), np.zeros(WIDTH), name=name)]


def _spelt_layer_norm(name):
    centred = [node("Identity", name=f"{name} x"), node("ReduceMean", LAST_AXIS), node("Sub", f"{name} x", position=1)]
    deviation = [node("Pow", 2.0), node("ReduceMean", LAST_AXIS), node("Add", 1e-2), node("Sqrt")]
    return [*centred, node("Identity", name=f"{name} u"), *deviation, node("Div", f"{name} u", position=1, name=name)]


def _rms_norm(name):
    mean_square = [node("Identity", name=f"{name} x"), node("Pow", 2.0), node("ReduceMean", LAST_AXIS)]
    return [*mean_square, node("Add", 0.5), node("Sqrt"), node("Reciprocal"), node("Mul", f"{name} x", name=name)]


def _unit_columns(name):
    return [node("LpNormalization", axis=0, name=name)]


NORMS = {"layer": _layer_norm, "spelt": _spelt_layer_norm, "rms": _rms_norm, "columns": _unit_columns}


def _no_norm(name):
    return [node("Identity", name=name)]


def _rounded(name, scale):
    grid = scale, np.array(128, np.uint8)
    return [node("QuantizeLinear", *grid), node("DequantizeLinear", *grid, name=name)]


def _dynamic(name, _):
    names = [f"{name} {part}" for part in "qsz"]
    return [node("DynamicQuantizeLinear", name=names), node("DequantizeLinear", *names[1:], name=name)]


QUANTIZERS = {"float": lambda name, _: [node("Identity", name=name)], "static": _rounded, "dynamic": _dynamic}


def transformer(seed, inputs, norm="layer", sharpness=1.0, quantizer="float", outputs=6):
    """One encoder layer. With a large `sharpness`, each token attends to one other, or is torn between a few."""
    random, normalised, quantized = (
        np.random.default_rng(seed),
        NORMS[norm] if norm else _no_norm,
        QUANTIZERS[quantizer],
    )

    def weighted(source, factor=1.0, **options):
        return node("MatMul", random.normal(0, factor * WIDTH**-0.5, (WIDTH, WIDTH)), source=source, **options)

    size = TOKENS * WIDTH
    embedding = dense(random.normal(0, inputs**-0.5, (size, inputs)), random.normal(size=size))
    tokens = [embedding, shaped(TOKENS, WIDTH), *quantized("a", 0.04), node("Add", random.normal(size=WIDTH))]
    keys = [weighted("tokens", name="values"), weighted("tokens"), node("Transpose", name="keys")]
    mixed = [weighted("tokens", sharpness), node("MatMul", "keys"), node("Softmax"), node("MatMul", "values")]
    hidden = [weighted("first"), node(str(random.choice(["Relu", "Tanh"]))), *quantized("b", 0.02), weighted("b")]
    return chain(
        [1, inputs],
        *tokens,
        *quantized("tokens", 0.05),
        *keys,
        *mixed,
        node("Add", "tokens"),
        *normalised("first"),
        *hidden,
        node("Add", "first"),
        *normalised("second"),
        shaped(1, size),
        dense(random.normal(size=(outputs, size))),
    )
