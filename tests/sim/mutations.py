"""The product with one rule removed, as arguments for `setattr`. The simulation must catch each."""

import dataclasses
import math
import struct

from msgspec.structs import replace

from p2pavg.dht.merge import Merger
from p2pavg.matchmaking import awaiting, blame, commit
from p2pavg.matchmaking.awaiting import Bench
from p2pavg.matchmaking.messages import Awaited
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.path_check import PathCheck
from p2pavg.net.link import Link
from p2pavg.optim.checkpoint.hooks import Checkpoints
from p2pavg.optim.replica import shared_state
from p2pavg.optim.site import tensors
from p2pavg.run import clipping, memory, record, warnings, weighing
from p2pavg.run.catch_up import CatchUp
from p2pavg.run.keeping.scribe import Scribe
from p2pavg.run.lineage import Lineage
from p2pavg.run.memory import Memory
from p2pavg.run.peers import Peers
from p2pavg.run.position import Position
from p2pavg.run.warnings import Warnings
from p2pavg.run.weighing import Weighing
from p2pavg.seed.snapshot_file import Part

_judge, _status, _on_change = commit.judge, Participant.status, Participant.on_coordinator_change
_rank, _strength, _find_fault = Lineage.rank.fget, blame._strength, Weighing._find_fault
_following, _observe, _compute_checksum = Position.following, Memory.observe, Part.compute_checksum


def commit_on_the_first_ready(round_, witnesses, *times):
    if any(each.status and each.status.round_id == round_.id and each.status.ready for each in witnesses.values()):
        return commit.Outcome(commit=True)
    return _judge(round_, witnesses, *times)


def drop_the_staged_result(self, lost):
    self.ready = False
    _on_change(self, lost)


def keep_quiet_about_applied_rounds(self, *args, **options):
    return replace(_status(self, *args, **options), recent=())


def let_latecomers_form_a_group(group):
    group.current = group.live


def let_arrivals_extend_a_wait(group):
    return max(each.added for each in group.live) + group.terms.min_time


def overlook(*, nans):
    def find_fault(self, peer_id):
        update = self.current[peer_id].update
        return None if update and (update.norm is None) == nans else _find_fault(self, peer_id)

    return find_fault


def forget_the_norms(self, advance):
    return dataclasses.replace(_following(self, advance), norms=self.norms)


def stay_finished(old, *args, **options):
    new = record.updated(old, *args, **options)
    return replace(new, finished=old.finished) if old and old.finished and not new.finished else new


async def leave_at_once(*_):
    pass


def nothing(*_):
    return None


MUTATIONS = {
    "meet": (Merger, "send_meet", lambda *_: None),
    "ready-from-all": (commit, "judge", commit_on_the_first_ready),
    "hold": (Participant, "on_coordinator_change", drop_the_staged_result),
    "tell": (Participant, "status", keep_quiet_about_applied_rounds),
    "await": (commit, "undecided", lambda *_: []),
    "one-sequence": (awaiting, "keep_one_sequence", let_latecomers_form_a_group),
    # No work is lost silently.
    "samples-first": (Lineage, "rank", property(lambda self: struct.pack(">Q", self.epoch) + _rank(self))),
    "stepped-first": (Lineage, "rank", property(lambda self: _rank(replace(self, stepped=True)))),
    "unrelated-runs": (Lineage, "is_unrelated_to", nothing),
    "absurd-batch": (Lineage, "is_inflated_beside", nothing),
    "say-what-is-dropped": (Warnings, "on_adoption", nothing),
    "most-of-the-weight": (weighing, "MOST", math.inf),
    "stake": (blame, "_strength", lambda camp: _strength(camp)[1:]),
    "model-digest": (Checkpoints, "_is_model_loaded", nothing),
    # A broken peer costs one timeout, once.
    "idle-once": (Bench, "on_round_elsewhere", nothing),
    "no-extension": (awaiting, "stable_at", let_arrivals_extend_a_wait),
    "bench": (Bench, "declare", lambda *_, **__: Awaited.ALWAYS),
    "two-strikes": (awaiting, "STRIKES", math.inf),
    "slow-come-when-called": (Bench, "would_be_late", nothing),
    "vanished": (Link, "_seems_vanished", nothing),
    "path-check": (PathCheck, "suspect", nothing),
    "keep-the-means": (CatchUp, "on_round", nothing),
    "give-way": (awaiting, "is_deadlocked", nothing),
    # A bad number stays at home.
    "nan": (Weighing, "_find_fault", overlook(nans=True)),
    "wild": (Weighing, "_find_fault", overlook(nans=False)),
    "norm-for-each-step": (Weighing, "_steps", lambda *_: 1),
    "recent-norms": (Position, "following", forget_the_norms),
    "median-norms": (Weighing, "_usual_norm", lambda self, norms: max(norms)),
    "clip": (weighing, "find_cuts", lambda _: {}),
    "yielding": (clipping, "YIELDS", 1),
    "dead-end": (warnings, "BARREN_EPOCHS", math.inf),
    "finite-checkpoint": (tensors, "are_finite", lambda _: True),
    "finite-download": (shared_state, "are_finite", lambda _: True),
    # A run outlives its trainers.
    "barred": (Memory, "bars", nothing),
    "heard-lineages": (Memory, "observe", lambda self, own, _: _observe(self, own, Peers())),
    "handover": (Scribe, "hand_over", leave_at_once),
    "forks-give-way": (Lineage, "_standing", property(lambda self: (*self.era, min(self.samples, 1)))),
    "finished-is-cleared": (memory, "updated", stay_finished),
    "checked-when-served": (Part, "compute_checksum", lambda self: self.manifest.checksum or _compute_checksum(self)),
}
