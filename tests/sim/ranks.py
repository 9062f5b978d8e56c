"""Sites in the simulator. Each rank is a process with a trainer, and `Group` stands in for the process group.

1. All ranks make the same collectives in the same order, with the same shapes and dtypes. If not, the test fails.
2. A collective ends when the last rank has come, and no signal's handler runs before that.
3. It raises RuntimeError if a rank has died, or hasn't come within the timeout. So does every later one, on all ranks.

tests/optim/site/contract.py holds gloo to 2 and 3 as well. Sharded parameters are real DTensors.
"""

import copy
import pickle
import signal
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
import trio
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from p2pavg.optim.site.tensors import is_sharded
from tests.dht import swarm
from tests.optim.trainers import BATCH, batch, flat, loss_of, make_model
from tests.sim.learners import CtrlC, Learner, add_learner, block
from tests.sim.ledger import require

GROUP_TIMEOUT = 5.0
NOTICE_SECONDS = 0.5  # in which a waiting rank notices that another has died
IN_STEP = "a site's ranks act as one"


class GroupError(RuntimeError):
    pass


@dataclass
class _Collective:
    what: str = ""
    parts: dict = field(default_factory=dict)  # by rank
    done: trio.Event = field(default_factory=trio.Event)


class Job:
    """What the ranks of one site share."""

    def __init__(self, size, timeout=GROUP_TIMEOUT):
        self.timeout, self.groups = timeout, [Group(self, rank, size) for rank in range(size)]
        self._collectives, self._failure = defaultdict(_Collective), None

    async def meet(self, rank, number, what, part):
        """Return every rank's part in its collective of that number."""
        if self._failure:
            raise GroupError(self._failure)
        collective, deadline = self._collectives[number], trio.current_time() + self.timeout
        collective.what = collective.what or what
        mismatch = f"rank {rank} is in {what}, and rank {min(collective.parts, default=0)} in {collective.what}"
        require(what == collective.what, IN_STEP, mismatch)
        collective.parts[rank] = part
        if len(collective.parts) == len(self.groups):
            self._collectives.pop(number).done.set()
        while not collective.done.is_set():
            if dead := [each.rank for each in self.groups if each.process and each.process.killed]:
                self._failure = self._failure or f"rank {dead[0]} has died"
            if trio.current_time() >= deadline:
                self._failure = self._failure or f"rank {rank} has timed out in {what}"
            if self._failure:
                raise GroupError(self._failure)
            with trio.move_on_at(min(deadline, trio.current_time() + NOTICE_SECONDS)):
                await collective.done.wait()
        return [collective.parts[each.rank] for each in self.groups]


class Group:
    """Stands in for `p2pavg.optim.site.site.Group`. A trainer makes its own collectives on it too."""

    device = torch.device("cpu")
    now = staticmethod(trio.current_time)

    def __init__(self, job, rank, size):
        self.rank, self.ranks = rank, list(range(size))
        self.process = None  # once it has started
        self.is_blocked = self.is_signalled = False
        self._job, self._count = job, 0
        self._handlers = {number: each for number in signal.Signals if callable(each := signal.getsignal(number))}

    def wait(self, answer, seconds):
        return answer.wait(seconds)

    def broadcast(self, tensor):
        what = f"a broadcast of {tensor.dtype}{list(tensor.shape)}"
        tensor.copy_(self.gather(what, tensor.clone())[0])

    def share(self, value, source):
        sent = self.gather(f"a broadcast of rank {source}'s object", self.rank == source and pickle.dumps(value))
        return value if self.rank == source else pickle.loads(sent[source])

    def unshard(self, tensor):
        return torch.cat(self.gather(f"a gathering of {tensor.dtype}{list(tensor.shape)}", tensor.to_local().clone()))

    def gather(self, what, part):
        """The ranks share one real process, so each puts aside the signal handlers that it has set while it waits."""
        own = {number: signal.signal(number, each) for number, each in self._handlers.items()}
        self._count, self.is_blocked = self._count + 1, True
        try:
            parts = block(self._job.meet, self.rank, self._count, what, part)
        finally:
            self.is_blocked = False
            for number, each in own.items():
                signal.signal(number, each)
        if self.is_signalled:
            self.is_signalled = False
            raise CtrlC
        return parts

    def shard(self, model):
        """As `fully_shard` leaves it. torch caches by mesh, so each rank's has a name of its own."""
        with mock.patch("torch.distributed.device_mesh.get_rank", return_value=self.rank):
            mesh = DeviceMesh("cpu", self.ranks, mesh_dim_names=(f"of {self.rank}",), _init_backend=False)
        for module in model.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, torch.nn.Parameter(_shard(each.detach(), mesh), each.requires_grad))
        return model

    def whole(self, tensor):
        """A collective, if it is sharded."""
        return self.unshard(tensor.detach()) if is_sharded(tensor) else tensor.detach()


def _shard(whole, mesh):
    return DTensor.from_local(whole, mesh).redistribute(mesh, [Shard(0)])


def set_gradient(parameter, whole):
    parameter.grad = _shard(whole, parameter.device_mesh) if is_sharded(parameter) else whole


def put_together(models):
    """The parameters of a site's ranks, with no collective. Replicas must have the same bits."""
    for copies in zip(*(each.parameters() for each in models), strict=True):
        if is_sharded(copies[0]):
            yield torch.cat([each.detach().to_local() for each in copies])
        else:
            require(all(torch.equal(each, copies[0]) for each in copies), IN_STEP, "their parameters differ")
            yield copies[0]


async def later_rank(world):
    """A process with no DHT."""
    return swarm.Peer(await world.spawn(), None)


@dataclass(eq=False, repr=False)
class Rank(Learner):
    """It takes its share of the batch that a `Learner` of its index would, and sums gradients as DDP or FSDP2 do."""

    group: Group = None
    scratch: torch.nn.Module = None  # a whole copy of the model, to compute with
    before_step: object = None  # called between the gradients' sum and the optimizer's step

    def backward(self):
        pairs = list(zip(self.model.parameters(), self.scratch.parameters(), strict=True))
        for own, copied in pairs:
            copied.data, copied.grad = self.group.whole(own), None
        rows = [each.tensor_split(len(self.group.ranks))[self.group.rank] for each in batch(self.index, self.steps)]
        (loss_of(self.scratch, *rows) * len(rows[0]) / BATCH).backward()
        for own, copied in pairs:
            if own.requires_grad:
                set_gradient(own, sum(self.group.gather("the sum of a gradient", copied.grad)))
        if self.before_step:
            self.before_step()


class Ranks(list):
    """Those of one site."""

    @property
    def parameters(self):
        return flat(put_together([each.model for each in self]))

    @property
    def progress(self):
        """All ranks must agree on it."""
        first, *later = ((each.opt.local_epoch, each.opt.global_step, each.opt.param_groups[0]["lr"]) for each in self)
        require(all(each == first for each in later), IN_STEP, f"the first is at {first}, and the others at {later}")
        return first


async def add_site(world, size=2, *, sharded=False, timeout=GROUP_TIMEOUT, make=make_model, index=0, **options):
    """`make()` gives each rank its model. The other options are `add_learner`'s."""
    ranks = Ranks()
    for group in Job(size, timeout).groups:
        scratch, peer = copy.deepcopy(model := make()), await later_rank(world) if group.rank else None
        own = {"model": group.shard(model) if sharded else model, "peer": peer, "process_group": group}
        learner = await add_learner(world, index=index, **own, **options)
        group.process = learner.process
        ranks.append(Rank(**vars(learner), group=group, scratch=scratch))
    return ranks
