"""Import rules for activations, and for a Mul that spells one."""

import math
from collections.abc import Callable

from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx import layers
from relucid.formats.onnx.gates import as_gated_curve
from relucid.formats.onnx.values import Call, Tensor, TensorBuilder, Value, approximate
from relucid.ops import Activation, PiecewiseLinear, Power, smooth
from relucid.ops.piecewise import RELU

_ONE = Reals.of(1.0)
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875  # as the standard gives them


def _line(builder: TensorBuilder, x: Tensor, slope: Reals, offset: float = 0.0) -> Tensor:
    return builder.shifted(builder.scaled_sum([(x, slope)]), Reals.of(offset))


def _plain(activation: Activation) -> Callable[[Call], Value]:
    """The rule for an ONNX operator that is just this activation."""
    return lambda call: call.builder.activate(call.tensor(0), activation)


def _leaky_relu(call: Call) -> Value:
    return call.builder.activate(call.tensor(0), PiecewiseLinear.hinge(call.number("alpha", 0.01)))


def _prelu(call: Call) -> Value:
    x, slope = call.tensor(0), call.constant(1)
    if (shared := layers.plain_scalar(slope)) is not None and math.isfinite(shared):
        return call.builder.activate(x, PiecewiseLinear.hinge(shared))
    return call.builder.scaled_sum([(x, slope.reals), (call.builder.activate(x, RELU), _ONE + -slope.reals)])


def _hard_sigmoid(call: Call) -> Value:
    argument = _line(call.builder, call.tensor(0), Reals.of(call.number("alpha", 0.2)), call.number("beta", 0.5))
    return call.builder.activate(argument, PiecewiseLinear.clip(0.0, 1.0))


def _exponential(call: Call, alpha: float, scale: float) -> Value:
    builder, x = call.builder, call.tensor(0)
    curve, left = builder.activate(x, smooth.Elu()), Reals.of(alpha) * Reals.of(scale)
    if (alpha, scale) == (1, 1):
        return curve
    return builder.scaled_sum([(curve, left), (builder.activate(x, RELU), Reals.of(scale) + -left)])


def _celu(call: Call) -> Value:
    builder, alpha = call.builder, Reals.of(call.number("alpha", 1.0))
    if alpha.value <= 0:
        raise InputError("its alpha must be positive")
    return _line(builder, builder.activate(_line(builder, call.tensor(0), alpha.reciprocal()), smooth.Elu()), alpha)


def _erf(call: Call) -> Value:
    builder = call.builder
    share = builder.activate(_line(builder, call.tensor(0), Reals.of(2.0).sqrt()), smooth.NormalCdf())
    return _line(builder, share, Reals.of(2.0), -1.0)


def _gelu(call: Call) -> Value:
    is_approximate = call.attributes.get("approximate") == "tanh"
    return call.builder.activate(call.tensor(0), smooth.TanhGelu() if is_approximate else smooth.Gelu())


def _softplus(call: Call) -> Value:
    """Softplus. PyTorch's is x itself beyond a `threshold` (see `preparation.py`), which adds an error term."""
    curve = call.builder.activate(call.tensor(0), smooth.Softplus())
    if "threshold" not in call.attributes:
        return curve
    return call.builder.shifted(curve, approximate(0.0, 1.01 * math.exp(-call.attributes["threshold"])))


def _softsign(call: Call) -> Value:
    """1 / (1 + relu(-x)) - 1 / (1 + relu(x)), in which no product is needed."""
    builder, x = call.builder, call.tensor(0)
    parts = (builder.activate(each, RELU) for each in (_line(builder, x, -_ONE), x))
    below, above = (builder.activate(builder.shifted(part, _ONE), Power(-1.0)) for part in parts)
    return builder.scaled_sum([(below, _ONE), (above, -_ONE)])


def _swish(call: Call) -> Value:
    """x sigmoid(alpha x) is swish(alpha x) / alpha."""
    builder, x, alpha = call.builder, call.tensor(0), Reals.of(call.number("alpha", 1.0))
    if alpha.value == 0:
        return _line(builder, x, Reals.of(0.5))
    if alpha.value == 1:
        return builder.activate(x, smooth.Swish())
    return _line(builder, builder.activate(_line(builder, x, alpha), smooth.Swish()), alpha.reciprocal())


def _multiply(call: Call) -> Value | list[Value]:
    left, right = call.value(0), call.value(1)
    if isinstance(left, Tensor) and isinstance(right, Tensor) and (curve := as_gated_curve(call.builder, left, right)):
        return curve
    return layers.RULES["Mul"](call)


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Abs": _plain(PiecewiseLinear.hinge(-1.0)),
    "Atan": _plain(smooth.Atan()),
    "Celu": _celu,
    "Cos": _plain(smooth.Cos()),
    "Elu": lambda call: _exponential(call, call.number("alpha", 1.0), 1.0),
    "Erf": _erf,
    "Exp": _plain(smooth.Exp()),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _plain(smooth.HardSwish()),
    "LeakyRelu": _leaky_relu,
    "Log": _plain(smooth.Log()),
    "Mish": _plain(smooth.Mish()),
    "Mul": _multiply,
    "PRelu": _prelu,
    "Reciprocal": _plain(Power(-1.0)),
    "Relu": _plain(RELU),
    "Selu": lambda call: _exponential(call, call.number("alpha", _SELU_ALPHA), call.number("gamma", _SELU_GAMMA)),
    "Sigmoid": _plain(smooth.Sigmoid()),
    "Sin": _plain(smooth.Sin()),
    "Softplus": _softplus,
    "Softsign": _softsign,
    "Swish": _swish,
    "Tan": _plain(smooth.Tan()),
    "Tanh": _plain(smooth.Tanh()),
}
