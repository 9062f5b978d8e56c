"""Test hosts in network namespaces, around a switch in a namespace of its own. Needs Linux, root and iproute2.

    with Network() as network:
        slow = network.add_host(mbit=50)
        subprocess.run(slow.command("p2pavg", "dht", "--host-maddrs", f"{slow.ip}:7000", "--data-dir", folder))

    with long_links(3, mbit=100, rtt_ms=80) as hosts:
        ...  # a peer's process calls enter(hosts[rank].namespace), and listens on hosts[rank].ip

No host has a route out, and the machine's own interfaces are left alone. Long links also need a C++ compiler and
/dev/net/tun, but not netem. A NAT needs nftables.
"""

import contextlib
import ctypes
import itertools
import json
import os
import secrets
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CLONE_NEWNET = 0x40000000
MAX_HOSTS = 250
QUEUE_MS = 50  # how much a shaped link buffers before it drops
SHORTEST_QUEUE_MS = 20  # of a long link, by default
BURST_SECONDS = 0.003
MIN_BURST_BYTES = 16 << 10
IDLE_SECONDS = 30
NOBODYS_MAC = "02:ff:ff:ff:ff:ff"
COMPILER = os.environ.get("CXX", "c++")
LONGLINK = Path(__file__).with_name("longlink.cpp")
NAT_RULES = (
    "add table ip nat",
    "add chain ip nat unasked { type filter hook input priority 0; policy drop; }",
    "add chain ip nat forgotten { type filter hook forward priority 0; }",
    "add rule ip nat forgotten ct state invalid drop",
    "add chain ip nat outbound { type nat hook postrouting priority 100; }",
    "add rule ip nat outbound oifname eth0 masquerade",
)


def missing(*, long: bool = False, nat: bool = False) -> str | None:
    """What this machine lacks, if anything."""
    tools = ["ip", "tc", *([COMPILER] if long else []), *(["nft"] if nat else [])]
    if absent := [tool for tool in tools if not shutil.which(tool)]:
        return f"needs {' and '.join(absent)}"
    if long and not Path("/dev/net/tun").exists():
        return "needs /dev/net/tun"
    return "needs root" if os.geteuid() else None


def enter(namespace: str) -> None:
    """Move the calling thread, and those that it starts later, into a host's namespace."""
    with Path("/run/netns", namespace).open("rb") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"can't enter the network namespace {namespace}")


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30, check=False)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr.strip()}")


@dataclass(frozen=True)
class Host:
    namespace: str
    ip: str
    mac: str
    port: str  # its end of the cable, in the switch's namespace

    def command(self, *arguments: str) -> list[str]:
        """The command line that runs a program on this host. The program keeps the process id."""
        return ["ip", "netns", "exec", self.namespace, *arguments]

    def use_cubic(self) -> None:
        """Through its route, since a namespace's default can only be one that the machine allows to every user."""
        _run(f"ip -n {self.namespace} route change 10.77.0.0/24 dev eth0 congctl cubic")

    def use_reno(self) -> None:
        _run(f"ip netns exec {self.namespace} sysctl -w net.ipv4.tcp_congestion_control=reno")

    def traffic(self) -> int:
        """The bytes that it has received so far."""
        command = ["ip", "-n", self.namespace, "-json", "-stats", "link", "show", "eth0"]
        (link,) = json.loads(subprocess.run(command, capture_output=True, timeout=30, check=True).stdout)
        return link["stats64"]["rx"]["bytes"]


class Network:
    def __init__(self) -> None:
        self.hosts: list[Host] = []
        self._switch = f"p2pavg-{secrets.token_hex(4)}"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._cleanup.close)
            self._add_namespace(self._switch)
            self._add_bridge("switch")
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add_host(self, *, mbit: float | None = None) -> Host:
        """`mbit` holds for each direction of its cable."""
        if (number := len(self.hosts) + 1) > MAX_HOSTS:
            raise ValueError(f"a network has room for {MAX_HOSTS} hosts")
        host = Host(f"{self._switch}-{number}", f"10.77.0.{number}", f"02:00:00:00:00:{number:02x}", f"port{number}")
        self._add_namespace(host.namespace)
        self._ip(f"link add {host.port} type veth peer name eth0 address {host.mac} netns {host.namespace}")
        _run(f"ip -n {host.namespace} address add {host.ip}/24 dev eth0")
        _run(f"ip -n {host.namespace} link set eth0 up")
        self._ip(f"link set {host.port} master switch up")
        for other in self.hosts:
            for one, two in ((host, other), (other, host)):
                _run(f"ip -n {one.namespace} neighbour add {two.ip} lladdr {two.mac} dev eth0")
        self.hosts.append(host)
        if mbit:
            self.shape(host, mbit)
        return host

    def add_hosts_behind_nat(self, count: int, *, mbit: float | None = None, **options: bool) -> list[Host]:
        """See `behind_nat`. `mbit` is that of the router's cable."""
        return self._cleanup.enter_context(behind_nat(self.add_host(mbit=mbit), count, **options))

    def set_blocked(self, source: Host, target: Host, blocked: bool) -> None:
        """Lose one host's packets to another, in silence, or deliver them again."""
        mac = NOBODYS_MAC if blocked else target.mac
        _run(f"ip -n {source.namespace} neighbour replace {target.ip} lladdr {mac} dev eth0")

    def shape(self, host: Host, mbit: float) -> None:
        """Limit both directions of a host's cable. Packet headers count."""
        burst = max(round(mbit * 1e6 / 8 * BURST_SECONDS), MIN_BURST_BYTES)
        for namespace, device in ((host.namespace, "eth0"), (self._switch, host.port)):
            bucket = f"tbf rate {mbit}mbit burst {burst} latency {QUEUE_MS}ms"
            _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")

    def set_isolated(self, host: Host, isolated: bool) -> None:
        """Make the switch drop all of a host's packets, in silence, or pass them again."""
        _run(f"bridge -n {self._switch} link set dev {host.port} state {0 if isolated else 3}")

    def _ip(self, arguments: str) -> None:
        _run(f"ip -n {self._switch} {arguments}")

    def _add_namespace(self, name: str) -> None:
        _run(f"ip netns add {name}")
        self._cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {name} link set lo up")

    def _add_bridge(self, name: str) -> None:
        self._ip(f"link add {name} type bridge")
        self._ip(f"link set {name} up")


@contextlib.contextmanager
def behind_nat(
    router: Host, count: int, *, random_ports: bool = False, forgetful: bool = False
) -> Iterator[list[Host]]:
    """Hosts from 192.168.1.2 on, for which `router` masquerades. It drops whatever comes unasked, and has no hairpin.

    With `random_ports` no hole can be punched. A `forgetful` one drops a connection that was idle for `IDLE_SECONDS`.
    """
    settings = ["net.ipv4.ip_forward=1", "net.netfilter.nf_conntrack_tcp_loose=0"]
    settings += [f"net.netfilter.nf_conntrack_tcp_timeout_established={IDLE_SECONDS}"] if forgetful else []
    rules = "; ".join(NAT_RULES) + (" fully-random" if random_ports else "")
    for arguments in ("link add lan type bridge", "address add 192.168.1.1/24 dev lan", "link set lan up"):
        _run(f"ip -n {router.namespace} {arguments}")
    _run(f"ip netns exec {router.namespace} nft {rules}")
    _run(f"ip netns exec {router.namespace} sysctl -w {' '.join(settings)}")
    hosts = [Host(f"{router.namespace}-{at}", f"192.168.1.{at}", router.mac, router.port) for at in range(2, count + 2)]
    with contextlib.ExitStack() as stack:
        for number, host in enumerate(hosts):
            _run(f"ip netns add {host.namespace}")
            stack.callback(_run, f"ip netns delete {host.namespace}")
            _run(f"ip -n {router.namespace} link add lan{number} type veth peer name eth0 netns {host.namespace}")
            _run(f"ip -n {router.namespace} link set lan{number} master lan up")
            for arguments in ("link set lo up", f"address add {host.ip}/24 dev eth0", "link set eth0 up"):
                _run(f"ip -n {host.namespace} {arguments}")
            _run(f"ip -n {host.namespace} route add 10.77.0.0/24 via 192.168.1.1")
        yield hosts


@contextlib.contextmanager
def long_links(
    count: int,
    *,
    mbit: float | Sequence[float],
    rtt_ms: float,
    loss: float = 0,
    up_mbit: float | Sequence[float] | None = None,
    queue_ms: float | None = None,
) -> Iterator[list[Host]]:
    """Hosts that are `rtt_ms` apart, and each receive `mbit`, and send as much or `up_mbit`. Packet headers count.

    A rate is for all hosts, or a list with one for each. Queues hold `queue_ms`, or else a round trip.
    `loss` is the share of frames that is lost in each direction. These hosts are on no `Network`.
    """
    down, up = ([*each] if isinstance(each, Sequence) else [each] * count for each in (mbit, up_mbit or mbit))
    if not (1 <= count <= MAX_HOSTS and min(down + up) > 0 and rtt_ms >= 0 and 0 <= loss < 1):
        raise ValueError(f"there are no links for {count} hosts at {mbit} Mbit/s, {rtt_ms} ms and a loss of {loss}")
    name = f"p2pavg-{secrets.token_hex(4)}"
    hosts = [Host(f"{name}-{number}", f"10.77.0.{number}", mac="", port="") for number in range(1, count + 1)]
    with contextlib.ExitStack() as stack:
        program = Path(stack.enter_context(tempfile.TemporaryDirectory()), "longlink")
        subprocess.run([COMPILER, "-O2", "-std=c++17", LONGLINK, "-o", program], timeout=120, check=True)
        for host in hosts:
            _run(f"ip netns add {host.namespace}")
            stack.callback(_run, f"ip netns delete {host.namespace}")
        # It quits when its standard input ends, so it can't outlive this process.
        ends = itertools.chain(*zip((host.namespace for host in hosts), down, up, strict=True))
        command = [str(each) for each in (program, rtt_ms, queue_ms or max(rtt_ms, SHORTEST_QUEUE_MS), loss, *ends)]
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(process.kill)
        output = process.stdout
        if not (output and select.select([output], [], [], 30)[0] and output.readline()):
            raise RuntimeError("longlink didn't start")
        for host in hosts:
            for arguments in (
                f"address add {host.ip}/24 dev eth0",
                "link set eth0 txqueuelen 10000 up",
                "link set lo up",
            ):
                _run(f"ip -n {host.namespace} {arguments}")
        yield hosts
        if process.poll() is not None:
            raise RuntimeError(f"longlink ended early, with status {process.returncode}")
