"""When a peer takes the parameters of others on its own lineage, which is a *repair*. Pure.

1. One whose parameters have drifted from those of its lineage's majority does, at most once in `REPAIR_EPOCHS`.
   It doesn't wait for that if it doubts its parameters, or if its update was spoiled.
2. One that resumes does, if it doubts them. So does one with other frozen values, if somebody has the run's.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed
from p2pavg.run.events import Action, Say
from p2pavg.run.peers import Peers
from p2pavg.run.position import Position
from p2pavg.run.weighing import Weighing

REPAIR_EPOCHS = 16  # processors that round differently renew a drift in every round


class Drift:
    def __init__(self, own: PeerID, emit: Callable[[Action], None]) -> None:
        self.donors: list[PeerID] | None = None  # of the repair that is due
        self._own, self._emit = own, emit
        self._repaired = -math.inf  # the epoch

    def on_entry(self, position: Position, others: Peers) -> None:
        heads = [position.lineage.head] if position.lineage else []
        if position.doubtful:
            self.donors = [each.contact.peer_id for each in others.holding(heads)]
        elif position.foreign:
            self.donors = [each.contact.peer_id for each in others.on(heads) if not each.foreign] or None

    def on_round(self, weighing: Weighing, epoch: int) -> None:
        self.donors, camps, own = None, weighing.camps(), self._own
        is_due = not self._repaired <= epoch < self._repaired + REPAIR_EPOCHS  # a rollback lowers the epoch
        if len(camps) < 2 or not (is_due or weighing.current[own].doubtful or own in weighing.spoiled):
            return
        self._repaired, drifted = epoch, [peer_id for camp in camps[1:] for peer_id in camp]
        self.donors = camps[0] if own in drifted else None
        self._emit(
            Say(
                f"the parameters of {listed(map(weighing.label, drifted))} have drifted from those of "
                f"{weighing.label(camps[0][0])}, and are replaced by them. Different processors may round a step "
                f"differently; this is repaired at most once in {REPAIR_EPOCHS} epochs"
            )
        )

    def take_donors(self) -> list[PeerID] | None:
        """A repair is tried once."""
        donors, self.donors = self.donors, None
        return donors
