"""The bounds on how often one site is built."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from lowering.runtime.adaptive.forms import History, Values
from lowering.runtime.adaptive.learned import Cause, Miss

FIRST_BUILDS = 16  # after these, the calls between two builds double each time
FIRST_PAUSE = 64
# For calls of one form.
BUILDS_BY_CAUSE = {Cause.CALL: 8, Cause.THRESHOLD: 6, Cause.BRANCH: 3, Cause.NUMBER: 0}


@dataclass(eq=False)
class Account:
    """What has been tried for the calls of one form."""

    form: Hashable
    history: History
    builds: Counter[Cause] = field(default_factory=Counter)
    given_up: Miss | None = None
    may_retry: Callable[[], bool] = bool  # whether the model has changed since

    def give_up(self, why: Miss, may_retry: Callable[[], bool] = bool) -> None:
        self.given_up, self.may_retry = why, may_retry


class Budget:
    """`miss` is how the nearest variant of a call's form failed it, if there is any."""

    def __init__(self) -> None:
        self._accounts: dict[Hashable, Account] = {}
        self._values: Values = {}
        self._spent = self._next_call = 0

    def account(self, form: Hashable) -> Account:
        return self._accounts.get(form) or Account(form, History(self._values))

    def objection(self, account: Account, miss: Miss | None, calls: int) -> Miss | None:
        """Why nothing may be built for this call."""
        if account.given_up and not account.may_retry():
            return account.given_up
        if miss and account.builds[miss.cause] >= BUILDS_BY_CAUSE.get(miss.cause, math.inf):
            return Miss(miss.cause, f"its guards keep missing: {miss.why}", miss.at)
        if calls >= self._next_call:
            return None
        why = f": {miss.why}" if miss else ", for calls of ever new forms"
        return Miss(Cause.CALL, f"it has been built too often{why}", miss.at if miss else None)

    def charge(self, account: Account, miss: Miss | None, calls: int) -> None:
        """For a build, or an attempt that failed on a call that eager takes."""
        self._accounts[account.form], account.given_up = account, None
        account.builds.update([miss.cause] if miss else [])
        if miss and miss.cause is Cause.THRESHOLD:  # as when a window fills: each side is of use
            return
        self._spent += 1
        if self._spent >= FIRST_BUILDS:
            self._next_call = calls + FIRST_PAUSE * 2 ** (self._spent - FIRST_BUILDS)
