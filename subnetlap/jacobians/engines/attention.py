"""MultiheadAttention in plain, batch-first operations.

torch runs it as one function, time first, so no rule sees its weights or a learned mask. Arguments
are not checked here: the profile's pass has been through torch's own function.
"""

import inspect
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.interceptor import Args, Kwargs

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def attention(args: Args, kwargs: Kwargs) -> tuple[Tensor, Tensor | None]:
    """What `F.multi_head_attention_forward` returns, or NotImplemented for a rare form of call."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    is_static = call.static_k is not None or call.static_v is not None
    if call.query.ndim != 3 or is_static or (call.training and call.dropout_p > 0):
        return NotImplemented

    query, key, value = _projected(call)
    length = key.shape[1]
    if call.bias_k is not None:
        key = torch.cat([key, call.bias_k.expand(len(key), 1, -1)], dim=1)
        value = torch.cat([value, call.bias_v.expand(len(key), 1, -1)], dim=1)
    if call.add_zero_attn:
        key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
    by_head = (call.num_heads, -1)
    query, key, value = (x.unflatten(2, by_head).transpose(1, 2) for x in (query, key, value))

    causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask = None if causal else _mask(call, query)
    if mask is not None and key.shape[2] > length:
        mask = F.pad(mask, (0, key.shape[2] - length))
    weights = None
    if call.need_weights:
        scores = (query * query.shape[3] ** -0.5) @ key.mT
        weights = (scores if mask is None else scores + mask).softmax(dim=3)
        mixed = weights @ value
        weights = weights.mean(dim=1) if call.average_attn_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    outputs = F.linear(mixed.transpose(1, 2).flatten(2), call.out_proj_weight, call.out_proj_bias)
    return outputs.transpose(0, 1).contiguous(), weights


def _projected(call: SimpleNamespace) -> list[Tensor]:
    """Queries, keys and values, (batch, positions, width) each."""
    inputs = [call.query, call.key, call.value]
    if call.use_separate_proj_weight:
        weights = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
        biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
        return list(map(F.linear, [x.transpose(0, 1) for x in inputs], weights, biases))
    # The packed weight is used whole, which keeps it one layer for Kronecker factors.
    packed = {
        key: F.linear(x.transpose(0, 1), call.in_proj_weight, call.in_proj_bias).chunk(3, dim=2)
        for key, x in {id(x): x for x in inputs}.items()
    }
    return [packed[id(x)][third] for third, x in enumerate(inputs)]


def _mask(call: SimpleNamespace, query: Tensor) -> Tensor | None:
    """What is added to the scores (batch, heads, queries, keys)."""
    masks = []
    pairs = call.attn_mask
    if pairs is not None:
        masks.append(pairs.unflatten(0, query.shape[:2]) if pairs.ndim == 3 else pairs)
    if call.key_padding_mask is not None:
        masks.append(call.key_padding_mask[:, None, None])
    for index, mask in enumerate(masks):
        if not mask.is_floating_point():
            masks[index] = query.new_zeros(()).masked_fill(mask, -torch.inf)
    return sum(masks[1:], masks[0]) if masks else None
