"""The blocking face of an averager."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.arguments import check_number, to_float
from p2pavg.averaging.control import StepControl
from p2pavg.averaging.engine import Engine, Sharing, open_engine
from p2pavg.averaging.request import RoundRequest, Signals
from p2pavg.averaging.rounds import describe
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.snapshots import copy_state
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.compression import CompressionBase, NoCompression
from p2pavg.compression.codecs import check_compression
from p2pavg.dht import DHT, get_dht_time
from p2pavg.dht.dht import check_dht
from p2pavg.dht.hivemind_options import check_options
from p2pavg.errors import ShutdownError
from p2pavg.matchmaking.messages import MAX_GATHER
from p2pavg.matchmaking.participant import check_bits
from p2pavg.matchmaking.report import RoundReport
from p2pavg.net import values
from p2pavg.net.identity import PeerID
from p2pavg.runtime import wait_until_done
from p2pavg.service import Background, Service
from p2pavg.state.snapshot import Snapshot

if TYPE_CHECKING:
    import torch

_NO_COMPRESSION = NoCompression()


class AveragingMode(Enum):
    NODE = 0
    CLIENT = 1
    AUX = 2


class DecentralizedAverager(Background[Engine]):
    """Averages the caller's own tensors, in place, with the peers that use the same `prefix`.

    Subclasses may give `step` another signature, so nothing here calls it.
    """

    def __init__(
        self,
        averaged_tensors: Sequence[torch.Tensor],
        dht: DHT,
        *,
        start: bool = True,
        prefix: str,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        initial_group_bits: str = "",
        min_matchmaking_time: float = 5.0,
        request_timeout: float = 3.0,
        averaging_alpha: float = 1.0,
        part_size_bytes: int | None = None,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        sender_timeout: float | None = None,
        reducer_timeout: float | None = None,
        compression: CompressionBase = _NO_COMPRESSION,
        state_compression: CompressionBase = _NO_COMPRESSION,
        tensor_infos: Sequence[Any] | None = None,
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool | None = None,
        client_mode: bool | None = None,
        shutdown_timeout: float = 5,
        straggler_timeout: float = 60.0,
        expected_peers: int | None = None,
        reduce_device: torch.device | str | None = None,
        **hivemind_options: object,
    ) -> None:
        check_options("DecentralizedAverager", hivemind_options)
        check_dht(dht)
        self._settings = settings = Settings(
            prefix=prefix,
            target_group_size=target_group_size,
            min_group_size=min_group_size,
            expected_peers=expected_peers,
            initial_group_bits=initial_group_bits or "",
            min_matchmaking_time=min_matchmaking_time,
            straggler_timeout=straggler_timeout,
            request_timeout=request_timeout,
            shutdown_timeout=shutdown_timeout,
            allreduce_timeout=allreduce_timeout,
            next_chunk_timeout=next_chunk_timeout,
            sender_timeout=sender_timeout,
            reducer_timeout=reducer_timeout,
            averaging_alpha=averaging_alpha,
            bandwidth=bandwidth,
            auxiliary=bool(auxiliary),
            client_mode=bool(client_mode),
        )
        self.dht, self.prefix = dht, prefix
        self._payload = payload = make_payload(
            averaged_tensors,
            compression,
            tensor_infos=tensor_infos,
            chunk_bytes=part_size_bytes,
            reduce_device=reduce_device,
        )
        self._averaged_tensors = payload.tensors
        self.total_size = sum(tensor.numel() for tensor in self._averaged_tensors)
        self.matchmaking_kwargs: dict[str, Any] = {
            name: getattr(settings, name)
            for name in ("prefix", "target_group_size", "min_group_size", "min_matchmaking_time", "request_timeout")
        }
        self._tensor_lock = TensorLock()
        self._tensor_infos = tensor_infos
        self._state_compression = check_compression(state_compression, "state_compression")
        allowed = None if allow_state_sharing is None else bool(allow_state_sharing)
        self._sharing = sharing = Sharing(self._take_snapshot, allowed)
        self._service = Service(
            "averager",
            lambda: open_engine(dht._service.wait(), settings, payload, describe(payload), sharing),
            stop_timeout=settings.shutdown_timeout,
            parent=dht._service,
        )
        if start:
            self.run_in_background()

    @property
    def peer_id(self) -> PeerID:
        return self.dht.peer_id

    @property
    def client_mode(self) -> bool:
        return self._settings.client_mode or not self.dht._listens

    @property
    def mode(self) -> AveragingMode:
        if self._settings.auxiliary:
            return AveragingMode.AUX
        return AveragingMode.CLIENT if self.client_mode else AveragingMode.NODE

    @property
    def last_round(self) -> RoundReport | None:
        """The report of the last round that was applied here."""
        engine = self._service.value
        return engine.rounds.last_round if engine else None

    @property
    def allow_state_sharing(self) -> bool:
        """Whether others may download this peer's state. By default, unless it is a client or auxiliary.

        Under that default it also offers nothing while its path drops large packets.
        """
        return self.mode is AveragingMode.NODE if self._sharing.allowed is None else self._sharing.allowed

    @allow_state_sharing.setter
    def allow_state_sharing(self, allowed: bool) -> None:
        self._sharing.allowed = bool(allowed)

    @property
    def state_sharing_priority(self) -> float:
        """Joiners download from a peer with the highest. Set it to the step or epoch that the state has reached."""
        return self._sharing.priority

    @state_sharing_priority.setter
    def state_sharing_priority(self, priority: float) -> None:
        if not math.isfinite(number := to_float("state_sharing_priority", priority)):
            raise ValueError(f"state_sharing_priority must be finite, not {priority!r}")
        self._sharing.priority = number

    def get_current_state(self) -> tuple[Any, ...]:
        """Override it to return `(metadata, tensors)` or `(metadata, tensors, infos)`, of any shapes and dtypes.

        It runs on a worker thread. Rounds and `get_tensors` change nothing until what it returned has been copied.
        """
        return {"group_key": self.get_group_bits()}, self._averaged_tensors, self._tensor_infos

    def _take_snapshot(self) -> Snapshot:
        with self._tensor_lock.reading():
            snapshot = copy_state(self.get_current_state(), self._state_compression, is_aside=True)
        return snapshot.seal()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Return another peer's `(metadata, tensors)`, or None if nobody shares; with `wait=False`, a future of that.

        It applies nothing. `timeout` bounds a stall of one donor, after which the next is tried, not the download.
        """
        limit = None if timeout is None or timeout == math.inf else check_number("timeout", timeout, zero=False)
        call = self._service.run if wait else self._service.submit
        return call(lambda engine: engine.download_state(limit))

    def get_group_bits(self) -> str:
        return self._service.wait().rounds.matchmaker.participant.bits

    def set_group_bits(self, group_bits: str) -> None:
        check_bits(group_bits)

        async def change(engine: Engine) -> None:
            engine.rounds.matchmaker.participant.move_to(group_bits)

        self._service.run(change)

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        """Hold the lock that a round holds while it exchanges. It is free during matchmaking and until the trigger."""
        nested = self._tensor_lock.held_by_this_thread()  # as inside `get_current_state`
        with self._tensor_lock.writing():
            try:
                yield self._averaged_tensors
            finally:
                self._payload.mark()
                self._sharing.writes += not nested

    def step(
        self,
        gather: Any = None,
        scheduled_time: float | None = None,
        weight: float | None = None,
        timeout: float | None = None,
        allow_retries: bool = True,
        require_trigger: bool = False,
        wait: bool = True,
    ) -> Any:
        """Average with a group, and return `{peer_id: gathered}` for its members, or with `wait=False` a StepControl.

        `timeout` bounds finding a group, anew after each aborted round, and never cuts off a transfer.
        Raises AllreduceException, and the tensors are then untouched.
        """
        if wait and require_trigger:
            raise ValueError("require_trigger=True needs wait=False, or nothing could give the trigger")
        if wait and self._tensor_lock.held_by_this_thread():
            raise RuntimeError("step() would wait for ever inside get_tensors(); call it after the block")
        if len(packed := values.pack(gather)) > MAX_GATHER:
            raise ValueError(f"gather takes {len(packed)} bytes, which is over the limit of {MAX_GATHER}")
        engine, service = self._service.wait(), self._service

        def wake() -> None:
            with contextlib.suppress(ShutdownError):
                service.call_soon(engine.rounds.wake)

        request = RoundRequest(
            payload=self._payload,
            lock=self._tensor_lock,
            gather=packed,
            timeout=math.inf if timeout is None or timeout == math.inf else check_number("timeout", timeout),
            allow_retries=allow_retries,
        )
        signals = Signals(
            weight=1.0 if weight is None else weight,
            scheduled_time=get_dht_time() if scheduled_time is None else scheduled_time,
        )
        control = StepControl(signals, allow_retries, on_trigger=self._payload.mark, on_change=wake)
        if not require_trigger:
            control.allow_allreduce()
        if not wait:
            service.call_soon(engine.submit, request, signals, control)
            return control
        try:
            service.call_soon(engine.submit, request, signals, control)
            return control.result()
        except BaseException:
            if not control.cancel():  # Ctrl-C after `ready`: don't hand back tensors that are about to change
                wait_until_done(control, self._settings.shutdown_timeout)
            raise
