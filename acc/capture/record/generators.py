"""Random generators that the model seeds itself.

Seeding is a call that no mode sees. It shows as a state other than the one the last draw left.
So does a draw on another thread, which is neither the model's doing nor the trace's to undo.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from acc.capture.record.tape import Tape
from acc.errors import TraceError
from acc.ir import metadata


def reseed(generator: torch.Generator, state: Tensor) -> None:
    generator.set_state(state)


class Generators:
    """Use it while the recorder is paused."""

    def __init__(self, tape: Tape, reachable: Iterable[Any]) -> None:
        self._tape = tape
        self._kept = {g: g.get_state() for g in reachable if type(g) is torch.Generator}
        shared = (torch.default_generator, *torch.cuda.default_generators)
        self._shared = {generator: generator.get_state() for generator in shared}
        self._latest = self._kept | self._shared
        self._seeds = self._present_seeds()
        self._began_alone = threading.active_count() == 1
        self._model_drew = self._others_drew = False

    def note_draw(self) -> None:
        self._model_drew = True

    def before_draw(self, given: Iterable[torch.Generator] = ()) -> None:
        for generator in filter(self._was_seeded, self._shared):
            if not self._may_be_another_thread(generator):
                raise self._refusal()
            self._others_drew = True
        if self._others_drew and self._model_drew:
            raise self._refusal()
        for generator in filter(self._was_seeded, given):
            state = generator.get_state()
            self._tape.attributes.name(state, "random_state")
            node = self._tape.add("call_function", reseed, (generator, state))
            metadata.note_behaviour(node, random=True)

    def after_draw(self, given: Iterable[torch.Generator] = ()) -> None:
        self._latest |= {g: g.get_state() for g in (*self._shared, *given)}
        if (seeds := self._present_seeds()) != self._seeds:
            self._model_drew, self._seeds = True, seeds

    def _present_seeds(self) -> dict[torch.Generator, int]:
        return {generator: generator.initial_seed() for generator in self._shared}

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """What is drawn meanwhile is no part of the graph."""
        self.before_draw()
        try:
            yield
        finally:
            self.after_draw()

    def _may_be_another_thread(self, generator: torch.Generator) -> bool:
        seed = self._seeds[generator]
        is_alone = self._began_alone and threading.active_count() == 1
        if is_alone or generator.initial_seed() != seed:
            return False
        just_seeded = torch.Generator(generator.device).manual_seed(seed).get_state()
        return not torch.equal(just_seeded, generator.get_state())

    def _refusal(self) -> TraceError:
        return self._tape.refuse(
            "the model, or another thread, set torch's random state in a way that the tracer "
            "cannot see",
            "call it as torch.manual_seed(...), or seed outside the model",
        )

    def _was_seeded(self, generator: torch.Generator) -> bool:
        latest = self._latest.get(generator)
        return latest is None or not torch.equal(latest, generator.get_state())

    def restore(self) -> None:
        for generator, state in (self._kept | self._shared).items():
            is_ours = generator in self._kept or self._model_drew
            if is_ours or not self._may_be_another_thread(generator):
                generator.set_state(state)
