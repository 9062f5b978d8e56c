"""The peers that have finished together take the best of their checkpoints, or else all keep the run's final model.

1. They are the members of the run's last round. All have to come, since one that doesn't keeps the final model. Nobody
   waits for one that has left or trains on.
2. A first round tells all of each one's best. The one that gains most over the final model wins, since the peers may
   evaluate on different data. If one hasn't evaluated that model, the metrics themselves are compared.
3. In a second round only the winner has a weight, so the mean is its model, bit for bit. All apply that, or none.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from p2pavg.averaging import DecentralizedAverager
from p2pavg.dht import DHT
from p2pavg.errors import P2PAvgError
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.net.identity import PeerID
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.replica.fragments import whole
from p2pavg.optim.site.site import TICK_SECONDS
from p2pavg.run.origin import COMPANION
from p2pavg.runtime import wait_until_done

logger = logging.getLogger(__name__)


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
    """Every rank calls it. `load` puts the checkpoint of `own` into the first rank's model. None for a lone peer."""

    def lead() -> Outcome | None:
        return None if optimizer.dht is None else _Meeting(optimizer, optimizer.dht, timeout).hold(own, load)

    return optimizer._stepper.site.run(lead)


def _to_wire(tensor: torch.Tensor, *, as_bytes: bool) -> torch.Tensor:
    """A mean keeps bytes as they are, where it would spoil large integers and infinities."""
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.reshape(-1).view(torch.uint8).half() if as_bytes or not copy.is_floating_point() else copy


def _from_wire(sent: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    is_as_it_was = sent.shape == like.shape and sent.dtype == like.dtype
    return sent if is_as_it_was else sent.to(torch.uint8).view(like.dtype).reshape(like.shape)


class _Meeting:
    """On a site's first rank."""

    def __init__(self, optimizer: DiLoCoOptimizer, dht: DHT, timeout: float) -> None:
        self._optimizer, self._stepper, self._dht, self._timeout = optimizer, optimizer._stepper, dht, timeout
        self._lineage, report = self._stepper.position.current, self._stepper.report
        if report and report.epoch == self._lineage.epoch:
            self._company = set(report.members) - {dht.peer_id}
        else:  # it has taken the final state from them, or has resumed a run that was over
            holders = self._stepper.others.on([self._lineage.head]) if self._stepper.adoptions else ()
            self._company = {each.contact.peer_id for each in holders}

    def hold(self, own: Offer | None, load: Callable[[], object]) -> Outcome | None:
        if self._company <= self._training_on():
            return None
        try:
            gathered = self._round("offers", [torch.zeros(1, device="cpu")], own and list(own), weight=1.0)
            offers = {id_: msgspec.convert(each, Offer) for id_, each in gathered.items() if each}
            if (winner := choose(offers)) is None:
                return Outcome(None)
            is_own = winner == self._dht.peer_id
            if offers[winner].step != self._stepper.global_step:
                self._transfer(winner, load if is_own else None)
            return Outcome(offers[winner], is_own)
        except (P2PAvgError, msgspec.ValidationError) as error:
            if self._company <= self._training_on():
                return None
            logger.warning(
                "Run %r: its peers couldn't agree on the best checkpoint, so all keep the run's final model: %s",
                self._optimizer.run_id,
                error,
            )
            return Outcome(None)

    def _training_on(self) -> set[PeerID]:
        stepper = self._stepper
        return {
            each.contact.peer_id
            for each in stepper.others.peers
            if stepper.cadence.global_step(each.lineage, each.gauge.step) > stepper.global_step
        }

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

    def _transfer(self, winner: PeerID, load: Callable[[], object] | None) -> None:
        site, model = self._stepper.site, self._stepper.site.model
        moved = sorted(name for name in self._stepper.replica.extras.values if not name.startswith(COMPANION))
        extras = model.plain(moved)
        own = [*(each.detach() for each in model.trainable), *extras.values()]
        as_bytes = [False] * len(model.trainable) + [model.extras[name].parameter is None for name in extras]

        def read() -> list[torch.Tensor]:
            return [_to_wire(each, as_bytes=how) for each, how in zip(own, as_bytes, strict=True)]

        def write(sent: Sequence[torch.Tensor]) -> None:
            values, count = list(map(_from_wire, sent, own)), len(model.trainable)
            site.write(whole([each.numel() for each in model.trainable]), values[:count])
            site.write_extras(dict(zip(extras, values[count:], strict=True)))

        final = read() if load else None
        try:
            if load:
                load()
            if winner not in self._round("model", sent := read(), None, weight=float(load is not None)):
                raise MatchmakingException("the peer that has it has left")
        except P2PAvgError:
            if final:
                write(final)
            raise
        write(sent)
