"""What a site's first rank does between two steps: follow the leading lineage, and end each epoch with a round."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from p2pavg.averaging.control import StepControl, request_of
from p2pavg.matchmaking.lineage import Lineage
from p2pavg.net.identity import PeerID
from p2pavg.optim.catch_up import CatchUp, Missed
from p2pavg.optim.ledger import Ledger
from p2pavg.optim.outcome import Contribution, Outcome
from p2pavg.optim.replica import Replica, digest
from p2pavg.optim.report import EpochReport, report_epoch
from p2pavg.optim.shared_state import SharedState, load_state
from p2pavg.optim.site import Site
from p2pavg.optim.swarm import Swarm

logger = logging.getLogger(__name__)

REPAIR_EPOCHS = 16  # between two downloads for drift, which CPUs that round differently renew in every round
RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Rules:
    load_timeout: float
    verbose: bool
    seek: Callable[[], None]  # moves the scheduler to the ledger's position
    frozen_digest: Callable[[], bytes]


class Epochs:
    def __init__(self, swarm: Swarm, replica: Replica, ledger: Ledger, site: Site, rules: Rules) -> None:
        self.report: EpochReport | None = None
        self.downloads = 0
        self._swarm, self._replica, self._ledger, self._site, self._rules = swarm, replica, ledger, site, rules
        self._frozen_digest = b""
        self._repaired: int | None = None  # the epoch
        self._warned_of_frozen = False
        self._began, self._waited = time.monotonic(), 0.0

    def begin(self) -> bool:
        """Read the model, which trainers may load after they make the optimizer. Return whether it was changed."""
        ledger, replica, swarm = self._ledger, self._replica, self._swarm
        forgotten = ledger.visible and not ledger.step and not replica.matches_model()
        with swarm.changing():
            if forgotten:
                logger.warning("The model's parameters aren't those of the optimizer's checkpoint; taking the latter")
                replica.write_model()
            elif not ledger.visible:
                replica.read_model()
            if ledger.lineage is None:
                ledger.lineage = Lineage(root := digest(replica.shared), root, born=time.time())
            elif not ledger.lineage.head:  # from another library's checkpoint
                ledger.lineage = replace(ledger.lineage, head=digest(replica.shared))
            ledger.visible = True
        self._frozen_digest = self._rules.frozen_digest()
        self._await_news()
        self._began, self._waited = time.monotonic(), 0.0
        return forgotten

    def _await_news(self) -> None:
        """Without a coordinator none comes, and the first round says why."""
        give_up = time.monotonic() + self._swarm.matchmaking_kwargs["request_timeout"] * 2
        while not self._swarm.is_heard and time.monotonic() < give_up:
            self._wait()

    def catch_up(self) -> None:
        while target := self._swarm.ahead():
            self._download(target)

    def end_epoch(self) -> None:
        """Returns with the round applied, or with the state of peers that had gone on without this one."""
        swarm, head, arrived, waited = self._swarm, self._ledger.current.head, time.monotonic(), self._waited
        try:
            while self._ledger.current.head == head:
                control = swarm.attend(contribution := self._contribute())
                match self._await_round(control):
                    case Outcome() as outcome if outcome.parent.head == head:
                        self._commit(outcome, contribution, arrived, waited)
                    case Outcome(parent=target) | (Lineage() as target):
                        self._download(target, control)
                    case None:
                        self._pause()
                        self.catch_up()
        finally:
            swarm.waiting = False
            swarm.publish()

    def _wait(self) -> None:
        self._swarm.wait()
        self._site.tick()

    def _pause(self) -> None:
        until = time.monotonic() + RETRY_SECONDS
        while time.monotonic() < until:
            self._wait()
        self._waited += RETRY_SECONDS

    def _contribute(self) -> Contribution:
        swarm, replica, ledger = self._swarm, self._replica, self._ledger
        swarm.waiting = True
        swarm.publish()
        replica.contribute()
        self._site.tick()
        # The first round of a run has no need of a digest, since the root is one.
        own = digest(replica.shared) if swarm.others and ledger.epoch else b""
        finite = not (ledger.samples or replica.has_copies) or replica.is_finite()
        return Contribution(swarm.name, swarm.lineage, ledger.samples * finite, finite, own, self._frozen_digest)

    def _await_round(self, control: StepControl) -> Outcome | Lineage | None:
        """The round, or a lineage that turns out to be ahead while the step is pending, or None if it failed."""
        started = time.monotonic()
        try:
            while not control.done():
                # Once this peer has promised, those who are ahead may just have applied the same round sooner.
                if (target := self._swarm.ahead()) and not request_of(control).promised:
                    self._waited += time.monotonic() - started
                    return target
                self._wait()
        except BaseException:
            control.cancel()
            raise
        outcome = self._swarm.outcome(control)
        self._waited += outcome.report.seconds["matchmaking"] if outcome else time.monotonic() - started
        return outcome

    def _commit(self, outcome: Outcome, own: Contribution, arrived: float, waited_before: float) -> None:
        ledger, swarm = self._ledger, self._swarm
        with swarm.changing():
            self._apply(outcome, self._replica.buffers)
            ledger.joining = swarm.waiting = False
            ledger.inner_resets += not own.finite
        self._site.tick()
        self._replica.write_model()
        now = time.monotonic()
        computing, exchanging = arrived - self._began - waited_before, now - arrived - (self._waited - waited_before)
        self.report = report_epoch(outcome, (max(computing, 0.0), self._waited, max(exchanging, 0.0)))
        self._began, self._waited = now, 0.0
        self._say("%s", self.report)
        for each in outcome.non_finite:
            logger.warning("Run %r, epoch %d: %s", swarm.prefix, ledger.epoch, each)
        swarm.show_digest(own)
        self._check_frozen(outcome)
        self._repair_drift(outcome, own)

    def _apply(self, outcome: Outcome, mean: Sequence[torch.Tensor]) -> None:
        if outcome.samples:
            self._replica.apply(mean)
        self._ledger.lineage, self._ledger.step, self._ledger.samples = outcome.child, 0, 0
        self._rules.seek()

    def _check_frozen(self, outcome: Outcome) -> None:
        theirs = {peer_id: each.frozen_digest for peer_id, each in outcome.current.items() if each.frozen_digest}
        odd = [outcome.label(peer_id) for peer_id, each in theirs.items() if each != self._frozen_digest]
        if odd and self._frozen_digest and not self._warned_of_frozen:
            self._warned_of_frozen = True
            logger.warning(
                "The frozen parameters here differ from those of %s. They are never sent: load the same on every peer",
                ", ".join(odd),
            )

    def _repair_drift(self, outcome: Outcome, own: Contribution) -> None:
        camps, ledger = outcome.camps(), self._ledger
        due = self._repaired is None or ledger.epoch - self._repaired >= REPAIR_EPOCHS or not own.finite
        if len(camps) < 2 or not due:
            return
        self._repaired = ledger.epoch
        drifted = [peer_id for camp in camps[1:] for peer_id in camp]
        logger.warning(
            "Run %r: the parameters of %s have drifted from those of %s, and are replaced by them. Different "
            "processors may round a step differently; this is repaired at most once in %d epochs",
            *(self._swarm.prefix, ", ".join(map(outcome.label, drifted)), outcome.label(camps[0][0]), REPAIR_EPOCHS),
        )
        if self._swarm.peer_id in drifted:
            downloads = self.downloads
            self._download(ledger.current, among=camps[0])
            if self.downloads == downloads:
                logger.warning(
                    "Run %r: this peer keeps its drifted parameters, since those who have the right ones have gone, "
                    "share no state, or are clients like this one",
                    self._swarm.prefix,
                )

    def _download(
        self, target: Lineage, pending: StepControl | None = None, among: Collection[PeerID] | None = None
    ) -> None:
        started = time.monotonic()
        self._swarm.waiting = False
        try:
            catch_up = CatchUp(self._swarm, self._replica, self._ledger, target, self._rules.load_timeout, among)
        except BaseException:
            if pending:
                pending.cancel()
            raise
        if among is None:
            self._say_behind(target)
        if state := catch_up.run(pending, self._wait):
            self._adopt(state, catch_up.missed, late=among is None)
            self._say("caught up with the others, at %s", self._ledger.current)
        self._swarm.publish()
        self._waited += time.monotonic() - started

    def _say_behind(self, target: Lineage) -> None:
        """Joining is ordinary. Giving up a state that has rounds in it is not."""
        if (own := self._ledger.current).samples:
            prefix = self._swarm.prefix
            logger.warning("Run %r: this peer is stale at %s, and takes the state of those at %s", prefix, own, target)
        elif target.samples:
            self._say("this peer is new, and takes the state of those at %s", target)
        else:
            self._say("this peer has other initial parameters than an earlier one, and takes that one's")

    def _adopt(self, state: SharedState, missed: Sequence[Missed], *, late: bool) -> None:
        ledger = self._ledger
        with self._swarm.changing():
            ledger.inner_resets += state.lineage.root != ledger.current.root
            # Peers that only settle on their initial parameters keep their count, and so end the epoch together.
            ledger.step = 0 if state.lineage.epoch else ledger.step
            ledger.lineage, ledger.samples = state.lineage, 0
            self._rules.seek()
            load_state(self._replica, state)
            for outcome, mean in missed:
                if outcome.parent.head == ledger.current.head:
                    self._apply(outcome, mean)
                    self.report = report_epoch(outcome)
                    self._site.tick()
            ledger.joining = late and ledger.epoch > 0
        self.downloads += 1
        self._swarm.show_digest(None)
        self._replica.write_model()

    def _say(self, message: str, *args: object) -> None:
        unseen = self._rules.verbose and not logger.isEnabledFor(logging.INFO)
        logger.log(logging.WARNING if unseen else logging.INFO, "Run %r, %s", self._swarm.prefix, message % args)
