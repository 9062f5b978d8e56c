"""Trainers at 192.168.1.2 behind three real NATs."""

import hashlib
import time
from functools import partial

import torch

import p2pavg
from scripts.campaigns.soak.sites import Sites
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import HANG_SECONDS, Process

WIDTH = 1024
PAYLOAD = 4 * (WIDTH + 1) * WIDTH  # bytes
MBIT = 100


def train(pipe, dht_options: dict, seed: int) -> None:
    """Says the number, the weights, the size and the broken lanes of each epoch."""
    torch.manual_seed(0)
    model = torch.nn.Linear(WIDTH, WIDTH)
    torch.manual_seed(seed)
    optimizer = p2pavg.DiLoCoOptimizer(
        dht=p2pavg.DHT(**dht_options),
        run_id="homes",
        params=model.parameters(),
        batch_size=8,
        num_inner_steps=5,
        inner_optimizer=partial(torch.optim.SGD, lr=0.1),
        outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        expected_peers=2,
    )
    said = None
    while True:
        inputs = torch.randn(8, WIDTH)
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if (report := optimizer.last_round) and report is not said:
            said, weights = report, hashlib.sha256(model.weight.detach().numpy()).hexdigest()
            pipe.send((optimizer.local_epoch, weights, len(report.members), sum(report.resets.values())))
        time.sleep(0.02)


def agree(trainers: list[Process], epochs: int) -> int:
    """Follow them until all have ended so many new epochs with the same weights. Return how many lanes broke."""
    resets = 0

    def hear(trainer: Process) -> tuple[int, str, int]:
        nonlocal resets
        *epoch, broken = trainer.hear()
        resets += broken
        return tuple(epoch)

    for trainer in trainers:
        while trainer.pipe.poll():
            hear(trainer)
    deadline, latest = time.monotonic() + HANG_SECONDS, list(map(hear, trainers))
    while epochs:
        require(time.monotonic() < deadline, f"no epochs of everybody in {HANG_SECONDS:g} s: {latest}")
        if len({(epoch, size) for epoch, _, size in latest}) == 1 and latest[0][2] == len(trainers):
            require(len(set(latest)) == 1, f"their weights differ: {latest}")
            epochs -= 1
        behind = latest.index(min(latest))
        latest[behind] = hear(trainers[behind])
    return resets


def run(options, folder) -> None:
    _punched(folder, options.count or 10)
    _relayed(folder, options.count or 10)


def _punched(folder, epochs: int) -> None:
    with netns.Network() as network, Sites(folder) as sites:
        seed = sites.seed(public := network.add_host())
        hosts = [network.add_hosts_behind_nat(1, mbit=MBIT)[0] for _ in range(3)]
        trainers = [sites.start(name, hosts[at], train, at) for at, name in enumerate("ab")]
        agree(trainers, epochs)
        trainers.append(sites.start("c", hosts[2], train, 2))
        agree(trainers, epochs)
        share = public.traffic() / sum(host.traffic() for host in hosts)
        print(f"Routers that keep ports: 2 trainers, then 3, agree. The seed got {share:.2%} of what they received")
        require(share < 0.05, "too much crossed the seed")
        seed.kill()
        agree(trainers, 4 * epochs)
        trainers.pop(0).kill()
        agree(trainers, epochs)
        print("They agree after the seed's death, and then after the first trainer's", flush=True)


def _relayed(folder, epochs: int) -> None:
    with netns.Network() as network, Sites(folder) as sites:
        relays = {(host := network.add_host()): sites.seed(host) for _ in range(2)}
        hosts = [network.add_hosts_behind_nat(1, mbit=MBIT, random_ports=True)[0] for _ in range(3)]
        trainers = [sites.start(name, hosts[at], train, at) for at, name in enumerate("ab")]
        agree(trainers, epochs)
        trainers.append(sites.start("c", hosts[2], train, 2))
        agree(trainers, epochs)
        notices = sites.logged("cross the relay")
        require(len(notices) == 3, f"not one notice for each trainer: {notices}")
        print(f"Routers with random ports: 2 trainers, then 3, agree. Each said once:\n  {notices[0]}")
        # If c came in the middle of a round, its download started again, or it attended that round with no weight.
        joining = sites.logged("its download starts again") + sites.logged(
            "stale during matchmaking: it is at epoch 0 "
        )
        before, deadline = {host: host.traffic() for host in relays}, time.monotonic() + HANG_SECONDS
        while not (busy := [host for host in relays if host.traffic() - before[host] > PAYLOAD / 2]):
            require(time.monotonic() < deadline, "no relay carries a round")
        relays[busy[0]].kill()
        began = time.monotonic()
        require(agree(trainers, epochs), "the relay's death broke no lane")
        lost = [line for line in sites.logged("without") + sites.logged("aborted") if line not in joining]
        require(not lost, f"a peer was lost: {lost}")
        print(f"A relay was killed in a round. {epochs} epochs of all three took {time.monotonic() - began:.1f} s")
