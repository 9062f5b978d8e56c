"""Sites in the simulator. Each rank is a process with a trainer, and `Group` stands in for the process group.

1. All ranks make the same collectives in the same order, with the same shapes and dtypes. If not, the test fails.
2. A collective ends when the last rank has come, and no signal's handler runs before that.
3. It raises RuntimeError if a rank has died, or hasn't come within the timeout. So does every later one, on all ranks.

tests/optim/site/contract.py holds gloo to 2 and 3 as well. Sharded parameters are real DTensors.
"""

import contextlib
import copy
import pickle
import signal
from collections import defaultdict, deque
from dataclasses import dataclass, field
from unittest import mock

import torch
import trio
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from p2pavg.net.tasks import Signal
from p2pavg.optim.site.lines import RankError
from p2pavg.optim.site.tensors import is_sharded
from p2pavg.runtime import Future, reject, resolve
from tests.dht import swarm
from tests.optim.trainers import BATCH, batch, flat, loss_of, make_model
from tests.sim.learners import Learner, add_learner, as_thread, block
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
        self.timeout = timeout
        self.groups = [Group(self, rank, size) for rank in range(size)]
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
            if dead := [each.rank for each in self.groups if each.is_dead]:
                self._failure = self._failure or f"rank {dead[0]} has died"
            if trio.current_time() >= deadline:
                self._failure = self._failure or f"rank {rank} has timed out in {what}"
            if self._failure:
                raise GroupError(self._failure)
            with trio.move_on_at(min(deadline, trio.current_time() + NOTICE_SECONDS)):
                await collective.done.wait()
        return [collective.parts[each.rank] for each in self.groups]


class Lines:
    """Stands in for `p2pavg.optim.site.lines.Lines`. A request is answered at once, on its sender's stack."""

    def __init__(self, job, rank):
        self._job, self._rank, self._letters, self._news = job, rank, deque(), Signal()
        self._ended, self.is_closed = {}, False

    def start(self, serve, on_end, close):
        self.serve, self._on_end = serve, on_end

    def _others(self):
        groups = self._job.groups
        return {each.rank: each for each in (groups[:1] if self._rank else groups[1:])}

    def _notice(self):
        for rank, each in self._others().items():
            if rank not in self._ended and (each.is_dead or (each.lines and each.lines.is_closed)):
                self._ended[rank] = f"rank {rank} has {'died' if each.is_dead else 'shut down'}"
                self._on_end(rank, each.is_dead)

    async def watch(self):
        while not self.is_closed:
            await trio.sleep(NOTICE_SECONDS)
            self._notice()

    def post(self, rank, letter):
        other = self._job.groups[rank].lines
        other._letters.append((self._rank, _copied(letter)))
        other._news.notify()

    def take(self, seconds):
        async def wait():
            with trio.move_on_after(seconds):
                await self._news.wait()

        if not self._letters:
            self._job.groups[self._rank].waiting(wait)
        self._job.groups[self._rank].run_handler()
        return self._letters.popleft() if self._letters else None

    def ask(self, rank, request):
        self._notice()
        try:
            if rank in self._ended or self.is_closed:
                raise RankError(self._ended.get(rank, "the site was shut down"))
            resolve(answer := Future(), _copied(self._job.groups[rank].lines.serve(_copied(request))))
        except RankError as error:
            reject(answer := Future(), error)
        return answer

    def tell(self, rank, request):
        other = self._job.groups[rank]
        if not (other.is_dead or other.lines.is_closed or self._job.groups[self._rank].is_dead):
            if rank:
                other.lines.serve(_copied(request))
            else:  # it may wait
                other.process.start_soon(as_thread, other.lines.serve, request)

    def close(self):
        self.is_closed = True


def _copied(value):
    return pickle.loads(pickle.dumps(value))


class Group:
    """Stands in for `p2pavg.optim.site.group.Group`. A trainer makes its own collectives on it too."""

    device = torch.device("cpu")
    now = staticmethod(trio.current_time)

    def __init__(self, job, rank, size):
        self.rank, self.ranks, self.timeout = rank, list(range(size)), job.timeout
        self.process = self.lines = None  # once it has started
        self.is_blocked = False
        self.signals = []  # that have come, and whose handlers run at the end of its present wait
        self._job, self._count = job, 0
        self._handlers = {number: each for number in signal.Signals if callable(each := signal.getsignal(number))}

    @property
    def is_dead(self):
        return bool(self.process and self.process.killed)

    def started(self, process):
        self.process = process
        process.start_soon(self.lines.watch)

    def connect(self):
        self.lines = Lines(self._job, self.rank)
        return self.lines

    def sleep(self, seconds):
        self.waiting(trio.sleep, seconds)

    def wait(self, answer, seconds):
        if isinstance(answer, Future):
            return answer.done()
        with self._own_handlers():
            done = answer.wait(seconds)
        self.run_handler()
        return done

    def broadcast(self, tensor):
        what = f"a broadcast of {tensor.dtype}{list(tensor.shape)}"
        tensor.copy_(self.gather(what, tensor.clone())[0])

    def exchange(self, sent, sizes, received, expected):
        parts = [each[self.rank] for each in self.gather("an all-to-all", sent.clone().split(sizes))]
        require(list(map(len, parts)) == expected, IN_STEP, f"rank {self.rank} expected {expected} bytes")
        received.copy_(torch.cat(parts))

    def mesh(self):
        """torch caches by mesh, so each rank's has a name of its own."""
        with mock.patch("torch.distributed.device_mesh.get_rank", return_value=self.rank):
            return DeviceMesh("cpu", self.ranks, mesh_dim_names=(f"of {self.rank}",), _init_backend=False)

    def unshard(self, tensor):
        parts = self.gather(f"a gathering of {tensor.dtype}{list(tensor.shape)}", tensor.to_local().clone())
        return torch.cat(parts, tensor.placements[0].dim)

    @contextlib.contextmanager
    def _own_handlers(self):
        """The ranks share one real process, so each puts aside the signal handlers that it has set while it waits."""
        own = {number: signal.signal(number, each) for number, each in self._handlers.items()}
        try:
            yield
        finally:
            for number, each in own.items():
                signal.signal(number, each)

    def waiting(self, function, *args):
        with self._own_handlers():
            return block(function, *args)

    def run_handler(self):
        """Unless p2pavg defers them."""
        if self.signals and signal.getsignal(signal.SIGINT) is self._handlers[signal.SIGINT]:
            self.signals.pop()()

    def gather(self, what, part):
        self._count, self.is_blocked = self._count + 1, True
        try:
            return self.waiting(self._job.meet, self.rank, self._count, what, part)
        finally:
            self.is_blocked = False

    def shard(self, model, dim=0):
        """As `fully_shard` leaves it. Matrices are cut along `dim`."""
        mesh = self.mesh()
        for module in model.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                module.register_parameter(
                    name,
                    torch.nn.Parameter(
                        _shard(each.detach(), mesh, Shard(dim if each.dim() > 1 else 0)), each.requires_grad
                    ),
                )
        return model

    def whole(self, tensor):
        """A collective, if it is sharded."""
        return self.unshard(tensor.detach()) if is_sharded(tensor) else tensor.detach()


def _shard(whole, mesh, placement):
    return DTensor.from_local(whole, mesh).redistribute(mesh, [placement])


def set_gradient(parameter, whole):
    parameter.grad = _shard(whole, parameter.device_mesh, *parameter.placements) if is_sharded(parameter) else whole


def put_together(models):
    """The parameters of a site's ranks, with no collective. Replicas must have the same bits."""
    for copies in zip(*(each.parameters() for each in models), strict=True):
        if is_sharded(copies[0]):
            yield torch.cat([each.detach().to_local() for each in copies], copies[0].placements[0].dim)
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


async def add_site(world, size=2, *, sharded=False, dim=0, timeout=GROUP_TIMEOUT, make=make_model, index=0, **options):
    """`make()` gives each rank its model. The other options are `add_learner`'s."""
    ranks = Ranks()
    for group in Job(size, timeout).groups:
        scratch, peer = copy.deepcopy(model := make()), await later_rank(world) if group.rank else None
        own = {"model": group.shard(model, dim) if sharded else model, "peer": peer, "process_group": group}
        learner = await add_learner(world, index=index, **own, **options)
        group.started(learner.process)
        ranks.append(Rank(**vars(learner), group=group, scratch=scratch))
    return ranks
