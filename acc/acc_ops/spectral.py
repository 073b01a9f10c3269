"""Fourier transforms. A complex result is a view of pairs of floats, which backends can compute."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops.views import view_as_complex, view_as_real
from acc.ir.registry import acc_op, maps

_FLOATS = (torch.float32, torch.float64)


@acc_op("fft.fftn")
def fftn(*, input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
    return torch.fft.fftn(input, s, dim, norm)


@acc_op()
def rfft_pairs(*, input: Tensor, window: Tensor | None = None, norm: str | None = None) -> Tensor:
    """The transform along the last dim, with one more for the real and the imaginary part."""
    if window is not None and window.shape != input.shape[-1:]:
        raise ValueError(f"the window is {window.shape}, and a row {input.shape[-1:]}")
    return torch.view_as_real(
        torch.fft.rfft(input if window is None else input * window, norm=norm)
    )


@maps("fft.rfft", "aten.fft_rfft")
def _rfft(input: Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    if input.dtype not in _FLOATS or not -input.dim() <= dim < input.dim():
        return NotImplemented
    dim %= input.dim()
    signal = input.movedim(dim, -1)
    if n is not None:
        if n < 1:
            return NotImplemented
        signal = F.pad(signal, (0, n - signal.shape[-1]))
    return view_as_complex(input=rfft_pairs(input=signal, norm=norm).movedim(-2, dim))


@maps("torch.stft", "Tensor.stft")
def _stft(
    input: Tensor,
    n_fft: int,
    *,
    center: bool,  # aten's plain overload has none, and does not pad
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    is_plain = input.dtype in _FLOATS and input.dim() in (1, 2) and align_to_window is None
    if not is_plain or return_complex is None or hop <= 0 or not 0 < width <= n_fft:
        return NotImplemented
    if window is None:
        window = input.new_ones(width)
    if window.dtype != input.dtype or window.dim() != 1 or window.shape[0] != width:
        return NotImplemented
    if center:
        input = F.pad(input.unsqueeze(-2), (n_fft // 2,) * 2, pad_mode).squeeze(-2)
    before = (n_fft - width) // 2
    frames, window = input.unfold(-1, n_fft, hop), F.pad(window, (before, n_fft - width - before))
    pairs = rfft_pairs(input=frames, window=window, norm="ortho" if normalized else None)
    if onesided is False:
        mirrored = pairs[..., 1 : (n_fft + 1) // 2, :].flip(-2) * pairs.new_tensor([1, -1])
        pairs = torch.cat([pairs, mirrored], -2)
    pairs = pairs.transpose(-3, -2)
    return view_as_complex(input=pairs) if return_complex else pairs


@maps("imag")
def _imag(input: Tensor) -> Any:
    is_plain = input.is_complex() and not input.is_conj()
    return view_as_real(input=input)[..., 1] if is_plain else NotImplemented


@maps("angle")
def _angle(input: Tensor) -> Any:
    if not input.is_complex() or input.is_conj():
        return NotImplemented
    pairs = view_as_real(input=input)
    return torch.atan2(pairs[..., 1], pairs[..., 0])
