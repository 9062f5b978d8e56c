"""The product with one rule of orders removed, as arguments for `setattr`. The campaign must catch each."""

from p2pavg.net.access.gate import Gate
from p2pavg.net.link import Link
from p2pavg.optim.replica import shared_state
from p2pavg.run.lineage import Lineage
from p2pavg.run.memory import Memory
from p2pavg.seed.folder import Folder
from p2pavg.seed.store import Store
from tests.sim.mutations import leave_at_once, nothing

_end = Link.end


def await_a_guest_that_is_out(self, reason, detail):
    if "invitation" not in detail:
        _end(self, reason, detail)


MUTATIONS = {
    "void-invitations": (Gate, "why_void", nothing),
    "stored-orders": (Folder, "save_order", nothing),
    "out-at-once": (Link, "end", await_a_guest_that_is_out),
    "eras-first": (Lineage, "_standing", property(lambda self: (0, b"", self._origin))),
    "orders-rank": (Lineage, "_standing", property(lambda self: (self.generation, b"", self._origin))),
    "no-undone-history": (Memory, "supersedes", nothing),
    "snapshots-bits": (shared_state, "load", nothing),
    "forgotten-snapshots": (Store, "_remove_forgotten", leave_at_once),
}
