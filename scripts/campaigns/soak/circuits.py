"""What a relay carries and costs, how soon a route is up, and whether a forgetful router ends it."""

import statistics
import time
from contextlib import ExitStack, suppress

import psutil
import torch
import trio

import p2pavg
from p2pavg.dht import DHT
from p2pavg.dht.kademlia import open_kademlia
from p2pavg.dht.settings import read_initial_peers
from p2pavg.errors import NetworkError
from p2pavg.net.connection import Ping
from p2pavg.net.host.system import System
from p2pavg.net.lanes import send_request
from scripts.campaigns.soak.sites import Sites
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import Process, cpu_seconds

MBIT, ROUND_BYTES = 200, 100_000_000
LONG_BYTES, FRAME = 10 << 30, 1 << 20
CIRCUITS, BUSY_SECONDS, MAX_MEMORY = 100, 15, 150 << 20
SINK, DEAF = 1, 2  # mailboxes


def run(options, folder) -> None:
    for check in (_load, _latency, _idleness, _rate):
        check(folder)


def peer(pipe, dht_options: dict, work) -> None:
    """Says its contact. It then serves lanes, or, given the other's contact, says what `work(node, link)` returns."""

    async def read(link, lane, request) -> bool:
        room = memoryview(bytearray(FRAME))
        while size := (await lane.next_frame(FRAME))[1]:
            await lane.read_body_into(room[:size])
        await lane.read_body(0)
        await lane.send(str(lane.arrived).encode())
        return True

    async def ignore(link, lane, request) -> None:
        await trio.sleep_forever()

    async def main() -> None:
        initial_peers, _ = read_initial_peers(dht_options.pop("initial_peers"))
        config = DHT(initial_peers, start=False, **dht_options)._config
        async with open_kademlia(config, System(), initial_peers) as dht:
            dht.node.lanes.handlers |= {SINK: read, DEAF: ignore}
            pipe.send(dht.node.contact)
            pipe.send(await work(dht.node, dht.node.link(await trio.to_thread.run_sync(pipe.recv))))
            await trio.sleep_forever()

    trio.run(main)


def _pair(sites: Sites, hosts: list[netns.Host], work) -> Process:
    """One after the other, so that the second finds the first behind its NAT."""
    contact = sites.start("callee", hosts[0], peer, None).hear()
    caller = sites.start("caller", hosts[1], peer, work)
    caller.hear()
    caller.pipe.send(contact)
    return caller


async def _pour(lane, mailbox: int, size: float) -> int:
    """Return how many bytes have arrived on that lane."""
    await send_request(lane, mailbox, Ping(0.0))
    frame = memoryview(bytes(int(min(FRAME, size))))
    while size > 0:
        await lane.send_bulk(frame, 1)
        size -= len(frame)
    await lane.send(b"")
    return int(await lane.receive())


async def _pour_long(node, link) -> tuple[str, int]:
    lane = await node.lanes.dial(link)
    return lane.route, await _pour(lane, SINK, LONG_BYTES)


async def _pour_wide(node, link) -> list[int]:
    lanes = [await node.lanes.dial(link) for _ in range(CIRCUITS)]
    with trio.move_on_after(BUSY_SECONDS):
        async with trio.open_nursery() as tasks:
            for number, lane in enumerate(lanes):
                tasks.start_soon(_pour, lane, SINK if number else DEAF, float("inf"))
    return [lane.written for lane in lanes]


def _load(folder) -> None:
    with netns.Network() as network, Sites(folder) as sites:
        relay = psutil.Process(sites.seed(network.add_host()).pid)
        hosts = [network.add_hosts_behind_nat(1, random_ports=True)[0] for _ in range(2)]
        caller, peak = _pair(sites, hosts, _pour_wide), 0
        deadline = time.monotonic() + 10 * BUSY_SECONDS
        while not caller.pipe.poll(0.1) and time.monotonic() < deadline:
            peak = max(peak, relay.memory_info().rss)
        stuck, *busy = caller.hear()
        print(
            f"{CIRCUITS} circuits: the relay's memory peaked at {peak / 2**20:.0f} MiB. The one whose reader stopped "
            f"took {stuck / 2**20:.0f} MiB, and the others {min(busy) / 2**20:.0f} to {max(busy) / 2**20:.0f}"
        )
        require(peak < MAX_MEMORY and min(busy) > stuck, "the relay grew, or starved a circuit")
        caller, began, used = _pair(sites, hosts, _pour_long), time.monotonic(), cpu_seconds(relay.pid)
        route, size = caller.hear(600)
        seconds, used = time.monotonic() - began, cpu_seconds(relay.pid) - used
        require(route == "relayed" and size >= LONG_BYTES, f"{size} bytes came by a {route} route")
        print(f"{size / 2**30:.0f} GiB crossed one circuit in {seconds:.0f} s, for {used:.0f} s of the relay's CPU")


async def _time_routes(node, link) -> tuple[str, list[float]]:
    seconds = []
    for _ in range(5):
        link.route, began = None, time.monotonic()  # as if they had never met
        lane = await node.lanes.dial(link)
        seconds.append(time.monotonic() - began)
        await _pour(lane, SINK, 1000)
        lane.close()
        if link.connection:
            link.connection.retire()
        await trio.sleep(0.3)
    return lane.route, seconds


def _latency(folder) -> None:
    for expected in ("punched", "relayed"):
        with netns.long_links(3, mbit=MBIT, rtt_ms=100) as (public, *routers), ExitStack() as lans:
            lan = (netns.behind_nat(router, 1, random_ports=expected == "relayed") for router in routers)
            hosts = [lans.enter_context(each)[0] for each in lan]
            with Sites(folder) as sites:
                sites.seed(public)
                route, seconds = _pair(sites, hosts, _time_routes).hear()
        print(f"At 100 ms a {route} route was up in {min(seconds):.2f} to {max(seconds):.2f} s", flush=True)
        require(route == expected and max(seconds) < 3, f"expected a {expected} route within 3 s")


async def _rest(node, link) -> tuple[str, bool]:
    lane = await node.lanes.dial(link)
    await trio.sleep(2.5 * netns.IDLE_SECONDS)
    with trio.move_on_after(5), suppress(NetworkError):
        return lane.route, await _pour(lane, SINK, 1000) > 1000
    return lane.route, False


def _idleness(folder) -> None:
    with netns.Network() as network, Sites(folder) as sites:
        sites.seed(network.add_host())
        callers = []
        for random_ports in (False, True):
            hosts = [network.add_hosts_behind_nat(1, random_ports=random_ports, forgetful=True)[0] for _ in range(2)]
            callers.append(_pair(sites, hosts, _rest))
        results = [caller.hear() for caller in callers]
    require(results == [("punched", True), ("relayed", True)], f"an idle lane was forgotten: {results}")
    print(f"A punched and a relayed lane worked after {2.5 * netns.IDLE_SECONDS:g} idle seconds", flush=True)


def average(pipe, dht_options: dict) -> None:
    averager = p2pavg.DecentralizedAverager([torch.randn(ROUND_BYTES // 4)], p2pavg.DHT(**dht_options), prefix="rate")
    averager.step()
    for _ in range(3):
        began = time.monotonic()
        averager.step()
        pipe.send(time.monotonic() - began)
    time.sleep(60)


def _rate(folder) -> None:
    with netns.Network() as network, Sites(folder) as sites:
        sites.seed(network.add_host())
        hosts = [network.add_hosts_behind_nat(1, mbit=mbit, random_ports=True)[0] for mbit in (MBIT, 2 * MBIT)]
        peers = [sites.start(name, host, average) for name, host in zip("ab", hosts, strict=True)]
        seconds = statistics.median(max(each.hear() for each in peers) for _ in range(3))
    share = ROUND_BYTES * 8 / seconds / (MBIT * 1e6)
    print(f"A relayed round of {ROUND_BYTES / 1e6:g} MB took {seconds:.2f} s: {share:.0%} of {MBIT} Mbit/s")
    require(share >= 0.85, "that is too slow")
