"""Each curve in many-digit arithmetic."""

import mpmath as mp

from relucid.ops import smooth


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


TRUE_CURVES = {
    smooth.Sigmoid(): sigmoid,
    smooth.Tanh(): mp.tanh,
    smooth.Softplus(): softplus,
    smooth.Elu(): lambda x: x if x > 0 else mp.expm1(x),
    smooth.NormalCdf(): mp.ncdf,
    smooth.Exp(): mp.exp,
    smooth.Log(): mp.log,
    smooth.Sin(): mp.sin,
    smooth.Cos(): mp.cos,
    smooth.Tan(): mp.tan,
    smooth.Atan(): mp.atan,
    smooth.Gelu(): lambda x: x * mp.ncdf(x),
    smooth.TanhGelu(): lambda x: x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2,
    smooth.Swish(): lambda x: x * sigmoid(x),
    smooth.Mish(): lambda x: x * mp.tanh(softplus(x)),
    smooth.HardSwish(): lambda x: x * min(max(x + 3, 0), 6) / 6,
}
