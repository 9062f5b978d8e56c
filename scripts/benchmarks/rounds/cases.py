"""What is measured: the payloads, the links, and who competes on them."""

import math
from dataclasses import dataclass, replace

MIB = 1 << 20
Shapes = tuple[tuple[int, ...], ...]


def flat(size: int) -> Shapes:
    return ((size // 4,),)


def gpt2() -> Shapes:
    width = 768
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return ((50257, width), (1024, width), *[*norm, *attention, *norm, *mlp] * 12, *norm)


@dataclass(frozen=True)
class Case:
    title: str
    shapes: Shapes
    systems: tuple[str, ...]
    peers: int = 4
    mbit: tuple[float, ...] = ()  # each peer's link
    rtt_ms: float = 0  # needs equal links
    up_mbit: float | None = None  # where links with a round trip send less than they receive
    loss: float = 0  # the share of frames, on links with a round trip
    cubic: bool = False  # in place of the system's congestion control
    pause: float = 0  # seconds before each round, as in training. TCP then starts slowly again
    warmups: int = 1
    repeats: float = 1  # times the usual number of rounds: brief ones are noisy and cheap, long ones steady and dear

    @property
    def size(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    @property
    def needs_namespaces(self) -> bool:
        return bool(self.mbit)

    @property
    def limit(self) -> float:
        """The least time that the slowest link allows, without packet headers.

        Among equals each peer moves 2 (n - 1) / n payloads each way. One that is much slower still moves one.
        """
        payloads = 2 * (self.peers - 1) / self.peers if len(set(self.mbit)) == 1 else 1
        return payloads * self.size * 8 / ((self.up_mbit or min(self.mbit)) * 1e6)


_OURS = ("p2pavg", "p2pavg-same-host")
_STREAMS = ("tcp-1", "tcp-4")
_LONG = {"systems": ("p2pavg", "gloo"), "warmups": 2, "repeats": 0.6}
_HOME = Case("25 MB, 3 peers, 100 Mbit/s, 80 ms", flat(25 * 10**6), peers=3, mbit=(100,) * 3, rtt_ms=80, **_LONG)
_FAST = Case("400 MB, 2 peers, 1 Gbit/s, 100 ms", flat(400 * 10**6), peers=2, mbit=(1000,) * 2, rtt_ms=100, **_LONG)
CASES = {
    "100mib": Case("100 MiB", flat(100 * MIB), (*_OURS, "gloo", "hivemind", "p2pavg-busy", "gloo-busy")),
    "gpt2": Case("GPT-2, 148 tensors", gpt2(), (*_OURS, "gloo", "gloo-flat")),
    # On its own, or the peers of all five systems would need over 20 GiB at once.
    "gpt2-hivemind": Case("GPT-2, beside Hivemind", gpt2(), ("p2pavg", "hivemind"), repeats=0.6),
    "1mb": Case("1 MB", flat(10**6), (*_OURS, "gloo", "hivemind"), repeats=3),
    "1gib": Case("1 GiB", flat(1024 * MIB), ("p2pavg", "p2pavg-tenth")),
    "even": Case("25 MB, 200 Mbit/s", flat(25 * 10**6), ("p2pavg", "p2pavg-8bit", "gloo", "hivemind"), mbit=(200,) * 4),
    "uneven": Case(
        "25 MB, 400/400/400/50 Mbit/s",
        flat(25 * 10**6),
        ("p2pavg", "gloo", "hivemind"),
        mbit=(400, 400, 400, 50),
        warmups=2,
        repeats=0.6,
    ),
    "far": Case(
        "10 MB, 50 Mbit/s, 100 ms round trip",
        flat(10**7),
        ("p2pavg", "gloo", *_STREAMS),
        mbit=(50,) * 4,
        rtt_ms=100,
        warmups=2,
        repeats=0.6,
    ),
    "home": _HOME,
    "home-lossy": replace(_HOME, title=f"{_HOME.title}, 0.1% loss", loss=0.001),
    "home-paused": replace(_HOME, title=f"{_HOME.title}, 10 s pauses", pause=10),
    "home-cubic": replace(_HOME, title=f"{_HOME.title}, CUBIC", cubic=True),
    "home-cubic-lossy": replace(_HOME, title=f"{_HOME.title}, CUBIC, 0.1% loss", cubic=True, loss=0.001),
    "narrow": Case(
        "10 MB, 100 Mbit/s down and 10 up, 80 ms", flat(10**7), mbit=(100,) * 4, up_mbit=10, rtt_ms=80, **_LONG
    ),
    "fast": _FAST,
    "fast-lossy": replace(_FAST, title=f"{_FAST.title}, 0.1% loss", loss=0.001),
    "fast-cubic": replace(_FAST, title=f"{_FAST.title}, CUBIC", cubic=True),
    "fast-paused": replace(_FAST, title=f"{_FAST.title}, 10 s pauses", pause=10),
    **{
        f"{n}peers": Case(f"100 MiB, {n} peers", flat(100 * MIB), (*_OURS, "gloo"), peers=n, warmups=2)
        for n in (2, 8, 16)
    },
}
