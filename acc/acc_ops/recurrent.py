"""Recurrent layers, and their cells. `params` are a layer's flat weights, in torch's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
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
rnn_tanh = _recurrent("rnn_tanh")
rnn_relu = _recurrent("rnn_relu")


def _cell(name: str, gates: int) -> Callable[[Callable[..., Any]], None]:
    """Map a cell to `step(from_input, from_state, *states)`, where the first two are products."""

    def declare(step: Callable[..., Any]) -> None:
        @maps(f"torch.{name}_cell")
        def mapper(
            input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
        ) -> Any:
            states = list(hx) if isinstance(hx, tuple | list) else [hx]
            tensors = (input, w_ih, w_hh, *states)
            if len(states) != 1 + (name == "lstm") or torch.is_autocast_enabled(input.device.type):
                return NotImplemented
            if any(x.dim() != 2 or x.dtype != input.dtype for x in tensors):
                return NotImplemented
            batch, units = input.shape[0], w_hh.shape[1]
            fits = all(w.shape[0] == gates * units for w in (w_ih, w_hh))
            if not fits or any(state.shape != (batch, units) for state in states):
                return NotImplemented  # torch raises, where these ops might broadcast
            return step(F.linear(input, w_ih, b_ih), F.linear(states[0], w_hh, b_hh), *states)

    return declare


@_cell("lstm", gates=4)
def _lstm_step(from_input: Tensor, from_state: Tensor, _: Tensor, cell: Tensor) -> Any:
    admitted, kept, fresh, shown = (from_state + from_input).chunk(4, 1)
    cell = kept.sigmoid() * cell + admitted.sigmoid() * fresh.tanh()
    return shown.sigmoid() * cell.tanh(), cell


@_cell("gru", gates=3)
def _gru_step(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    x, h = from_input.chunk(3, 1), from_state.chunk(3, 1)
    fresh = (x[2] + h[2] * (h[0] + x[0]).sigmoid()).tanh()
    return (state - fresh) * (h[1] + x[1]).sigmoid() + fresh


_cell("rnn_tanh", gates=1)(lambda from_input, from_state, _: (from_state + from_input).tanh())
_cell("rnn_relu", gates=1)(lambda from_input, from_state, _: (from_state + from_input).relu())
