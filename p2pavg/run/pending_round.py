"""The one round that a peer may have under way. Pure."""

from __future__ import annotations

import math
from collections.abc import Callable

from p2pavg.run.events import Action, RoundFailed, Say, StartRound, Withdraw

RETRY_SECONDS = 0.5


class PendingRound:
    def __init__(self, emit: Callable[[Action], None]) -> None:
        self.round: StartRound | None = None
        self._emit = emit
        self._withdrawn = False
        self._retry_at = -math.inf

    @property
    def has_update(self) -> bool:
        return self.round is not None and self.round.with_update

    @property
    def is_calling(self) -> bool:
        return self.has_update and not self._withdrawn

    def start(self, round_: StartRound, now: float) -> float:
        """Unless one is under way, or has just failed. Return when to be called again, at the latest."""
        if self.round is None:
            if now < self._retry_at:
                return self._retry_at
            self.round, self._withdrawn = round_, False
            self._emit(round_)
        return math.inf

    def withdraw(self) -> None:
        if self.round and not self._withdrawn:
            self._withdrawn = True
            self._emit(Withdraw())

    def on_commit(self) -> None:
        self.round = None

    def on_failure(self, failure: RoundFailed, now: float) -> None:
        self.round = None
        if failure.why:
            self._retry_at = now + RETRY_SECONDS
            self._emit(Say(f"trying again, since {failure.why}"))
