"""Import rules for activations that are spelt with simpler ones."""

import math
from collections.abc import Callable

from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, approximate
from relucid.ops import PiecewiseLinear, Power
from relucid.ops.activation import RELU
from relucid.ops.smooth import Elu, NormalCdf, Sigmoid, Softplus, Tanh

_ONE = Reals.of(1.0)
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875  # as the standard gives them


def _line(builder: TensorBuilder, x: Tensor, slope: Reals, offset: float = 0.0) -> Tensor:
    return builder.shifted(builder.scaled_sum([(x, slope)]), Reals.of(offset))


def _ramp(call: Call, slope: Reals, offset: float) -> Tensor:
    return call.builder.activate(_line(call.builder, call.tensor(0), slope, offset), PiecewiseLinear.clip(0.0, 1.0))


def _hard_sigmoid(call: Call) -> Value:
    return _ramp(call, Reals.of(call.number("alpha", 0.2)), call.number("beta", 0.5))


def _hard_swish(call: Call) -> Value:
    return call.builder.products(call.tensor(0), _ramp(call, Reals.of(6.0).reciprocal(), 0.5))


def _exponential(call: Call, alpha: float, scale: float) -> Value:
    builder, x = call.builder, call.tensor(0)
    curve, left = builder.activate(x, Elu()), Reals.of(alpha) * Reals.of(scale)
    if (alpha, scale) == (1, 1):
        return curve
    return builder.scaled_sum([(curve, left), (builder.activate(x, RELU), Reals.of(scale) + -left)])


def _celu(call: Call) -> Value:
    builder, alpha = call.builder, Reals.of(call.number("alpha", 1.0))
    if alpha.value <= 0:
        raise InputError("its alpha must be positive")
    return _line(builder, builder.activate(_line(builder, call.tensor(0), alpha.reciprocal()), Elu()), alpha)


def _erf(call: Call) -> Value:
    builder = call.builder
    share = builder.activate(_line(builder, call.tensor(0), Reals.of(2.0).sqrt()), NormalCdf())
    return _line(builder, share, Reals.of(2.0), -1.0)


def _gelu(call: Call) -> Value:
    builder, x = call.builder, call.tensor(0)
    if call.attributes.get("approximate") != "tanh":
        return builder.products(x, builder.activate(x, NormalCdf()))
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    scale, cubic = approximate(math.sqrt(8 / math.pi)), Reals.of(44715.0) * Reals.of(1e6).reciprocal()
    argument = builder.scaled_sum([(x, scale), (builder.activate(x, Power(3.0)), scale * cubic)])
    return builder.products(x, builder.activate(argument, Sigmoid()))


def _softplus(call: Call) -> Value:
    """With a `threshold` (see `preparation.py`), it is x from there on, which is less by at most exp(-threshold)."""
    curve = call.builder.activate(call.tensor(0), Softplus())
    if "threshold" not in call.attributes:
        return curve
    return call.builder.shifted(curve, approximate(0.0, 1.01 * math.exp(-call.attributes["threshold"])))


def _mish(call: Call) -> Value:
    builder, x = call.builder, call.tensor(0)
    return builder.products(x, builder.activate(builder.activate(x, Softplus()), Tanh()))


def _softsign(call: Call) -> Value:
    """1 / (1 + relu(-x)) - 1 / (1 + relu(x)), in which no product is needed."""
    builder, x = call.builder, call.tensor(0)
    parts = (builder.activate(each, RELU) for each in (_line(builder, x, -_ONE), x))
    below, above = (builder.activate(builder.shifted(part, _ONE), Power(-1.0)) for part in parts)
    return builder.scaled_sum([(below, _ONE), (above, -_ONE)])


def _swish(call: Call) -> Value:
    builder, x = call.builder, call.tensor(0)
    return builder.products(x, builder.activate(_line(builder, x, Reals.of(call.number("alpha", 1.0))), Sigmoid()))


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Celu": _celu,
    "Elu": lambda call: _exponential(call, call.number("alpha", 1.0), 1.0),
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Mish": _mish,
    "Selu": lambda call: _exponential(call, call.number("alpha", _SELU_ALPHA), call.number("gamma", _SELU_GAMMA)),
    "Softplus": _softplus,
    "Softsign": _softsign,
    "Swish": _swish,
}
