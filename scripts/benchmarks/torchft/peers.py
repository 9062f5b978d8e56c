"""Forks one system's peers, starts them when told to, and writes down what they did. Its own Python runs this."""

import contextlib
import datetime
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which would be timed

from scripts.benchmarks.quality.tasks import rate_factor
from scripts.benchmarks.torchft.plans import PEERS, STEP_SECONDS, TASK, VALUES, Job, Landing, Plan
from scripts.rig.processes import Process

PORT = 7000
TENSORS = 2  # in a fragment: one for each of gloo's threads, which then reduce them side by side
TIMEOUT = datetime.timedelta(minutes=10)


class Seat(NamedTuple):
    rank: int
    ip: str
    first_ip: str


@contextlib.contextmanager
def open_p2pavg(plan: Plan, seat: Seat, tensors: list[torch.nn.Parameter]) -> Iterator[Callable[[], object]]:
    import p2pavg
    from scripts.benchmarks.torchft.offline import CODECS

    settings, key = plan.settings, "a benchmark in namespaces of its own"
    outer = partial(torch.optim.SGD, momentum=settings.momentum, nesterov=bool(settings.momentum))
    with (
        p2pavg.DHT(
            f"{seat.first_ip}:{PORT}", host_maddrs=f"{seat.ip}:{PORT}", same_host_lanes=False, swarm_key=key
        ) as dht,
        p2pavg.DiLoCoOptimizer(
            dht=dht,
            run_id="run",
            batch_size=TASK.batch,
            inner_optimizer=torch.optim.SGD(tensors),
            outer_optimizer=None if settings.momentum is None else outer,
            num_inner_steps=plan.inner_steps,
            num_fragments=settings.fragments,
            overlap_steps=plan.overlap_steps,
            fragment_update_alpha=settings.alpha,
            grad_compression=CODECS[settings.bits](),
            min_peers=PEERS,
            expected_peers=PEERS,
            matchmaking_time=1,
        ) as optimizer,
    ):
        optimizer.state_averager.optimizer.param_groups[0]["lr"] = settings.rate
        optimizer.load_state_from_peers()
        yield optimizer.step


@contextlib.contextmanager
def open_torchft(plan: Plan, seat: Seat, tensors: list[torch.nn.Parameter]) -> Iterator[Callable[[], object]]:
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    with contextlib.ExitStack() as stack:
        if not seat.rank:
            stack.callback(LighthouseServer(f"{seat.ip}:{PORT}", min_replicas=PEERS, quorum_tick_ms=10).shutdown)
        store = torch.distributed.TCPStore(seat.ip, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(TIMEOUT),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=PEERS,
            use_async_quorum=False,  # which its DiLoCo demands
            timeout=TIMEOUT,
            quorum_timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=seat.ip,
            store_port=store.port,
            lighthouse_addr=f"http://{seat.first_ip}:{PORT}",
            replica_id=f"peer{seat.rank}",
            hostname=seat.ip,
            init_sync=False,  # all begin with the same values
            max_retries=0,
        )
        stack.callback(manager.shutdown)
        count = len(tensors) // plan.settings.fragments
        fragments = [torch.nn.ParameterList(tensors[at : at + count]) for at in range(0, len(tensors), count)]
        inner, outer = torch.optim.SGD(tensors), torch.optim.SGD(tensors, plan.settings.rate, 0.9, nesterov=True)
        options = {"fragment_sync_delay": plan.overlap_steps, "fragment_update_alpha": plan.settings.alpha}
        stack.enter_context(DiLoCo(manager, fragments, inner, outer, sync_every=plan.inner_steps, **options))
        manager.start_quorum()  # which connects gloo, before the clock starts

        def step() -> None:
            outer.param_groups[0]["momentum"] = plan.momentum(manager.current_step())
            inner.step()

        yield step


SYSTEMS = {
    "p2pavg": (open_p2pavg, ["p2pavg.optim.diloco", "scripts.benchmarks.torchft.offline"]),
    "torchft": (open_torchft, ["torchft.local_sgd", "torchft.coordination"]),
}


def train(pipe: Connection, job: Job, rank: int) -> None:
    """The model's values are spread over the starts of the system's tensors, and the rest of those is ballast.

    The system's own inner optimizer finds no gradients, so the ballast costs a step nothing, as on a GPU.
    """
    plan, settings = job.plan, job.plan.settings
    model = job.start.clone()[None].requires_grad_()
    inner, examples = torch.optim.AdamW([model], fused=True), torch.load(job.examples, mmap=True)[: plan.steps, rank]
    pieces = model.detach().view(settings.fragments * TENSORS, -1)
    values = VALUES * settings.bits // 32 if settings.system == "torchft" else VALUES
    tensors = [torch.nn.Parameter(torch.zeros(values // len(pieces))) for _ in pieces]
    places = [each.detach()[: pieces.shape[1]] for each in tensors]
    torch._foreach_copy_(places, list(pieces))
    with SYSTEMS[settings.system][0](plan, Seat(rank, job.hosts[rank].ip, job.hosts[0].ip), tensors) as exchange:
        pipe.send(None)
        time.sleep(max((began := pipe.recv()) - time.monotonic(), 0))
        computing = 0.0
        for step, batch in enumerate(examples, start=1):
            started = time.monotonic()
            inner.param_groups[0]["lr"] = TASK.rates["AdamW"] * rate_factor(step - 1, plan.steps)
            inner.zero_grad()
            TASK.losses(model, batch[None]).backward()
            inner.step()
            torch._foreach_copy_(places, list(pieces))
            time.sleep(max(started + STEP_SECONDS - time.monotonic(), 0))
            computing += time.monotonic() - started
            exchange()
            before, after = pieces.clone(), torch.stack(places, out=pieces)
            if step in plan.landings:
                fragment = plan.landings.index(step) % settings.fragments
                shared = ((after - settings.alpha * before) / (1 - settings.alpha)).view(settings.fragments, -1)
                pipe.send(Landing(step, time.monotonic() - began, computing, shared[fragment].tolist()))
        pipe.send(Landing(plan.steps, time.monotonic() - began, computing, model[0].tolist(), is_end=True))
        pipe.recv()  # the others may still need this peer, so it is killed with them


def main() -> None:
    torch.set_num_threads(1)
    system, file, limit = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    jobs: list[Job] = torch.load(file, weights_only=False)
    for module in SYSTEMS[system][1]:
        importlib.import_module(module)
    with contextlib.ExitStack() as stack:
        races = [
            [
                stack.enter_context(Process(f"peer {rank} of {job.plan}", train, job, rank, host=host))
                for rank, host in enumerate(job.hosts)
            ]
            for job in jobs
        ]
        landings: dict[Process, list[Landing]] = {peer: [] for peers in races for peer in peers}
        for peer in landings:
            peer.hear()
        print("ready", flush=True)
        began = float(input())
        for job, peers in zip(jobs, races, strict=True):
            for peer in peers:
                peer.pipe.send(began + job.delay)
        while running := {peer.pipe: peer for peer, own in landings.items() if not (own and own[-1].is_end)}:
            if not (ready := wait(running, max(began + limit - time.monotonic(), 0))):
                break
            for pipe in ready:
                landings[running[pipe]].append(running[pipe].hear())
    torch.save([[landings[peer] for peer in peers] for peers in races], file.with_suffix(".landings"))


if __name__ == "__main__":
    main()
