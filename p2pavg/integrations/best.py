"""The peers that have finished together take the best of their checkpoints, or else all keep the run's final model.

1. They are the members of the run's last round. All have to come, since one that doesn't keeps the final model. Nobody
   waits for one that has left or trains on.
2. A first round tells all of each one's best. The one that gains most over the final model wins, since the peers may
   evaluate on different data. If one hasn't evaluated that model, the metrics themselves are compared.
3. In further rounds only the winner has a weight, so the mean is its model, bit for bit. Each has a part, since no host
   may have room for the whole. If one fails, it does for all, and they go back to the final model.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from p2pavg.averaging import DecentralizedAverager
from p2pavg.dht import DHT
from p2pavg.errors import P2PAvgError
from p2pavg.integrations.terms import further_on
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.net.identity import PeerID
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.replica.fragments import whole
from p2pavg.optim.site.crew import TICK_SECONDS
from p2pavg.optim.site.shards import Fragment
from p2pavg.optim.site.tensors import as_real, is_sharded, wide
from p2pavg.run.origin import COMPANION
from p2pavg.runtime import wait_until_done

logger = logging.getLogger(__name__)

PART_VALUES = 1 << 26  # and at most one tensor more


class Offer(NamedTuple):
    """A peer's best checkpoint."""

    step: int
    metric: float
    final_metric: float | None  # of the run's final model, on the same data
    greater_is_better: bool


class Outcome(NamedTuple):
    winner: Offer | None  # None if the model is the run's final one for want of an agreement, or of any checkpoint
    is_own: bool = False


def choose(offers: Mapping[PeerID, Offer]) -> PeerID | None:
    are_relative = all(each.final_metric is not None for each in offers.values())

    def merit(peer_id: PeerID) -> tuple[float, int]:
        offer = offers[peer_id]
        gain = offer.metric - (offer.final_metric or 0.0) * are_relative
        return gain if offer.greater_is_better else -gain, offer.step

    return max(sorted(offers), key=merit, default=None)


def agree(optimizer: DiLoCoOptimizer, own: Offer | None, load: Callable[[], object], timeout: float) -> Outcome | None:
    """Every rank calls it, and the first one's `own` counts. None for a lone peer.

    `load` puts that checkpoint into the model: on every rank if the model is sharded, and otherwise on the first.
    """
    site, dht = optimizer._stepper.site, optimizer.dht
    meeting = _Meeting(optimizer, dht, timeout) if dht is not None and site.is_first_rank else None
    outcome = site.run(lambda: meeting.compare(own) if meeting else None)
    if not (outcome and outcome.winner) or outcome.winner.step == optimizer.global_step:
        return outcome
    loads_alone = not any(map(is_sharded, (*site.parameters, *site.model.frozen)))
    if outcome.is_own and not loads_alone:
        load()

    def spread() -> Outcome | None:
        if outcome.is_own and loads_alone:
            load()
        return meeting.spread(outcome) if meeting else None

    return site.run(spread)


def _parts(parameters: Sequence[torch.Tensor]) -> Iterator[Fragment]:
    sizes = [each.numel() for each in parameters]
    ends = list(itertools.accumulate(sizes))
    return (list(part) for _, part in itertools.groupby(whole(sizes), lambda it: ends[it.parameter] // PART_VALUES))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. FSDP2's mixed precision keeps in fp32 what another peer has in 16 bits."""
    return tensor.detach().to("cpu", wide(tensor.dtype), memory_format=torch.contiguous_format, copy=True)


def _to_wire(tensor: torch.Tensor, *, as_bytes: bool) -> torch.Tensor:
    """A mean keeps bytes as they are, where it would spoil large integers and infinities."""
    return tensor.reshape(-1).view(torch.uint8).half() if as_bytes or not tensor.is_floating_point() else tensor


def _from_wire(sent: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    is_as_it_was = sent.shape == like.shape and sent.dtype == like.dtype
    return sent if is_as_it_was else sent.to(torch.uint8).view(like.dtype).reshape(like.shape)


class _Meeting:
    """On a site's first rank."""

    _winner: PeerID  # once the offers are compared
    _final_extras: dict[str, torch.Tensor]  # those that have moved

    def __init__(self, optimizer: DiLoCoOptimizer, dht: DHT, timeout: float) -> None:
        self._optimizer, self._stepper, self._dht, self._timeout = optimizer, optimizer._stepper, dht, timeout
        self._lineage, report = self._stepper.position.current, self._stepper.report
        if report and report.epoch == self._lineage.epoch:
            self._company = set(report.members) - {dht.peer_id}
        else:  # it has taken the final state from them, or has resumed a run that was over
            holders = self._stepper.others.on([self._lineage.head]) if self._stepper.adoptions else ()
            self._company = {each.contact.peer_id for each in holders}

    def compare(self, own: Offer | None) -> Outcome | None:
        if self._company <= self._training_on():
            return None
        try:
            gathered = self._round("offers", [torch.zeros(1, device="cpu")], own and list(own), weight=1.0)
            offers = {id_: msgspec.convert(each, Offer) for id_, each in gathered.items() if each}
        except (P2PAvgError, msgspec.ValidationError) as error:
            return self._give_up(error)
        if (winner := choose(offers)) is None:
            return Outcome(None)
        stepper, self._winner = self._stepper, winner
        moved = (name for name in stepper.replica.extras.values if not name.startswith(COMPANION))
        self._final_extras = stepper.site.read_extras(sorted(stepper.site.model.extras.keys() & moved))
        return Outcome(offers[winner], winner == self._dht.peer_id)

    def spread(self, outcome: Outcome) -> Outcome | None:
        """Once the winner's model has its checkpoint."""
        try:
            self._transfer(self._winner, is_own=outcome.is_own)
        except P2PAvgError as error:
            self._stepper.replica.write_parameters()
            self._stepper.site.write_extras(self._final_extras)
            return self._give_up(error)
        return outcome

    def _give_up(self, error: Exception) -> Outcome | None:
        if self._company <= self._training_on():
            return None
        logger.warning(
            "Run %r: its peers couldn't agree on the best checkpoint, so all keep the run's final model: %s",
            self._optimizer.run_id,
            error,
        )
        return Outcome(None)

    def _training_on(self) -> set[PeerID]:
        return {each.contact.peer_id for each in further_on(self._stepper)}

    def _is_in_vain(self) -> bool:
        others = self._stepper.others
        staying = {each.contact.peer_id for each in others.peers} - self._training_on()
        return others.complete and not self._company <= staying

    def _round(self, phase: str, tensors: Sequence[torch.Tensor], gather: object, weight: float) -> dict[PeerID, Any]:
        with DecentralizedAverager(
            tensors,
            self._dht,
            prefix=f"best {phase} of {self._lineage.head.hex()}",
            min_group_size=len(self._company) + 1,
            min_matchmaking_time=0.0,
            client_mode=self._optimizer.client_mode,
            allow_state_sharing=False,
        ) as averager:
            control = averager.step(gather, weight=weight, timeout=self._timeout, wait=False)
            while not wait_until_done(control, TICK_SECONDS):
                self._stepper.site.tick()
                if self._is_in_vain() and control.cancel():
                    raise MatchmakingException("one of them has left, trains on, or doesn't load its best checkpoint")
            gathered: dict[PeerID, Any] = control.result()
            return gathered

    def _transfer(self, winner: PeerID, *, is_own: bool) -> None:
        site = self._stepper.site
        for number, pieces in enumerate(_parts(site.parameters)):
            values = [_widened(each) for each in site.gather(pieces)]
            self._take(f"model {number}", list(map(as_real, values)), winner, is_own=is_own)
            site.write(pieces, values)
        if own := site.read_extras(list(self._final_extras)):
            slots = site.model.extras
            sent = [_to_wire(each, as_bytes=slots[name].parameter is None) for name, each in own.items()]
            self._take("extras", sent, winner, is_own=is_own)
            site.write_extras(dict(zip(own, map(_from_wire, sent, own.values()), strict=True)))

    def _take(self, phase: str, tensors: Sequence[torch.Tensor], winner: PeerID, *, is_own: bool) -> None:
        if winner not in self._round(phase, tensors, None, weight=float(is_own)):
            raise MatchmakingException("the peer that has it has left")
