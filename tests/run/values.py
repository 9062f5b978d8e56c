"""Plain values for tests of a run's rules."""

from p2pavg.net.identity import Identity
from p2pavg.net.wire import Contact
from p2pavg.run.events import DownloadEnded, SharedState
from p2pavg.run.header import Header
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.messages import Contribution, Update

A, B, C = (Contact(Identity(name.encode() * 32).peer_id, 1, name, ()) for name in "abc")
START = Lineage(b"root", b"root")
LATER = START.after(b"first", Tally(8, 64), 1)


def arrival(lineage, *held):
    return DownloadEnded(SharedState(Header(lineage, ((),), None, (), 0, None, b"", False), held, (), None))


def contribution(lineage=START, norm=1.0, *, steps=4, digest=b"", max_ratio=20, **more):
    work = Tally(steps, 8 * steps)
    return Contribution("peer", lineage, Update(norm, digest), work, work, max_ratio, **more)
