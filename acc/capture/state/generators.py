"""Random generators that the model seeds itself.

Seeding is a call that no mode sees. It shows as a state other than the one the last draw left.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from acc.capture.record.tape import Tape
from acc.ir import metadata


def reseed(generator: torch.Generator, state: Tensor) -> None:
    generator.set_state(state)


class Generators:
    """Use it while the recorder is paused."""

    def __init__(self, tape: Tape, reachable: Iterable[Any]) -> None:
        self._tape = tape
        known = (torch.default_generator, *(g for g in reachable if type(g) is torch.Generator))
        self._initial = {generator: generator.get_state() for generator in known}
        self._latest = dict(self._initial)

    def before_draw(self, given: Iterable[torch.Generator] = ()) -> None:
        if self._was_seeded(torch.default_generator):
            raise self._tape.refuse(
                "the model set torch's random state in a way that the tracer cannot see",
                "call it as torch.manual_seed(...), or seed outside the model",
            )
        for generator in filter(self._was_seeded, given):
            state = generator.get_state()
            self._tape.attributes.name(state, "random_state")
            node = self._tape.add("call_function", reseed, (generator, state))
            metadata.note_behaviour(node, random=True)

    def after_draw(self, given: Iterable[torch.Generator] = ()) -> None:
        self._latest |= {g: g.get_state() for g in (torch.default_generator, *given)}

    def _was_seeded(self, generator: torch.Generator) -> bool:
        latest = self._latest.get(generator)
        return latest is None or not torch.equal(latest, generator.get_state())

    def restore(self) -> None:
        for generator, state in self._initial.items():
            generator.set_state(state)
