"""The variants of one module or graph, and the decision to build another."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from acc.errors import AccError, TraceError
from lowering.runtime import making
from lowering.runtime.adaptive.forms import Baggage, Call, FreeNumbers, History
from lowering.runtime.adaptive.learned import Cause, Learned, Miss
from lowering.runtime.adaptive.tally import Tally
from lowering.runtime.forking import Lock
from lowering.runtime.notices import at_work

MAX_VARIANTS = 16  # the one that was used longest ago makes way
FIRST_BUILDS = 16  # of one site. After these, the calls between two builds double each time
FIRST_PAUSE = 64
BUILDS_BY_CAUSE = {Cause.CALL: 8, Cause.BRANCH: 3, Cause.NUMBER: 0}  # for calls of one form

_BUILDING = Lock()  # one build at a time in a process


@dataclass
class _Form:
    history: History = field(default_factory=History)
    builds: dict[Cause, int] = field(default_factory=dict)
    given_up: Miss | None = None
    may_retry: Callable[[], bool] = bool


class Site(abc.ABC):
    """A *subject* says which weights a call is for, where one site serves several sets."""

    differentiable = True  # a call that would record a gradient is eager's

    def __init__(self, name: str) -> None:
        self.name, self.tally = name, Tally()
        self.learned: tuple[Learned, ...] = ()  # the latest to be used is first
        self._forms: dict[Hashable, _Form] = {}
        self._baggage = Baggage()
        self._attempts = self._next_build = 0

    @abc.abstractmethod
    def build(self, subject: Any, call: Call, form: Hashable, plan: Plan) -> Learned:
        """Raises `NotCaptured` if the subject cannot be captured."""

    @abc.abstractmethod
    def eager(self, subject: Any, call: Call) -> Any:
        """Eager's call, with nothing native inside it."""

    def eager_in_parts(self, subject: Any, call: Call) -> Any:
        """The subject's own Python, in which its parts get their turn."""
        return self.eager(subject, call)

    def obstacle(self, subject: Any, call: Call) -> Miss | None:
        """Why a call that no variant took is eager's as a whole, if it is."""
        return None

    def obstacle_to_building(self, subject: Any, call: Call) -> Miss | None:
        """The same, for reasons that take longer to find."""
        return None

    def note_eager(self, miss: Miss) -> None:
        self.tally.note_eager(miss)

    def call(self, subject: Any, call: Call) -> Any:
        misses, tried = [], self.learned
        for learned in tried:
            outcome = self.attempt(learned, subject, call)
            if type(outcome) is not Miss:
                self._note_hit(learned)
                return outcome
            if outcome.cause is Cause.EAGER:
                return self.run_whole(subject, call, outcome)
            misses.append(outcome)
        if miss := self.obstacle(subject, call):
            return self.run_whole(subject, call, miss)
        return self._after_misses(subject, call, misses, tried)

    def attempt(self, learned: Learned, subject: Any, call: Call) -> Any:
        return learned.attempt(subject, call, differentiable=self.differentiable)

    def _note_hit(self, learned: Learned) -> None:
        learned.calls += 1
        self.tally.native_calls += 1
        if (order := self.learned) and order[0] is not learned:
            with _BUILDING.held(wait=False) as is_free:
                if is_free and learned in self.learned:
                    self.learned = (learned, *(x for x in self.learned if x is not learned))

    def run_whole(self, subject: Any, call: Call, miss: Miss) -> Any:
        self.note_eager(miss)
        return self.eager(subject, call)

    def _in_parts(self, subject: Any, call: Call, miss: Miss) -> Any:
        self.note_eager(miss)
        return self.eager_in_parts(subject, call)

    def _after_misses(
        self, subject: Any, call: Call, misses: list[Miss], tried: tuple[Learned, ...]
    ) -> Any:
        try:
            described = call.describe()
        except TraceError as error:
            return self._in_parts(subject, call, Miss(Cause.CALL, error.what))
        key, numbers = described.form, described.numbers
        if what := self._baggage.ever_new(described):
            return self._in_parts(
                subject, call, Miss(Cause.CALL, f"{what} in its call is ever new")
            )
        form = self._forms.get(key) or _Form()
        if form.given_up and not form.may_retry():
            return self._in_parts(subject, call, form.given_up)
        alike = [miss for miss, learned in zip(misses, tried, strict=True) if learned.form == key]
        nearest = max(alike, key=lambda miss: miss.cause.value, default=None)
        if miss := self._over_budget(key, form, nearest):
            return self._in_parts(subject, call, miss)
        if miss := self.obstacle_to_building(subject, call):
            return self.run_whole(subject, call, miss)
        with _BUILDING.held(wait=False) as is_free:
            if not is_free:
                built: Any = Miss(Cause.EAGER, "another thread was building")
            elif self.learned is not tried and set(self.learned) - set(tried):
                built = None
            else:
                self._spend(key, form, nearest)
                built = self._try_to_build(subject, call, key, form, numbers)
        return self._first_call(subject, call, form, built)

    def _over_budget(self, key: Hashable, form: _Form, nearest: Miss | None) -> Miss | None:
        if nearest and form.builds.get(nearest.cause, 0) >= BUILDS_BY_CAUSE.get(nearest.cause, 1e9):
            miss = Miss(nearest.cause, f"its guards keep missing: {nearest.why}", nearest.at)
            if nearest.cause is not Cause.CALL:  # each would do half the work, and then miss
                form.given_up = miss
                self.learned = tuple(x for x in self.learned if x.form != key or not x.value_guards)
            return miss
        if self.tally.calls < self._next_build:
            why = f": {nearest.why}" if nearest else ", for calls of ever new forms"
            return Miss(
                Cause.CALL, f"it has been built too often{why}", nearest.at if nearest else None
            )
        return None

    def _spend(self, key: Hashable, form: _Form, nearest: Miss | None) -> None:
        self._forms[key], form.given_up = form, None
        self._attempts += 1
        if nearest:
            form.builds[nearest.cause] = form.builds.get(nearest.cause, 0) + 1
        if self._attempts >= FIRST_BUILDS:
            self._next_build = self.tally.calls + (FIRST_PAUSE << self._attempts - FIRST_BUILDS)

    def _try_to_build(
        self, subject: Any, call: Call, key: Hashable, form: _Form, numbers: dict[Any, Any]
    ) -> Learned | NotCaptured:
        plan = Plan(form.history, form.history.changing_numbers(numbers))
        try:
            with making.without_collections(), at_work(f"building {self.name}"):
                learned = self.build(subject, call, key, plan)
        except NotCaptured as failure:
            return failure
        self.tally.builds += 1
        self.learned = (learned, *self.learned)[:MAX_VARIANTS]
        return learned

    def _first_call(
        self, subject: Any, call: Call, form: _Form, built: Learned | NotCaptured | Miss | None
    ) -> Any:
        if built is None:  # another thread has just built something
            return self.call(subject, call)
        if isinstance(built, Miss):
            return self.run_whole(subject, call, built)
        if isinstance(built, Learned):
            outcome = self.attempt(built, subject, call)
            if type(outcome) is Miss:
                return self.run_whole(subject, call, outcome)
            self._note_hit(built)
            return outcome
        miss, may_retry, is_certain = built.miss, built.may_retry, built.is_certain
        del built  # its traceback holds the whole trace
        if is_certain:
            form.given_up, form.may_retry = miss, may_retry
            return self._in_parts(subject, call, miss)
        try:
            result = self.eager(subject, call)
        except Exception:
            self._attempts -= 1  # the call was at fault, and not the model
            raise
        form.given_up, form.may_retry = miss, may_retry
        self.note_eager(miss)
        return result


@dataclass(frozen=True)
class Plan:
    """How general the next variant is to be."""

    history: History
    numbers: FreeNumbers


class NotCaptured(Exception):
    """`is_certain` is false if the error may be one that eager raises on this call too."""

    def __init__(
        self, error: Exception, *, is_certain: bool, may_retry: Callable[[], bool] = bool
    ) -> None:
        ours = isinstance(error, AccError)
        why = error.what if isinstance(error, AccError) else f"{type(error).__name__}: {error}"
        self.miss = Miss(Cause.CALL, why, getattr(error, "at", None) if ours else None)
        self.is_certain, self.may_retry = is_certain, may_retry
