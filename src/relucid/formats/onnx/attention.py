"""Import rules for Attention, which is Softmax(scale Q K' + mask) V for each head, and for RotaryEmbedding."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from relucid.core.arrays import FLOAT_TYPES, Array, Mask, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import Reals
from relucid.formats.onnx import layers, masks
from relucid.formats.onnx.softmax import softmax
from relucid.formats.onnx.values import Call, Constant, Tensor, Value, checked_size
from relucid.ops.smooth import Tanh

_QUERIES, _KEYS, _VALUES, _MASK, _PAST_KEYS, _PAST_VALUES, _LENGTHS = range(7)  # the positions of the inputs
_ATTRIBUTES = {
    "left_window_size",
    "right_window_size",
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
}


def _by_heads(call: Call, position: int, past: int | None = None) -> Value:
    """[sample, head, token, feature], with any past tokens first."""
    value = call.value(position)
    if len(value.shape) == 3:
        heads = call.attributes["q_num_heads" if position == _QUERIES else "kv_num_heads"]
        value = call.builder.move([value], lambda x: x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2))
    if past is None or not call.has(past):
        return value
    return call.builder.move([call.value(past), value], lambda *parts: np.concatenate(parts, 2))


def _mask(call: Call, shape: Shape) -> tuple[Value | None, Mask]:
    """What is added to the scores, and which of them are hidden. Both fit [sample, head, query, key]."""
    *_, queries, keys = shape
    added, hidden = None, np.zeros(shape, bool)
    past = np.array(call.value(_PAST_KEYS).shape[2] if call.has(_PAST_KEYS) else 0)
    if call.has(_LENGTHS):
        lengths = call.constant(_LENGTHS).stored.reshape(-1, 1, 1, 1)
        hidden |= np.arange(keys) >= lengths
        past = lengths - queries
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + past)  # how far each key is after each query
    if call.attributes.get("is_causal"):
        hidden |= ahead > 0
    for side, distance in (("left", -ahead), ("right", ahead)):
        if (window := call.attributes.get(f"{side}_window_size", -1)) >= 0:
            hidden |= distance > window
    if call.has(_MASK):
        mask = call.value(_MASK)
        if (columns := mask.shape[-1]) < keys:  # it hides the keys that it does not reach
            hidden |= np.arange(keys) >= columns
            mask = call.builder.move([mask], lambda array: array.take(np.arange(keys), -1, mode="clip"))
        if isinstance(mask, Constant) and mask.stored.dtype == bool:
            hidden |= ~mask.stored
        else:
            hidden |= masks.hidden_in(mask)
            added = masks.unmasked(mask)
    return added, hidden


def _attention(call: Call) -> list[Value]:
    builder, attributes = call.builder, call.attributes
    if unknown := sorted(attributes.keys() - _ATTRIBUTES):
        raise InputError(f"its attribute {unknown[0]} is not supported")
    if precision := attributes.get("softmax_precision"):
        if (name := onnx.helper.tensor_dtype_to_np_dtype(precision).name) not in FLOAT_TYPES:
            raise InputError(f"a Softmax in {name} is not supported")
        builder.float_types.add(name)
    queries = builder.as_tensor(_by_heads(call, _QUERIES))
    keys, values = _by_heads(call, _KEYS, _PAST_KEYS), _by_heads(call, _VALUES, _PAST_VALUES)
    samples, heads, tokens, features = queries.shape
    checked_size([samples, heads, tokens, keys.shape[2]])

    def shared(x: Array) -> Array:
        """Several heads of queries can have one head of keys and values."""
        return x.repeat(heads // x.shape[1], 1)

    scale = Reals.of(call.number("scale", 0)) if "scale" in attributes else Reals.of(features).sqrt().reciprocal()
    product = layers.matrix_product(builder, queries, builder.move([keys], lambda x: shared(x).swapaxes(2, 3)))
    scaled = capped = builder.scaled_sum([(product, scale)])
    if (cap := call.number("softcap", 0)) > 0:
        bent = builder.activate(builder.scaled_sum([(scaled, Reals.of(cap).reciprocal())]), Tanh())
        capped = builder.scaled_sum([(bent, Reals.of(cap))])

    def scores_of(own: Call) -> Tensor:
        added, hidden = _mask(own, scaled.shape)
        return masks.masked(layers.signed_sum(builder, [capped, added], [1, 1]) if added else capped, hidden)

    scores, shares = scores_of(call), None
    if call.has(_MASK) and (infinite := masks.with_infinities(call.value(_MASK))) is not call.value(_MASK):
        low = scores_of(replace(call, inputs=[*call.inputs[:_MASK], infinite, *call.inputs[_MASK + 1 :]]))
        shares = masks.very_low_softmax(replace(call, inputs=[low], attributes={}))
    if shares is None:
        is_plain = not isinstance(scores, masks.Masked) and keys.shape[2] > 1
        shares = (softmax if is_plain else masks.masked_softmax)(replace(call, inputs=[scores], attributes={}))
    result = layers.matrix_product(builder, shares, builder.move([values], shared))
    if len(call.value(_QUERIES).shape) == 3:
        result = Tensor(result.node, result.index.swapaxes(1, 2).reshape(samples, tokens, -1))
    return [result, keys, values, (scaled, capped, scores, shares)[attributes.get("qk_matmul_output_mode", 0)]]


def _rotary_embedding(call: Call) -> Value:
    """In each head, pairs of the first elements are turned by an angle that goes with the token's position."""
    builder, x, attributes = call.builder, call.tensor(0), call.attributes
    has_head_axis = len(x.shape) == 4
    heads = x.index.swapaxes(1, 2) if has_head_axis else x.index.reshape(*x.shape[:2], attributes["num_heads"], -1)
    size = heads.shape[-1]  # `heads` is [sample, token, head, element]
    turned = np.arange(attributes.get("rotary_embedding_dim") or size)
    firsts, seconds = turned.reshape(-1, 2).T if attributes.get("interleaved") else turned.reshape(2, -1)
    partners, pairs, signs = np.arange(size), np.zeros(size, np.intp), np.zeros(size)
    partners[firsts], partners[seconds] = seconds, firsts
    pairs[firsts] = pairs[seconds] = np.arange(len(firsts))
    signs[firsts], signs[seconds] = -1, 1

    def for_each_element(table: Array) -> Array:
        by_token = table[call.constant(3).stored] if call.has(3) else table
        return by_token[:, :, None, pairs]

    cosines, sines = (call.constant(position).reals.rearranged(for_each_element) for position in (1, 2))
    own_shares = cosines * Reals.of(abs(signs)) + Reals.of(1 - abs(signs))
    terms = (Tensor(x.node, heads), own_shares), (Tensor(x.node, heads[..., partners]), sines * Reals.of(signs))
    result = builder.scaled_sum(terms)
    return Tensor(result.node, result.index.swapaxes(1, 2) if has_head_axis else result.index.reshape(x.shape))


RULES: dict[str, Callable[[Call], Value | list[Value]]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
