"""The variants of one module or graph, and what a call does when none of them takes it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from acc.errors import TraceError
from lowering.kit.forking import Lock, threads_that_exist
from lowering.runtime import heap, making
from lowering.runtime.adaptive.budget import Account, Budget
from lowering.runtime.adaptive.forms import Baggage, Call, FreeNumbers, History
from lowering.runtime.adaptive.learned import Cause, Learned, Miss
from lowering.runtime.adaptive.tally import Tally
from lowering.runtime.notices import at_work

MAX_VARIANTS = 16  # the one that was used longest ago makes way

_BUILDING = Lock()  # one build at a time in a process. No call waits to build
_BUSY = Miss(Cause.EAGER, "another thread was building")


@dataclass(frozen=True)
class Plan:
    """Which calls the next variant is for."""

    form: Hashable
    history: History
    numbers: FreeNumbers


@dataclass(frozen=True)
class Failure:
    """A build that gave no variant."""

    miss: Miss
    is_the_models: bool  # false if the call itself may be one that eager rejects
    may_retry: Callable[[], bool] = bool


class Site(abc.ABC):
    """A *subject* says what a call is of, where that can differ from one call to the next."""

    differentiable = True  # a call that would record a gradient is eager's

    def __init__(self, name: str) -> None:
        self.name, self.tally = name, Tally()
        self.learned: tuple[Learned, ...] = ()  # the latest to be used is first
        self._budget, self._baggage = Budget(), Baggage()

    @abc.abstractmethod
    def build(self, subject: Any, call: Call, plan: Plan) -> Learned | Failure: ...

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
        misses: dict[Learned, Miss] = {}
        for learned in self.learned:
            outcome = self.attempt(learned, subject, call)
            if type(outcome) is not Miss:
                return outcome
            if outcome.cause is Cause.EAGER:
                return self.run_whole(subject, call, outcome)
            misses[learned] = outcome
        if miss := self.obstacle(subject, call):
            return self.run_whole(subject, call, miss)
        return self._after(misses, subject, call)

    def attempt(self, learned: Learned, subject: Any, call: Call) -> Any:
        outcome = learned.attempt(subject, call, differentiable=self.differentiable)
        if type(outcome) is not Miss:
            learned.calls += 1
            self.tally.native_calls += 1
            if self.learned[:1] != (learned,):
                self._rearrange(lambda each: each is not learned, first=learned)
        return outcome

    def run_whole(self, subject: Any, call: Call, miss: Miss) -> Any:
        self.note_eager(miss)
        return self.eager(subject, call)

    def _step_down(self, subject: Any, call: Call, miss: Miss) -> Any:
        self.note_eager(miss)
        return self.eager_in_parts(subject, call)

    def _rearrange(self, stays: Callable[[Learned], bool], first: Learned | None = None) -> None:
        """Not while another thread builds, whose new variant would be lost."""
        with _BUILDING.held(wait=False) as is_free:
            if is_free:
                kept = filter(stays, self.learned)
                self.learned = (*([first] if first else []), *kept)[:MAX_VARIANTS]

    def _after(self, misses: dict[Learned, Miss], subject: Any, call: Call) -> Any:
        try:
            described = call.describe()
        except TraceError as error:
            return self._step_down(subject, call, Miss.of(Cause.CALL, error))
        if what := self._baggage.ever_new(described):
            why = f"each call brings another {what}, and a graph holds for one"
            return self._step_down(subject, call, Miss(Cause.CALL, why))
        account = self._budget.account(form := described.form)
        alike = (miss for learned, miss in misses.items() if learned.form == form)
        nearest = max(alike, key=lambda miss: miss.cause.value, default=None)
        if objection := self._budget.objection(account, nearest, self.tally.calls):
            if objection.cause is not Cause.CALL and objection is not account.given_up:
                account.give_up(objection)  # each variant would do half the work, and then miss
                self._rearrange(lambda each: each.form != form or not each.value_guards)
            return self._step_down(subject, call, objection)
        if miss := self.obstacle_to_building(subject, call):
            return self.run_whole(subject, call, miss)

        built: Learned | Failure | None = None
        with _BUILDING.held(wait=False) as is_free:
            if is_free and misses.keys() >= {*self.learned}:
                plan = Plan(form, account.history, account.history.free_numbers(described))
                work = at_work(f"building {self.name}")
                with making.without_collections(), threads_that_exist(), work:
                    built = self.build(subject, call, plan)
                heap.return_free_memory()
                if isinstance(built, Learned):
                    self._budget.charge(account, nearest, self.tally.calls)
                    self.tally.builds += 1
                    self._rearrange(lambda each: True, first=built)
        if built is None:  # another thread is building, or has just built something
            return self.call(subject, call) if is_free else self.run_whole(subject, call, _BUSY)
        if isinstance(built, Failure):
            return self._after_failure(built, account, nearest, subject, call)
        outcome = self.attempt(built, subject, call)
        return self.run_whole(subject, call, outcome) if type(outcome) is Miss else outcome

    def _after_failure(
        self, failure: Failure, account: Account, nearest: Miss | None, subject: Any, call: Call
    ) -> Any:
        def give_up() -> None:
            self._budget.charge(account, nearest, self.tally.calls)
            account.give_up(failure.miss, failure.may_retry)

        if failure.is_the_models:
            give_up()
            return self._step_down(subject, call, failure.miss)
        result = self.eager(subject, call)  # if this raises, the call was at fault
        give_up()
        self.note_eager(failure.miss)
        return result
