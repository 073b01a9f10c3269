"""Scaled dot-product attention, and torch's attention layers in terms of it."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acc.ir.registry import acc_op, maps, maps_module


@acc_op()
def scaled_dot_product_attention(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    plain_softmax: bool = False,
) -> Tensor:
    """torch gives zeros for a query that sees no key. `plain_softmax` is the formula as people
    write it out, which gives NaN there, and in which a boolean mask hides a NaN score."""
    if not plain_softmax:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    assert not is_causal and not enable_gqa
    wide = torch.promote_types(query.dtype, torch.float32)  # only scaled scores need fit in half
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query.to(wide) @ key.to(wide).mT * factor).to(query.dtype)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    return scores.softmax(-1) @ value


@maps("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        return NotImplemented
    return scaled_dot_product_attention(
        query=query,
        key=key,
        value=value,
        attn_mask=attn_mask,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )


@maps("F.multi_head_attention_forward")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    """Inputs are (length, batch, features), or (length, features)."""
    unusual = static_k is not None or static_v is not None or (training and dropout_p)
    if unusual or (is_causal and attn_mask is None) or query.dim() not in (2, 3):
        return NotImplemented
    batched = query.dim() == 3
    weights = (q_proj_weight, k_proj_weight, v_proj_weight)
    if not use_separate_proj_weight:
        weights = _thirds(in_proj_weight)
    biases = (None,) * 3 if in_proj_bias is None else _thirds(in_proj_bias)
    batch_first = {id(x): x.transpose(0, 1) if batched else x[None] for x in (query, key, value)}
    q, k, v = (
        F.linear(batch_first[id(x)], weight, bias)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )

    # As in torch, `is_causal` replaces the mask only where nothing else needs one.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = _merge_masks(None if is_causal else attn_mask, key_padding_mask, num_heads, query.dtype)
    extra_keys = [] if bias_k is None else [(bias_k, bias_v)]
    if add_zero_attn:
        extra_keys.append((k.new_zeros(1, 1, embed_dim_to_check),) * 2)
    for extra_k, extra_v in extra_keys:
        k = torch.cat([k, extra_k.expand(k.shape[0], 1, -1)], 1)
        v = torch.cat([v, extra_v.expand(v.shape[0], 1, -1)], 1)
        mask = None if mask is None else F.pad(mask, (0, 1))

    q, k, v = (x.unflatten(-1, (num_heads, -1)).transpose(1, 2) for x in (q, k, v))
    heads = scaled_dot_product_attention(
        query=q, key=k, value=v, attn_mask=mask, is_causal=is_causal, plain_softmax=need_weights
    )
    output = F.linear(heads.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    if not batched:
        output = output[:, 0]
    if not need_weights:
        return output, None
    scores = (q * (embed_dim_to_check // num_heads) ** -0.5) @ k.transpose(2, 3)
    shares = (scores if mask is None else scores + mask).softmax(-1)
    if average_attn_weights:
        shares = shares.mean(1)
    return output, shares if batched else shares[0]


def _thirds(packed: Tensor) -> Any:
    return packed.split([packed.shape[0] // 3] * 3)


def _merge_masks(
    pairs: Tensor | None, padding: Tensor | None, heads: int, dtype: torch.dtype
) -> Tensor | None:
    """One additive mask that broadcasts to (batch, heads, queries, keys)."""
    if pairs is not None and pairs.dim() == 3:
        pairs = pairs.unflatten(0, (-1, heads))
    if padding is not None:
        padding = padding[..., None, None, :]
    masks = [
        torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
        if mask.dtype == torch.bool
        else mask
        for mask in (pairs, padding)
        if mask is not None
    ]
    return masks[0] + masks[1] if len(masks) == 2 else next(iter(masks), None)


@maps_module("torch.nn.modules.transformer.TransformerEncoder")
def _transformer_encoder(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Without gradients torch skips trailing padding, and leaves zeros in its place."""
    skips_padding = (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
        and mask is None
        and not torch.is_autocast_enabled()
    )
    if src_key_padding_mask is None or not skips_padding:
        return NotImplemented
    padded = src_key_padding_mask != 0
    trailing = (~padded).sum(1, keepdim=True) <= torch.arange(src.shape[1], device=src.device)
    if getattr(encoder, "mask_check", True):
        skipped = padded & (padded == trailing).all()
    else:
        skipped = src_key_padding_mask = trailing
    output = src
    for layer in encoder.layers:
        output = layer(output, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
    output = output.masked_fill(skipped[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)
