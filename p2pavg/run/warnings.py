"""What a peer tells its user about the run: lost work, what is seldom meant, and why it can't go on. Pure."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping

from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed
from p2pavg.run.clipping import Cut
from p2pavg.run.events import Action, Say
from p2pavg.run.lineage import OF_PARAMETERS, Lineage
from p2pavg.run.messages import Setup
from p2pavg.run.orders import RunOrders
from p2pavg.run.origin import came_late
from p2pavg.run.peers import Peers
from p2pavg.run.position import Position
from p2pavg.run.weighing import Weighing

ABSURD_BATCH = 1000  # times another side's samples a step, which no real machine has
BARREN_EPOCHS = 3
RATE_TOLERANCE = 1e-3
WARNINGS_KEPT = 256
SEVERAL_EPOCHS, EPOCHS_KEPT = 3, 8
LOST_EPOCHS = 2.0  # of a peer's weight, in those


def find_absurdity(own: Lineage | None, others: Peers) -> str | None:
    if own is None or not any(map(own.is_inflated_beside, others.lineages)):
        return None
    for each in others.peers:
        if own.is_inflated_beside(each.lineage) and own.work.batch >= ABSURD_BATCH * each.lineage.work.batch:
            return (
                f"this peer is at {own}, and {each.contact} at {each.lineage}. It would lead only through its batch "
                f"size, of {own.work.batch:,.0f} samples a step against {each.lineage.work.batch:,.0f}. Nothing was "
                "overwritten. Correct the batch size, and start this peer without its checkpoint"
            )
    return None


def find_forgotten(own: Lineage | None, orders: RunOrders) -> str | None:
    if own is None or own.birth not in orders.forgotten:
        return None
    return (
        f"this peer is at {own}, in a run that an owner has had the swarm forget. To go on from there, resume its "
        "checkpoint under another run_id. For a new run under this one, start without the checkpoint"
    )


def find_other_pace(weighing: Weighing, own: PeerID) -> str | None:
    """Peers whose epochs differ in length count other steps. The length of most of those that were there stays."""
    members = {id_: each for id_, each in weighing.current.items() if each.update and each.setup.inner_steps}
    if own not in members or not (ours := members[own].setup).scheduled:
        return None
    votes = Counter(((not each.joining, each.setup.scheduled), each.setup.inner_steps) for each in members.values())
    _, steps = max(votes, key=lambda vote: (vote[0], votes[vote], vote[1]))
    if steps == ours.inner_steps:
        return None
    theirs = listed(weighing.label(id_) for id_, each in members.items() if each.setup.inner_steps == steps)
    return (
        f"num_inner_steps is {ours.inner_steps} here but {steps} on {theirs}, so this peer would have another schedule "
        "and another last step. Use theirs. For peers of different speeds, use all_reduce_strategy=NO_WAIT"
    )


def find_other_latecomer(weighing: Weighing, own: PeerID) -> str | None:
    """A tensor that the model has gained since the start, such as a pruning mask. The first who was there stays."""
    ours = weighing.contributions[own].setup.late
    for peer_id, each in sorted(weighing.current.items(), key=lambda item: item[1].joining):
        if peer_id == own:
            break
        if name := next((name for name, digest in each.setup.late.items() if ours.get(name, digest) != digest), None):
            return f"its model differs from that of {weighing.label(peer_id)}, but {came_late(name)}"
    return None


class Conduct:
    """Whose updates were cut lately. Chance takes a little from anybody, so it also has to add up."""

    def __init__(self, fragments: int) -> None:
        self._fragments = fragments
        self._epochs: deque[dict[int, Mapping[PeerID, Cut]]] = deque(maxlen=EPOCHS_KEPT)  # by fragment
        self._epoch: int | None = None

    def add(self, weighing: Weighing) -> None:
        if weighing.parent:
            if weighing.parent.epoch != self._epoch:
                self._epoch = weighing.parent.epoch
                self._epochs.append({})
            self._epochs[-1][weighing.parent.fragment] = weighing.cuts

    def describe(self, peer_id: PeerID) -> str:
        """Nothing, unless there is enough against it."""
        epochs = [cuts for each in self._epochs if (cuts := [it[peer_id] for it in each.values() if peer_id in it])]
        lost = sum(1 - cut.factor for cuts in epochs for cut in cuts) / self._fragments
        if len(epochs) < SEVERAL_EPOCHS or lost < LOST_EPOCHS:
            return ""
        return f"clipped or dropped in {len(epochs)} of the last {len(self._epochs)} epochs: {epochs[-1][-1].why}"


class Warnings:
    def __init__(self, own: PeerID, fragments: int, emit: Callable[[Action], None]) -> None:
        self._own, self._fragments, self._emit = own, fragments, emit
        self._said: deque[object] = deque(maxlen=WARNINGS_KEPT)
        self._barren = 0  # rounds in a row
        self._conduct = Conduct(fragments)

    def on_adoption(self, old: Position, adopted: Position) -> None:
        """Joining is ordinary. Giving up work, or the weights that the user chose, is not."""
        own, new, unsent = old.current, adopted.current, old.uncounted.samples
        dropped = f". It drops {unsent} samples" if old.done.steps > 1 else ""  # any joiner has taken one step
        if own.forked and not new.forked:
            self._emit(
                Say(
                    f"this peer's checkpoint, of {own}, is from another run_id, and this run has begun without it. "
                    f"It takes the state of those at {new}"
                )
            )
        elif own.samples and new.era > own.era:
            self._emit(Say(f"an owner has rolled the run back. This peer leaves {own}, and takes the state at {new}"))
        elif own.samples:
            shared = old.samples_shared_with(adopted)
            count = f"up to {own.samples + unsent}" if shared is None else own.samples - shared + unsent
            self._emit(
                Say(f"this peer is stale at {own}, and takes the state of those at {new}. It drops {count} samples")
            )
        elif own.root[:OF_PARAMETERS] != new.root[:OF_PARAMETERS]:
            whose = f"the state of those at {new}" if new.rounds else "those of a peer that began earlier"
            self._emit(Say(f"this peer's initial parameters aren't the run's, and are replaced by {whose}{dropped}"))
        else:
            self._emit(Say(f"this peer is new, and takes the state of those at {new}{dropped}", warning=bool(dropped)))

    def on_round(self, weighing: Weighing) -> None:
        self._conduct.add(weighing)
        for key, text in _find_oddities(weighing, self._own, self._conduct).items():
            if key not in self._said:
                self._said.append(key)
                self._emit(Say(text))
        if "weights" not in self._said and (weights := _describe_weights(weighing)):
            self._said.append("weights")
            self._emit(Say(weights, warning=False))

    def find_dead_end(self, weighing: Weighing) -> str | None:
        """A round in which a GradScaler skipped every step says nothing either way."""
        self._barren = 0 if weighing.counted else self._barren + bool(weighing.spoiled)
        if self._barren < BARREN_EPOCHS * self._fragments or not weighing.spoiled:
            return None
        return (
            f"no peer has had a sound update for {BARREN_EPOCHS} epochs: those of "
            f"{listed(map(weighing.label, weighing.spoiled))} are wild, or have a NaN or an infinity. Check the data "
            "and the learning rates, or resume from an earlier checkpoint"
        )


def _find_oddities(weighing: Weighing, own: PeerID, conduct: Conduct) -> dict[object, str]:
    """Warnings, each under a key for which it needs saying only once."""
    warnings: dict[object, str] = {}
    for peer_id in weighing.cuts:
        if record := conduct.describe(peer_id):
            warnings["cut", peer_id] = (
                f"{weighing.label(peer_id)} was {record}. Check its learning rate, the sign of its loss and its data"
            )
    for peer_id, each in weighing.counted.items():
        if others := weighing.outweighed_by(peer_id):
            warnings["weight", peer_id] = (
                f"{weighing.label(peer_id)} has {weighing.share(peer_id):.1%} of the weight, with "
                f"{each.unsent.batch:,.0f} samples a step against {others[0].unsent.batch:,.0f} and "
                f"{each.unsent.steps:,} steps against {others[0].unsent.steps:,}, so the others' work counts for "
                "little. Unless it is that much faster, check its batch size"
            )
    for peer_id, norm in weighing.wild_but_alone().items():
        warnings["norm", weighing.parent] = (
            f"the update of {weighing.label(peer_id)} has a norm of {norm:.3g}, and the usual one lately was at most "
            f"{weighing.recent_norm:.3g}. It counts, since there is no other to compare it to"
        )
    if twins := weighing.twins_with(own):
        warnings["twins", *twins] = (
            f"the updates of {listed(map(weighing.label, twins))} are identical, so they train on the same data and "
            "gain nothing from each other. Choose each one's shard or seed by optimizer.slot"
        )
    theirs = {peer_id: each.setup for peer_id, each in weighing.current.items()}
    return warnings | _compare_setups(weighing.contributions[own].setup, theirs, weighing.label)


def _describe_weights(weighing: Weighing) -> str | None:
    """If those of DiLoCo peers differ, which a trainer that comes from OpenDiLoCo doesn't expect."""
    samples = {peer_id: each.unsent.samples for peer_id, each in weighing.counted.items()}
    if len(set(samples.values())) < 2 or not any(each.setup.inner_steps for each in weighing.counted.values()):
        return None
    most, least = max(samples, key=samples.__getitem__), min(samples, key=samples.__getitem__)
    return (
        f"peers are weighed by their samples, and not equally as in OpenDiLoCo: {weighing.label(most)} counts for "
        f"{samples[most]} in this round, and {weighing.label(least)} for {samples[least]}"
    )


def _other_rates(ours: Setup, theirs: Setup) -> tuple[float, float] | None:
    pairs = zip(ours.rates, theirs.rates, strict=False) if ours.step == theirs.step else ()
    return next((pair for pair in pairs if not math.isclose(*pair, rel_tol=RATE_TOLERANCE)), None)


def _compare_setups(ours: Setup, others: Mapping[PeerID, Setup], label: Callable[[PeerID], str]) -> dict[object, str]:
    """A warning for each kind of difference."""
    warnings: dict[object, str] = {}
    odd = [id_ for id_, each in others.items() if each.inner_steps not in (0, ours.inner_steps)]
    if odd and ours.inner_steps:
        warnings["inner_steps"] = (
            f"num_inner_steps is {ours.inner_steps} here but {others[odd[0]].inner_steps} on {label(odd[0])}, so their "
            "global_step runs apart. To finish together, count epochs by local_epoch"
        )
    for peer_id, each in others.items():
        if rates := _other_rates(ours, each):
            warnings["rates"] = (
                f"the learning rate at step {ours.step} was {rates[0]:.4g} here but {rates[1]:.4g} on "
                f"{label(peer_id)}. Unless that is meant, give all peers the same learning rates and schedule"
            )
    return warnings
