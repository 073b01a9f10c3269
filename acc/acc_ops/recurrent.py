"""Recurrent layers. `params` are the layer's flat weights, in torch's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from acc.ir.registry import acc_op, maps, named


def _recurrent(name: str) -> Callable[..., tuple[Tensor, ...]]:
    function: Callable[..., tuple[Tensor, ...]] = getattr(torch, name)

    def run(
        *,
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        no_dropout = (0.0, False)
        return function(
            input, hx, params, has_biases, num_layers, *no_dropout, bidirectional, batch_first
        )

    op = acc_op()(named(name, run))

    @maps(f"torch.{name}")
    def mapper(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: Any,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        packed_sequence = not isinstance(has_biases, bool)  # its signature has one more tensor
        if packed_sequence or (train and dropout):
            return NotImplemented
        return op(
            input=input,
            hx=hx,
            params=params,
            has_biases=has_biases,
            num_layers=num_layers,
            bidirectional=bidirectional,
            batch_first=batch_first,
        )

    return op


lstm = _recurrent("lstm")
gru = _recurrent("gru")
