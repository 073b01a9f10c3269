"""Attention with a mask, as people write it out. torch's kernels give 0 where that gives NaN.

A program takes some queries of one head through all the keys, and keeps for each the largest score
so far, and the sum of shares and of values relative to that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowering.backends.cuda import functions as fn
from lowering.backends.cuda import launch


@triton.jit
def _tile(
    start: tl.tensor,
    down: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    across: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    inside = (down[:, None] < rows) & (across[None, :] < columns)
    return tl.load(start + down[:, None].to(tl.int64) * stride + across[None, :], inside, 0)


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    query, query_batch, query_head, query_row,
    key, key_batch, key_head, key_row,
    value, value_batch, value_head, value_row,
    mask, mask_batch, mask_head, mask_row,
    result, heads, queries, keys,
    SCALE: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    FEATURES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = (queries + BLOCK - 1) // BLOCK
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = pair // heads, pair % heads
    rows = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    features = tl.arange(0, FEATURES)
    query += batch * query_batch + head * query_head
    key += batch * key_batch + head * key_head
    value += batch * value_batch + head * value_head
    mask += batch * mask_batch + head * mask_head

    q = _tile(query, rows, queries, query_row, features, DEPTH)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, FEATURES], tl.float32)
    for first in range(0, keys, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        k = _tile(key, columns, keys, key_row, features, DEPTH)
        scores = fn.dot(q, tl.trans(k), tl.zeros([BLOCK, BLOCK], tl.float32)) * SCALE
        given = _tile(mask, rows, queries, mask_row, columns, keys)
        if given.dtype.is_floating():  # a large term swallows the score, as it does in eager
            scores = fn.narrowed(scores + given.to(tl.float32), given.dtype).to(tl.float32)
        else:
            scores = tl.where(given != 0, scores, float("-inf"))
        scores = tl.where(columns[None, :] < keys, scores, float("-inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        level = tl.where(highest == float("-inf"), 0.0, highest)
        shares, fading = tl.exp(scores - level[:, None]), tl.exp(top - level)
        v = _tile(value, columns, keys, value_row, features, WIDTH)
        mixed = fn.dot(fn.narrowed(shares, v.dtype), v, mixed * fading[:, None])
        total, top = total * fading + tl.sum(shares, 1), highest

    at = ((batch * queries + rows[:, None]) * heads + head) * WIDTH + features[None, :]
    inside = (rows[:, None] < queries) & (features[None, :] < WIDTH)
    tl.store(result + at, fn.narrowed(mixed / total[:, None], q.dtype), inside)


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, scale: float | None
) -> Tensor:
    """From [batch][head][position][feature], rows dense, to [batch][position][head][feature]."""
    (batch, heads, queries, depth), (keys, width) = query.shape, value.shape[2:]
    result = query.new_empty(batch, queries, heads, width)
    tensors = query, key, value, attn_mask.expand(batch, heads, queries, -1)
    operands = (each for tensor in tensors for each in (tensor, *tensor.stride()[:3]))
    features = max(triton.next_power_of_2(max(depth, width)), 16)
    block = 32 if query.dtype == torch.float32 else 64
    constants = float(depth**-0.5 if scale is None else scale), depth, width, features, block
    programs = batch * heads * triton.cdiv(queries, block)
    arguments = (*operands, result, heads, queries, keys, *constants)
    launch.launch(kernel, programs, arguments, stages=2)
    return result
