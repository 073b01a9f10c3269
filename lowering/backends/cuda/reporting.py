"""Reporting a failed check without waiting for the GPU. This has not yet run on one.

A last kernel looks at the call's flags. If one is set, it spoils the outputs, so that they cannot
pass for results, and writes the fault's number in the host's memory. The thread's next call raises.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from acc.errors import RunError
from lowering.backends.cuda import machine
from lowering.backends.cuda.kernels import TYPES, block
from lowering.kit.late_errors import LateError, must_wait
from lowering.loops.loop_builder import Fault

_WORDS = 1024  # one for each thread, until there have been more
_RUN = 1024  # elements that are spoiled at a time
_faults: list[Fault] = []  # by their numbers, less one
_numbering = threading.Lock()
_threads = itertools.count()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.word = next(_threads) % _WORDS


class _Mailbox:
    def __init__(self) -> None:
        self._tensor, self._thread = machine.shared_with_host(_WORDS), _Thread()
        self._words = self._tensor.numpy()
        atexit.register(self.warn_of_unread)

    def address(self) -> tuple[Tensor, int]:
        return self._tensor, self._thread.word

    def take(self, word: int | None = None) -> Fault | None:
        word = self._thread.word if word is None else word
        if not (number := int(self._words[word])):
            return None
        self._words[word] = 0
        return _faults[number - 1]

    def warn_of_unread(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has failed says so itself
            if machine.gpu:
                machine.gpu.synchronize()
        for fault in filter(None, map(self.take, range(_WORDS))):
            warnings.warn(str(_late(fault)), stacklevel=1)


mailbox = functools.cache(_Mailbox)


def _late(fault: Fault) -> RunError:
    return LateError(
        f"in an earlier call, whose outputs are spoiled, {fault.what}",
        fault.at,
        "check the values that this line is given; CUDA_LAUNCH_BLOCKING=1 raises in that call",
    )


def raise_for_earlier_calls() -> None:
    if _faults and not must_wait.get() and (fault := mailbox().take()):
        raise _late(fault)


def can_be_spoiled(dtype: torch.dtype) -> bool:
    return dtype != torch.bool


class Reporter:
    def __init__(self, faults: Sequence[Fault], outputs: Sequence[torch.dtype]) -> None:
        self._faults, self._outputs = faults, outputs
        self.text, self._numbers = _source(len(faults), outputs)
        with _numbering:
            mailbox()
            self._first = len(_faults) + 1
            _faults.extend(faults)

    def wait_for(self, status: Tensor) -> None:
        for fault, has_failed in zip(self._faults, status.tolist(), strict=True):
            if has_failed:
                raise fault.error()

    def prepare(self, device: torch.device) -> None:
        """Loading the kernel may wait for the device, which its first real use must not."""
        status = torch.zeros(len(self._faults), dtype=torch.bool, device=device)
        with machine.exclusive:
            self.post(status, [status.new_empty(0, dtype=dtype) for dtype in self._outputs])

    def post(self, status: Tensor, outputs: Sequence[Tensor]) -> None:
        from lowering.backends.cuda import launch  # it imports Triton

        words, word = mailbox().address()
        arguments = (status, words, *outputs, word, self._first, *map(Tensor.numel, outputs))
        launch.launch(launch.function_of(self.text, self._numbers), 1, arguments)


def _source(checks: int, outputs: Sequence[torch.dtype]) -> tuple[str, tuple[str, ...]]:
    """The kernel, and the names of its numbers."""
    failing = ["tl.store(words + word, first + which)"]
    for at, dtype in enumerate(outputs):
        if can_be_spoiled(dtype):
            spoiled = (
                f'fn.narrowed(tl.full([{_RUN}], float("nan"), tl.float32), tl.{TYPES[dtype]})'
                if dtype.is_floating_point
                else f"tl.full([{_RUN}], {torch.iinfo(dtype).min}, tl.{TYPES[dtype]})"
            )
            lines = [
                f"i{at} = start{at} + tl.arange(0, {_RUN})",
                f"tl.store(p{at} + i{at}, {spoiled}, i{at} < n{at})",
            ]
            failing.append(block(f"for start{at} in range(0, n{at}, {_RUN})", lines))
    body = [
        f"checks = tl.arange(0, {1 << checks.bit_length()})",
        f"flags = tl.load(status + checks, checks < {checks}, 0)",
        f"which = tl.min(tl.where(flags, checks, {checks}), 0)",
        block(f"if which < {checks}", failing),
    ]
    pointers, counts = ([f"{letter}{at}" for at in range(len(outputs))] for letter in "pn")
    numbers = ("word", "first", *counts)
    parameters = ", ".join(["status", "words", *pointers, *numbers])
    return block(f"def kernel({parameters})", body), numbers
