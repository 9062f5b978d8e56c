"""A process group, as one of its ranks uses it. The simulator replaces this, so every wait and clock is behind it."""

from __future__ import annotations

import datetime
import secrets
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from p2pavg.internals.torch import timeout_of
from p2pavg.optim.site.lines import Lines
from p2pavg.runtime import wait_until_done


def device_for_collectives(backend: str, devices: Sequence[torch.device]) -> torch.device:
    """The model's device before the current one, which is GPU 0 on every rank of a trainer that never sets it."""
    own = [each for each in devices if each.type not in ("cpu", "meta")]
    if own and not all(each.endswith("gloo") for each in backend.split(",")):
        return own[0]
    if "gloo" not in backend and (accelerator := torch.accelerator.current_accelerator()):
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


class Group:
    """Only the trainer's thread makes collectives. One raises RuntimeError if a rank is dead or too late."""

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)
    wait = staticmethod(wait_until_done)

    def __init__(self, group: dist.ProcessGroup, devices: Sequence[torch.device]) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be one that this rank is in, such as dist.group.WORLD, not {group!r}")
        self._group, self.rank = group, group.rank()
        self.ranks = dist.get_process_group_ranks(group)  # their numbers in the job
        self.device = device_for_collectives(dist.get_backend_config(group), devices)
        self.timeout = timeout_of(group)

    def connect(self) -> Lines:
        """A collective. The gloo group is unknown to torch, so it outlives `destroy_process_group`."""
        gloo, size = None, len(self.ranks)
        if size > 1:
            self.broadcast(name := torch.tensor(secrets.randbits(63), dtype=torch.int64, device=self.device))
            store = dist.distributed_c10d.PrefixStore(f"p2pavg/{int(name)}", self._group.get_group_store())
            try:
                gloo = dist.ProcessGroupGloo(store, self.rank, size, datetime.timedelta(seconds=self.timeout))
            except RuntimeError as error:
                error.add_note("p2pavg connects a site's ranks over gloo. Set GLOO_SOCKET_IFNAME to their network's")
                raise
        return Lines(gloo, self.rank, self.ranks)

    def broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, self.ranks[0], self._group)

    def exchange(self, sent: torch.Tensor, sizes: list[int], received: torch.Tensor, expected: list[int]) -> None:
        """An all-to-all of bytes, with the number of them for each rank and from each."""
        dist.all_to_all_single(received, sent, expected, sizes, self._group)

    def mesh(self) -> Any:
        """Of one dimension."""
        return dist.device_mesh.DeviceMesh.from_group(self._group, self.device.type)
