"""The wire can grow: features are announced, what a later release adds is skipped, and an earlier one is spared it."""

import math

import msgspec
import pytest
import trio

from p2pavg.errors import DialFailure, ProtocolError, Reason, RemoteError
from p2pavg.matchmaking.exclusion import Exclusion, Phase
from p2pavg.matchmaking.messages import Post, Verdict, read_post
from p2pavg.net import dialback, features, wire
from p2pavg.net.address import Address
from p2pavg.net.connection import Bye, Control, Notice, Ping, Pong
from p2pavg.net.dialback import DialBack
from p2pavg.net.features import MAX_FEATURE_NAME, MAX_FEATURES, degraded
from p2pavg.net.identity import Identity
from p2pavg.net.transport import handshake
from p2pavg.net.transport.handshake import Hello
from p2pavg.net.wire import Contact
from tests.diagnose.scenes import diagnose, peer_named
from tests.diagnose.test_crawl import asker
from tests.net.harness import on
from tests.sim.trainers import average, finish, named, start_trainers
from tests.sim.world import simulated

PEER_ID = Identity(bytes(32)).peer_id
TCP, LATER_KIND = Address.of("192.0.2.1", 1), ["relay", "any text", 0, None, "and more"]


@on("memory", "tcp")
async def test_each_end_of_a_connection_or_lane_knows_the_others_features(bench):
    a, b = await bench.node("a", features=("x", "y")), await bench.node("b", features=("y", "z"))
    link = await a.connect(b.contact)
    assert link.features == link.connection.channel.features == {"y", "z"}
    assert b.link(a.contact).features == {"x", "y"}
    assert bench.closing(await a.lanes.dial(link)).features == {"y", "z"}


def test_features_are_optional_and_bounded():
    start = [Contact(PEER_ID, 1, "a", ()), 0, 1.0]
    assert wire.decode(wire.encode(start), Hello).features == ()
    most = ["x" * MAX_FEATURE_NAME] * MAX_FEATURES
    for names in (most, features.FEATURES):
        assert wire.decode(wire.encode([*start, names]), Hello).features == tuple(names)
    for names in ([*most, "x"], [most[0] + "x"], [1]):
        with pytest.raises(ProtocolError):
            wire.decode(wire.encode([*start, names]), Hello)


def test_every_reason_since_the_first_release_has_an_older_one():
    first = set(list(Reason)[: list(Reason).index(Reason.STALE) + 1])
    assert set(features.OLDER_REASON) == set(Reason) - first
    assert set(features.OLDER_REASON.values()) <= first


def test_an_unknown_word_reads_as_its_stand_in_only_from_a_peer():
    sent = {"peer_id": PEER_ID, "name": "a", "phase": "later", "reason": "later", "detail": "why"}
    expected = Exclusion(PEER_ID, "a", Phase.MATCHMAKING, Reason.CANCELLED, "why")
    assert wire.decode(wire.encode(sent), Exclusion) == expected
    assert wire.decode(wire.encode(["later", "why"]), handshake.Refusal).failure is DialFailure.CLOSED
    with pytest.raises(ProtocolError):
        wire.decode(wire.encode(sent | {"reason": 1}), Exclusion)
    with pytest.raises(ValueError, match="not a valid Reason"):
        Reason("later")


def test_an_unknown_kind_of_address_is_dropped():
    contact = wire.decode(wire.encode([PEER_ID, 1, "a", [LATER_KIND, TCP]]), Contact)
    assert contact == Contact(PEER_ID, 1, "a", (TCP,))
    assert wire.decode(wire.encode([[LATER_KIND, TCP], []]), dialback.DIAL_BACK.request).addresses == (TCP,)


@on("memory")
async def test_a_dial_back_to_an_unknown_kind_of_address_is_no_verdict(bench):
    async def answer(link, request):
        return [LATER_KIND]

    a, b = await bench.node("a"), await bench.node("b")
    b.rpc.serve(dialback.DIAL_BACK, answer)
    await a.connect(b.contact)
    before = a.contact
    assert not await DialBack(a).check()
    assert a.contact == before


@on("memory")
async def test_an_unknown_control_message_is_skipped_and_a_damaged_one_is_not(bench):
    a, b = await bench.node("a"), await bench.node("b")
    channel = await bench.raw(a, b)
    for message in ([99, "later", {"x": [1]}], Ping(1.0), [Ping.__struct_config__.tag, "no time"]):
        await channel.send(wire.encode(message))
    assert isinstance(wire.decode(await channel.receive(), Control), Pong)
    assert "malformed message" in wire.decode(await channel.receive(), Bye).complaint


@simulated
async def test_an_unknown_post_or_question_costs_no_connection(world):
    a, b = await start_trainers(world, 2)
    link, mailboxes = a.node.connected(b.id), [each.matchmaker.roster.own.member.mailbox for each in (b, a)]
    link.send(Notice(*mailboxes, msgspec.Raw(wire.encode([1, 1.0, [99, "later"]]))))
    with pytest.raises(RemoteError, match="doesn't know that question"):
        await (await asker(world))(b.peer, [99, "later"])
    await average([a, b])
    assert (a.value, link.resets) == (1.5, 0)
    with pytest.raises(ProtocolError):
        read_post(msgspec.Raw(wire.encode([1, 1.0, [Verdict.__struct_config__.tag, "no nonce"]])))


def test_a_reason_is_degraded_only_for_a_peer_that_lacks_it(monkeypatch):
    def post(reason):
        return Post(1, 1.0, Verdict(1, b"id", False, (Exclusion(PEER_ID, "a", Phase.COMMIT, reason, "stale"),)))

    monkeypatch.setitem(features.OLDER_REASON, Reason.STALE, Reason.LEFT)
    assert degraded(post(Reason.STALE), ()) == post(Reason.LEFT)
    assert degraded(post(Reason.STALE), ["reason/stale"]) == post(Reason.STALE)


@simulated
async def test_members_and_observers_never_hear_a_reason_that_they_lack(world, monkeypatch):
    monkeypatch.setitem(features.OLDER_REASON, Reason.NON_FINITE, Reason.LEFT)  # as if it were new, and unannounced
    a, b, c = await start_trainers(world, 3)
    a.fill(math.nan)
    await finish([each.step() for each in (a, b, c)], 30)
    assert named(b.report) == {"a": "left"}
    await trio.sleep(1)
    (step,) = peer_named(await diagnose(world, world.seed_peer), "a").averagers[0].steps
    assert [each.reason for each in step.excluded] == [Reason.LEFT]
