"""The settings of torch and of Python that a model's code may change and not put back."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import backends

from acc.torch_private import ambient, global_hook_tables

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and to set it


def _attributes(owner: Any, names: str) -> list[_Setting]:
    return [(partial(getattr, owner, n), partial(setattr, owner, n)) for n in names.split()]


def _autocast(device: str) -> list[_Setting]:
    return [
        (partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)),
        (partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)),
    ]


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    """torch keeps its casts of the weights until the depth is back at 0."""
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    while _autocast_depth() < depth:
        torch.autocast_increment_nesting()
    torch.clear_autocast_cache()


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _table(table: dict[Any, Any]) -> _Setting:
    def fill(entries: dict[Any, Any]) -> None:
        table.clear()
        table.update(entries)

    return table.copy, fill


_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (ambient.default_device, ambient.set_default_device),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *_attributes(backends.cudnn, "enabled benchmark deterministic allow_tf32"),
    *_attributes(backends.mkldnn, "enabled"),
    *_attributes(backends.quantized, "engine"),
    *_attributes(backends, "fp32_precision"),
    *_attributes(backends.cuda.matmul, "fp32_precision"),
    *_attributes(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
    (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    *_autocast("cpu"),
    *_autocast("cuda"),
    (_autocast_depth, _set_autocast_depth),
    (lambda: list(warnings.filters), _set_filters),
    *map(_table, global_hook_tables()),
]


@contextlib.contextmanager
def settings_preserved() -> Iterator[None]:
    before = [_read(get) for get, _ in _SETTINGS]
    try:
        yield
    finally:
        for (get, put), old in zip(_SETTINGS, before, strict=True):
            if old is not None and _read(get) != old:
                put(old)


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # torch's older precision flags, once the newer ones are in use
        return None
