"""An in-memory network of hosts under trio's virtual clock. A `Host` is a p2pavg `Environment`.

Streams behave like TCP: ordered, with a bounded window, and bytes sent into a partition arrive when it heals.

    a frozen process            `Process.freeze()`: its kernel still acknowledges, and accepts connections
    a vanished host             `Host.vanish()`, or `Process.vanish()` for a power cut: no packet in or out
    a path with a small MTU     `Network.drop_large(...)`: a stream stalls at its first write of over `SMALL_PACKET`
    a home link                 `Host.go_home(...)`: a slower uplink, and deep queues in which small packets wait too
    a NAT                       `Network.add_router(...)`, and `add_host(behind=router)`
"""

import itertools
import math
import random
from collections import deque
from types import SimpleNamespace

import trio

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, ListenError
from p2pavg.net.tasks import Signal
from tests.sim.nat import Router

WINDOW = 1 << 20
SEGMENT = 16 << 10  # on a link with a rate, bytes arrive in pieces of this size
SMALL_PACKET = 1200
EPOCH = 1_800_000_000.0
EOF_MARK, RESET_MARK = "closed by the other end", "connection reset by peer"


class Network:
    def __init__(self, seed=0, latency=0.005):
        self.rng = random.Random(seed)
        self.latency = latency  # one way
        self.hosts = {}
        self.routers = {}  # by outside ip
        self.dialling = {}  # (outside ip and port, target's) -> a dial that nothing has answered yet
        self.source_ports = itertools.count()  # shared, so that two hosts of one LAN seldom want the same
        self.delays = {}  # (source ip, target ip) -> latency
        self.blocked = set()  # (source ip, target ip)
        self.narrow = set()  # the same, for paths that drop large packets
        self.streams = {}
        self.changed = Signal()
        self.on_send = None  # called with (stream, byte count) before bytes leave; it may break things
        self._numbers = itertools.count(1)

    def add_host(self, *, dialable=True, behind=None):
        """Behind a router, `ip` only names the host in `delays` and `blocked`, and its address is `local_ip`."""
        host = Host(self, self._next_ip(), dialable, behind)
        self.hosts[host.ip] = host
        return host

    def add_router(self, **options):
        router = Router(self._next_ip(), random.Random(self.rng.getrandbits(64)), **options)
        self.routers[router.ip] = router
        return router

    def _next_ip(self):
        number = next(self._numbers)
        return f"10.0.{number // 250}.{number % 250 + 1}"

    def delay(self, source, target):
        return 0.0 if source is target else self.delays.get((source.ip, target.ip), self.latency) + source.queued_ahead

    def passes(self, source, target):
        return source is target or not (source.vanished or target.vanished or (source.ip, target.ip) in self.blocked)

    def connects(self, one, other):
        return self.passes(one, other) and self.passes(other, one)

    def block(self, sources, targets, *, both_ways=True):
        self.blocked.update(_paths(sources, targets, both_ways))

    def drop_large(self, sources, targets, *, both_ways=True):
        """Handshakes and heartbeats pass. A large write never arrives, nor does what follows it on that stream."""
        self.narrow.update(_paths(sources, targets, both_ways))

    def heal(self):
        """Mend every path. Vanished hosts stay away."""
        self.blocked.clear()
        self.narrow.clear()
        self.retransmit()

    def retransmit(self):
        self.changed.notify()
        for stream in list(self.streams):
            stream.release()

    def reset(self, one, other=None):
        """Reset every connection between two hosts, or all of one host's."""
        for stream in list(one.streams):
            if other in (None, stream.peer.host):
                stream.reset()


def _paths(sources, targets, both_ways):
    pairs = [(source.ip, target.ip) for source, target in itertools.product(sources, targets) if source is not target]
    return pairs + [pair[::-1] for pair in pairs if both_ways]


class Host:
    has_real_sockets = False

    def __init__(self, network, ip, dialable, router=None):
        self.network, self.ip, self.router = network, ip, router
        self.yields_to_loss = ip.endswith(tuple("02468"))  # so that most swarms have both kinds
        self.local_ip = router.plug_in(self) if router else ip
        self.dialable = dialable  # otherwise inbound connections are dropped, and no hole can be punched
        self.rng = random.Random(network.rng.getrandbits(64))
        self.vanished = False
        self.clock_skew = 0.0
        self.max_descriptors = 1 << 20
        self.open_files, self.memory = 0, 500 << 20
        self.rate = math.inf  # bytes a second, each way
        self.up_rate = math.inf  # where that is less
        self.queue_seconds = 0.0  # how far its streams together fill a queue that isn't fair
        self.queued_ahead = 0.0  # seconds of another program's upload, which never drain
        self.forwarded = {}  # outside port -> listening port
        self.listeners = {}
        self.streams = {}
        self.bytes_sent = 0
        self.busy_until = {"up": 0.0, "down": 0.0}
        self._ports = itertools.count(40000)

    def go_home(self, rate, up_rate, queue_seconds):
        self.rate, self.up_rate, self.queue_seconds = rate, up_rate, queue_seconds

    def vanish(self):
        self.vanished = True

    def reappear(self):
        self.vanished = False
        self.network.retransmit()

    def usage(self):
        return self.open_files + len(self.listeners) + len(self.streams), self.memory

    def wall_time(self):
        return EPOCH + trio.current_time() + self.clock_skew

    def local_ips(self):
        return [self.local_ip, "127.0.0.1"]

    async def listen(self, address):
        port = address.port or next(self._ports)
        if port in self.listeners:
            raise ListenError(f"can't listen on {address}: the port is in use")
        self.listeners[port] = Listener(self, port, loopback_only=address.is_loopback)
        return self.listeners[port]

    def reserve_port(self, *, ipv6=False):
        return Port(self, 45000 + next(self.network.source_ports) % 20000)

    async def connect(self, address):
        return await self.reserve_port().connect(address)

    def _reaches(self, target):
        return target.dialable and self.network.connects(self, target)

    def listen_same_host(self, name):
        return None

    async def connect_same_host(self, name):
        return None

    async def compute(self, size, function, *args):
        return function(*args)

    def close_sockets(self):
        """What the kernel does when a process dies."""
        for each in [*self.listeners.values(), *self.streams]:
            each.close()


class Port:
    def __init__(self, host, number):
        self.host, self.number = host, number

    def close(self):
        pass

    async def connect(self, address):
        host, network = self.host, self.host.network
        if address.kind.startswith("dns") and not address.is_loopback:
            raise DialError(DialFailure.UNRESOLVED, "the host name doesn't resolve")
        there = ("127.0.0.1" if address.is_loopback else address.host, address.port)
        here = ("127.0.0.1" if address.is_loopback else host.local_ip, self.number)
        if host.router and not address.is_loopback and address.host not in host.router.lan:
            here = (host.router.ip, host.router.translate(host, self.number, there))
        network.dialling[here, there] = dial = SimpleNamespace(port=self, stream=None)
        try:
            while not (dial.stream or self._cross(dial, here, there)):
                target, port = self._find(address)
                if target and (target is host or host._reaches(target)):
                    break
                await network.changed.wait()
            target = dial.stream.peer.host if dial.stream else target
            await trio.sleep(network.delay(host, target) + network.delay(target, host))
        except BaseException:
            if dial.stream:
                dial.stream.close()
            raise
        finally:
            network.dialling.pop((here, there), None)
        return dial.stream or self._accept(target, port, here, there)

    def _find(self, address):
        """The host and port that a packet for `address` gets to, if any."""
        host, network = self.host, self.host.network
        if address.is_loopback:
            return host, host.forwarded.get(address.port, address.port)
        if host.router and address.host in host.router.lan:
            return host.router.lan[address.host], address.port
        if router := network.routers.get(address.host):
            passable = router is not host.router or router.hairpin
            return router.forwarded.get(address.port, (None, None)) if passable else (None, None)
        target = network.hosts.get(address.host)
        if target is None or target.router:
            return None, None
        return target, target.forwarded.get(address.port, address.port)

    def _cross(self, dial, here, there):
        """TCP's simultaneous open."""
        host, other = self.host, self.host.network.dialling.get((there, here))
        if other is None or other is dial or other.stream:
            return False
        target = other.port.host
        if host.router and host.router is target.router and not host.router.hairpin:
            return False
        if not (host._reaches(target) and target._reaches(host)):
            return False
        dial.stream, other.stream = _pair(Stream(host, there, self.number), Stream(target, here, other.port.number))
        host.network.changed.notify()
        return True

    def _accept(self, target, port, here, there):
        listener = target.listeners.get(port)
        if listener is None or (listener.loopback_only and there[0] != "127.0.0.1"):
            raise DialError(DialFailure.REFUSED, "connection refused: nothing listens on that port")
        ours, theirs = _pair(Stream(self.host, there, self.number), Stream(target, here, port))
        listener.backlog.append(theirs)
        listener.arrived.notify()
        return ours


def _pair(one, other):
    one.peer, other.peer = other, one
    routers = {one.host.router, other.host.router}
    if len(routers) == 2:
        one.idle_timeout = other.idle_timeout = min(router.idle_timeout for router in routers if router)
    return one, other


class Listener:
    def __init__(self, host, port, loopback_only):
        self.host, self.port, self.loopback_only = host, port, loopback_only
        self.backlog = deque()
        self.arrived = Signal()

    async def accept(self):
        await trio.lowlevel.checkpoint()
        while not self.backlog:
            await self.arrived.wait()
        return self.backlog.popleft()

    def close(self):
        if self.host.listeners.get(self.port) is self:
            del self.host.listeners[self.port]
        while self.backlog:
            self.backlog.popleft().close()


class Stream:
    peer_pid = None

    def __init__(self, host, remote, local_port):
        self.host, self.peer = host, None
        (self.remote_ip, self.remote_port), self.local_port = remote, local_port
        self.idle_timeout, self._active = math.inf, trio.current_time()
        self.closed = False
        self.received = 0
        self._inbox = deque()  # [arrival time, bytes or a mark]
        self._broken_at = math.inf
        self._reading = None  # the cancel scope of a task that waits for bytes
        self._held = []  # sent into a partition
        self._unread = 0  # bytes that we sent and the peer hasn't taken
        self._changed = Signal()
        host.streams[self] = host.network.streams[self] = None

    @property
    def window(self):
        """On a link with a rate, congestion control keeps one stream from starving the others."""
        host, other = self.host, self.peer.host
        if not (seconds := max(host.queue_seconds, other.queue_seconds)):
            return int(min(WINDOW, max(host.rate / 4, 4096), max(other.rate / 4, 4096)))
        sending = sum(each is self or each._unread > SMALL_PACKET for each in host.streams)
        receiving = sum(each is self.peer or each.peer._unread > SMALL_PACKET for each in other.streams)
        share = min(min(host.rate, host.up_rate) / max(sending, 1), other.rate / max(receiving, 1))
        return int(min(4 * WINDOW, max(share * seconds, 4096)))

    def try_send(self, data):
        if self.host.network.on_send:
            self.host.network.on_send(self, len(data))
        self._check_open()
        if self.peer.closed:
            self._provoke_reset()
            return len(data)
        count = min(len(data), max(self.window - self._unread, 0))
        self._unread += count
        self.host.bytes_sent += count
        step = SEGMENT if min(self.host.rate, self.peer.host.rate) < math.inf else WINDOW
        for start in range(0, count, step):
            self._transmit(bytes(data[start : min(start + step, count)]))
        return count

    def descriptor(self):
        return None

    def begin_bulk(self, *, near):
        pass

    def backlog(self):
        """For a flow's throttle. Here an acknowledgement takes no time, so a round trip is the way there."""
        flying = 0 if self.closed else self.unacknowledged()
        return 0, flying, self.host.network.delay(self.host, self.peer.host)

    def unacknowledged(self):
        self._check_open()
        now = trio.current_time()
        on_their_way = [*self._held, *(item for arrival, item in self.peer._inbox if arrival > now)]
        return sum(len(item) for item in on_their_way if isinstance(item, bytes))

    def is_unanswered(self):
        return bool(self._held) or self._is_forgotten() or not self.host.network.connects(self.host, self.peer.host)

    def _is_forgotten(self):
        """By a router on its way, for good. TCP's keep-alives aren't modelled, so this is the worse case."""
        return trio.current_time() - self._active > self.idle_timeout

    def _provoke_reset(self):
        """Bytes for a closed socket vanish, and a round trip later sending fails."""
        network, ends = self.host.network, (self.host, self.peer.host)
        if trio.current_time() >= self._broken_at:
            raise ConnectionLostError("broken pipe")
        if network.connects(*ends) and not self._is_forgotten():
            round_trip = network.delay(*ends) + network.delay(*ends[::-1])
            self._broken_at = min(self._broken_at, trio.current_time() + round_trip)

    def _transmit(self, item):
        network, source, target = self.host.network, self.host, self.peer.host
        too_large = len(item) > SMALL_PACKET and (source.ip, target.ip) in network.narrow
        if self._held or too_large or self._is_forgotten() or not network.passes(source, target):
            self._held.append(item)
            return
        arrival = self._active = self.peer._active = trio.current_time()
        for host, way, rate in ((source, "up", min(source.rate, source.up_rate)), (target, "down", target.rate)):
            # Small messages skip the queue, as they do under fair queueing.
            if rate < math.inf and (len(item) > 1024 or host.queue_seconds):
                host.busy_until[way] = max(host.busy_until[way], trio.current_time()) + len(item) / rate
                arrival = max(arrival, host.busy_until[way])
        self.peer._inbox.append([arrival + network.delay(source, target), item])
        if len(self.peer._inbox) == 1 and self.peer._reading:
            self.peer._reading.deadline = self.peer._inbox[0][0]

    def release(self):
        held, self._held = self._held, []
        for item in held:
            self._transmit(item)
        if self.closed and not self._held:
            self.host.network.streams.pop(self, None)

    def try_receive(self, limit):
        self._check_open()
        data, now = b"", trio.current_time()
        while len(data) < limit and self._inbox and self._inbox[0][0] <= now:
            entry = self._inbox[0]
            if isinstance(entry[1], str):
                if not data:
                    raise ConnectionLostError(entry[1])
                break
            room = limit - len(data)
            data += entry[1][:room]
            entry[1] = entry[1][room:]
            if not entry[1]:
                self._inbox.popleft()
        if data:
            self.received += len(data)
            if self.host.queue_seconds or self.peer.host.queue_seconds or self.peer._unread >= self.peer.window:
                self.peer._changed.notify()
            self.peer._unread -= len(data)
        return data

    def try_receive_into(self, buffer):
        data = self.try_receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    async def wait_readable(self):
        self._check_open()
        if self._reading:
            raise trio.BusyResourceError("another task is already waiting to read this stream")
        # The sender moves this deadline, so a message costs its reader one wake-up and not two.
        try:
            with trio.CancelScope(deadline=self._inbox[0][0] if self._inbox else math.inf) as self._reading:
                await trio.sleep_forever()
        finally:
            self._reading = None
        self._check_open()

    async def wait_writable(self):
        await trio.lowlevel.checkpoint()
        while not self.closed and not self.peer.closed and self._unread >= self.window:
            await self._changed.wait()
        self._check_open()

    def _check_open(self):
        if self.closed:
            raise ConnectionLostError(self.closed)

    def close(self):
        if not self.closed:
            self._transmit(EOF_MARK)
            self._end("closed at this end")

    def reset(self):
        """Both ends fail at once, and what was on its way is lost."""
        for end in (self, self.peer):
            end._held.clear()
            end._end(RESET_MARK)

    def _end(self, why):
        self.closed = self.closed or why
        self._inbox.clear()
        if self._reading:
            self._reading.cancel()
        self.host.streams.pop(self, None)
        if not self._held:
            self.host.network.streams.pop(self, None)
        self._changed.notify()
        self.peer._changed.notify()
