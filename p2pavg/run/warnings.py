"""What a peer has to tell its user about the run: doubts, lost work, drift, and why it can't go on. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed
from p2pavg.run.doubts import describe_weights, find_doubts
from p2pavg.run.events import Action, Say
from p2pavg.run.lineage import Lineage
from p2pavg.run.peers import Peers
from p2pavg.run.position import Position
from p2pavg.run.weighing import Weighing

BARREN_EPOCHS = 3
REPAIR_EPOCHS = 16  # between two downloads for drift, which processors that round differently renew in every round
DOUBTS_KEPT = 256


def find_absurdity(own: Lineage | None, others: Peers) -> str | None:
    for each in others.peers:
        if own and own.is_absurd_beside(each.lineage):
            return (
                f"this peer is at {own}, and {each.contact} at {each.lineage}. It would lead only through its batch "
                f"size, of {own.work.batch:,.0f} samples a step against {each.lineage.work.batch:,.0f}. Nothing was "
                "overwritten. Correct the batch size, and start this peer without its checkpoint"
            )
    return None


class Health:
    def __init__(self, own: PeerID, fragments: int, emit: Callable[[Action], None]) -> None:
        self._own, self._fragments, self._emit = own, fragments, emit
        self._said: deque[object] = deque(maxlen=DOUBTS_KEPT)
        self._barren = 0  # rounds in a row
        self._repaired: int | None = None  # the epoch

    def on_adoption(self, old: Position, adopted: Position) -> None:
        """Joining is ordinary. Giving up work, or the weights that the user chose, is not."""
        own, new, unsent = old.current, adopted.current, old.uncounted.samples
        dropped = f". It drops {unsent} samples" if old.done.steps > 1 else ""  # any joiner has taken one step
        if own.samples:
            shared = old.samples_shared_with(adopted)
            count = f"up to {own.samples + unsent}" if shared is None else own.samples - shared + unsent
            self._emit(
                Say(f"this peer is stale at {own}, and takes the state of those at {new}. It drops {count} samples")
            )
        elif own.root != new.root:
            whose = f"the state of those at {new}" if new.rounds else "those of a peer that began earlier"
            self._emit(Say(f"this peer's initial parameters aren't the run's, and are replaced by {whose}{dropped}"))
        else:
            self._emit(Say(f"this peer is new, and takes the state of those at {new}{dropped}", warning=bool(dropped)))

    def on_news(self, others: Peers) -> None:
        if twins := [each for each in others.same_slot if ("slot", each.peer_id) not in self._said]:
            self._said.extend(("slot", each.peer_id) for each in twins)
            text = f"{listed(twins)} got slot {others.slot} too, while the network was split or this peer was cut off"
            self._emit(Say(f"{text}. If the slot chooses the data, restart one of them"))

    def on_no_repair(self) -> None:
        self._emit(Say("this peer keeps its drifted parameters, since nobody who has the right ones could give them"))

    def on_round(self, weighing: Weighing) -> None:
        for key, text in find_doubts(weighing, self._own).items():
            if key not in self._said:
                self._said.append(key)
                self._emit(Say(text))
        if "weights" not in self._said and (weights := describe_weights(weighing)):
            self._said.append("weights")
            self._emit(Say(weights, warning=False))

    def find_dead_end(self, weighing: Weighing) -> str | None:
        """A round in which a GradScaler skipped every step says nothing either way."""
        self._barren = 0 if weighing.counted else self._barren + bool(weighing.spoiled)
        if self._barren < BARREN_EPOCHS * self._fragments or not weighing.spoiled:
            return None
        return (
            f"no peer has had a finite update for {BARREN_EPOCHS} epochs: those of "
            f"{listed(map(weighing.label, weighing.spoiled))} have a NaN or an infinity. Check the data and the "
            "learning rates, or resume from an earlier checkpoint"
        )

    def find_drift(self, weighing: Weighing, epoch: int) -> list[PeerID] | None:
        """The peers whose parameters this one should take, if its own have drifted from theirs."""
        camps, own = weighing.camps(), weighing.current[self._own]
        due = self._repaired is None or epoch - self._repaired >= REPAIR_EPOCHS
        if len(camps) < 2 or not (due or own.doubtful or self._own in weighing.spoiled):
            return None
        self._repaired = epoch
        drifted = [peer_id for camp in camps[1:] for peer_id in camp]
        self._emit(
            Say(
                f"the parameters of {listed(map(weighing.label, drifted))} have drifted from those of "
                f"{weighing.label(camps[0][0])}, and are replaced by them. Different processors may round a step "
                f"differently; this is repaired at most once in {REPAIR_EPOCHS} epochs"
            )
        )
        return camps[0] if self._own in drifted else None
