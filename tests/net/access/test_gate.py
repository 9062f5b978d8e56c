"""Who is let in, on every route, and what a guest can't do. These go through the protocol, with no command's checks."""

import pytest
import trio
from msgspec.structs import replace

from p2pavg.dht import authors
from p2pavg.dht.dht import to_record
from p2pavg.dht.join import JoinError
from p2pavg.dht.messages import STORE, Store, StoreEntry, StoreOutcome
from p2pavg.errors import ConnectionLostError, DialError, DialFailure, NetworkError
from p2pavg.net.access import gate
from p2pavg.net.access.key import Key, Signature
from p2pavg.net.access.orders import MAX_DETAIL, Kind, Order, revocation
from p2pavg.net.connection import NewContact, NewOrders
from p2pavg.net.identity import Identity
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.handshake import Purpose
from tests.dht.swarm import KEY, OTHER_KEY, address_of, guest, start, user_key
from tests.diagnose.scenes import diagnose
from tests.net.harness import ECHO, eventually, on
from tests.net.homes import at_home, bounce, call, node_of, open_lane, start_echoing
from tests.sim.network import EPOCH
from tests.sim.world import simulated, until


async def order(peer, *orders):
    async def add():
        node_of(peer).gate.add(orders)

    await peer.process.run(add)


async def send(one, other, message):
    async def connect_and_send():
        (await node_of(one).connect(node_of(other).contact)).send(message)

    await one.process.run(connect_and_send)
    await trio.sleep(1)


def stubborn(peer):
    """It takes no order, as a guest's own code need not."""
    node_of(peer).gate.add = lambda orders: None
    return peer


def impostors(world):
    """All that can be made of an invitation, but for itself."""
    own = guest(world, "mallory")
    minted = Key(own.psk, own.seed).invite("friend", own.grant.expires, bytes(32))
    return {
        "an owner": Key(own.psk, own.seed, own.owners),
        "its own guest": Key(own.psk, minted.seed, own.owners, minted.grant),
        "renamed": Key(own.psk, own.seed, own.owners, replace(own.grant, name="ana")),
        "prolonged": Key(own.psk, own.seed, own.owners, replace(own.grant, expires=own.grant.expires + 1)),
        "with another's grant": Key(own.psk, own.seed, own.owners, guest(world, "ana").grant),
    }


@pytest.mark.parametrize("purpose", Purpose)
@simulated
async def test_the_pre_shared_key_alone_admits_nobody_in_either_direction(world, purpose):
    seed = await start(world, key=KEY)
    for key in impostors(world).values():
        impostor = await start(world, key=key)
        for one, other in ((impostor, seed), (seed, impostor)):
            with pytest.raises(DialError, match="neither the swarm key nor an invitation"):
                await one.process.run(node_of(one).dialler.dial, address_of(other), purpose)
    assert not node_of(seed).links


@simulated
async def test_an_owners_credential_is_of_no_use_to_another_process_even_with_its_identity(world):
    seed, identity = await start(world, key=KEY), Identity()
    owner = await start(world, seed, key=KEY, identity=identity)
    owner.process.kill()
    thief = await start(world, key=guest(world, "mallory"), identity=identity)
    node_of(thief).dialler._handshaker._credential = node_of(owner).dialler._handshaker._credential
    with pytest.raises(DialError, match="neither the swarm key"):
        await thief.process.run(node_of(thief).dial, address_of(seed))


@simulated
async def test_a_guest_has_no_name_but_its_invitations(world):
    seed = await start(world, key=KEY, name="seed")
    liar, hidden = await start(world, seed, key=guest(world, "mallory"), name="ana"), guest(world, "eve")
    client = await start(world, seed, key=hidden, client=True)
    assert [each.name for each in (await diagnose(world, seed, key=hidden)).peers] == ["eve", "mallory", "seed"]
    await send(liar, seed, NewContact(replace(node_of(liar).contact, name="ana", revision=9)))
    assert {link.contact.name for link in node_of(seed).links.values()} == {"eve", "mallory"}
    for each in (liar, client):
        node_of(each).contact = replace(node_of(each).contact, name="ana")
    assert "ana" not in [each.name for each in (await diagnose(world, seed, key=KEY)).peers]
    for one, other in ((liar, seed), (seed, liar)):
        with pytest.raises(DialError, match="the guest 'mallory' gave another name"):
            await one.process.run(node_of(one).dialler.dial, address_of(other), Purpose.CONTROL)


@pytest.mark.parametrize("kind", Kind)
@simulated
async def test_an_order_that_no_owner_has_signed_is_dropped(world, kind):
    seed, invitation = await start(world, key=KEY), guest(world, "mallory")
    liar, real = await start(world, seed, key=invitation), revocation(KEY, "nobody")
    subject = revocation(KEY, "ana").subject
    for forged in (
        Order.signed(invitation, kind, subject),
        Order.signed(OTHER_KEY, kind, subject),
        Order(kind, subject, b"", real.signature),
        Order(kind, real.subject, b"more", real.signature),
        Order(kind, subject, b"", invitation.grant.signature),
        Order.signed(KEY, kind, subject, bytes(MAX_DETAIL + 1)),
    ):
        await send(liar, seed, NewOrders((forged,)))
    assert node_of(seed).gate.orders == ()
    await send(liar, seed, NewOrders((real,)))  # passing one on is allowed
    assert node_of(seed).gate.orders == (real,)


def test_each_kind_of_order_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(gate, "MAX_ORDERS", 3)
    (own := gate.Gate(KEY, lambda: 0)).add(Order.signed(KEY, Kind.FORGET, bytes([each])) for each in range(5))
    own.add([revocation(KEY, "ana")])
    assert [each.kind for each in own.orders] == [Kind.FORGET] * 3 + [Kind.REVOKE]


@simulated
async def test_orders_of_two_networks_reach_all_once_those_meet(world):
    one, other = await start(world, key=KEY), await start(world, key=KEY)
    peers = [one, other, *[await start(world, each, key=guest(world, "bo"), client=True) for each in (one, other)]]
    await order(one, revocation(KEY, "x"))
    await order(other, revocation(KEY, "y"))
    await one.process.run(node_of(one).dial, address_of(other))
    await until(lambda: all(len(node_of(each).gate.orders) == 2 for each in peers), 0.2)
    assert len({node_of(each).gate.digest for each in peers}) == 1


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("end", ["revoked", "expired"])
@simulated
async def test_a_guests_lanes_end_and_no_route_lets_it_back(world, route, end):
    """The relay hasn't heard, and its clock is behind, so it is the far end's own gate that refuses."""
    seed = stubborn(await start(world, key=KEY, relay=True))
    seed.host.clock_skew, invitation = -1000, guest(world, "mallory", 100 if end == "expired" else 3000)
    ports = "random" if route is Route.RELAYED else "keeps"
    owner = await (
        start_echoing(world, seed, key=KEY) if route is Route.DIRECT else at_home(world, seed, ports=ports, key=KEY)
    )
    is_home = route in (Route.PUNCHED, Route.RELAYED)
    bad = await (
        at_home(world, seed, ports=ports, key=invitation) if is_home else start_echoing(world, seed, key=invitation)
    )
    stubborn(bad).host.clock_skew = -1000
    lanes = [await open_lane(bad, owner), await open_lane(owner, bad)]
    assert lanes[0].route is route
    for lane in lanes:
        await bounce(lane)
    if end == "revoked":
        await order(owner, revocation(KEY, "MALLORY"))
    else:
        await trio.sleep_until(invitation.grant.expires - EPOCH + 0.5)
    for lane in lanes:
        with pytest.raises(ConnectionLostError):
            await bounce(lane)
    for attempt in (open_lane, call):
        for one, other in ((bad, owner), (owner, bad)):
            with pytest.raises(NetworkError):
                await attempt(one, other)
    assert node_of(owner).connected(bad.id) is None


@on("unix")
async def test_a_revoked_guests_lane_on_the_same_host_ends_too(bench):
    owner, bad = await bench.node("owner", key=KEY), await bench.node("bad", key=KEY.invite("bad", 2**35, bytes(32)))
    assert await bad.call(owner.contact, ECHO, b"hi", 5) == b"hi"
    lane = bench.closing(await bad.lanes.dial(link := bad.link(owner.contact)))
    assert not lane.stream.remote_port
    owner.gate.add([revocation(KEY, "bad")])
    with pytest.raises(ConnectionLostError):
        await lane.receive()
    with pytest.raises(DialError, match="revoked"):
        await bad.lanes.dial(link)
    await eventually(lambda: bad.gate.lockout)


@simulated
async def test_a_guest_learns_why_it_is_refused(world):
    seed = await start(world, key=KEY)
    await order(seed, revocation(KEY, "mallory"))
    began = trio.current_time()
    with pytest.raises(JoinError, match="the invitation of 'mallory' has been revoked"):
        await start(world, seed, key=guest(world, "mallory"))
    assert trio.current_time() - began < 0.2
    with pytest.raises(JoinError, match="this invitation is for another swarm"):
        await start(world, seed, key=guest(world, "ana", key=OTHER_KEY))
    (late := world.add_host()).clock_skew = -100
    with pytest.raises(JoinError, match="the invitation of 'bo' expired on 20"):
        await start(world, seed, key=guest(world, "bo", -1), host=late)


@simulated
async def test_a_revoked_guest_isnt_believed_or_shown_and_cant_shut_another_out(world):
    seed = await start(world, key=KEY, name="seed")
    bad, good = [await start(world, seed, key=guest(world, name)) for name in ("mallory", "ana")]
    stubborn(bad)
    await order(seed, revocation(KEY, "mallory"))
    await trio.sleep(1)
    node_of(bad).gate.revocation_of = lambda name: revocation(node_of(bad).gate.key, "ana") if name else None
    with pytest.raises(DialError) as caught:
        await good.process.run(node_of(good).dial, address_of(bad))
    assert (caught.value.failure, node_of(good).gate.lockout) == (DialFailure.NOT_P2PAVG, None)
    del node_of(bad).gate.revocation_of
    diagnosis = await diagnose(world, seed, key=KEY, known=[node_of(bad).contact])
    assert ([each.name for each in diagnosis.peers], diagnosis.findings) == (["ana", "seed"], ())


@simulated
async def test_a_revoked_guests_records_are_void_whoever_holds_them_and_an_expired_ones_stay(world):
    seed = await start(world, key=KEY)
    holder = stubborn(await start(world, seed, key=guest(world, "careless")))
    bad, brief = [await start(world, seed, key=guest(world, *each)) for each in (("mallory", 3000), ("brief", 30))]
    assert await bad.store("key", "junk", 1e6)
    assert await bad.publish("roster", b"junk", 1000)
    assert await brief.store("other", "good")
    await order(seed, revocation(KEY, "mallory"))
    await trio.sleep(40)
    assert holder.holds("key")
    assert (await seed.value("key"), await seed.fetch("roster"), await seed.value("other")) == (None, {}, "good")
    holder.process.kill()
    assert await seed.store("key", "good", 60)


@simulated
async def test_a_guest_cant_write_a_record_as_an_owners_or_anothers(world):
    seed = await start(world, key=KEY)
    liar, key, now = await start(world, seed, key=guest(world, "mallory")), user_key("key"), seed.host.wall_time()
    own = authors.signed(node_of(liar).gate, key, to_record("junk", now + 60), now)
    other = authors.signed(node_of(seed).gate, key, to_record("good", now + 60), now).author
    forged = [Signature(), Signature(own.author.value), replace(own.author, grant=guest(world, "ana").grant), other]
    store = Store([StoreEntry(key, replace(own, author=each), ()) for each in [*forged, own.author]], now)
    receipts = await liar.process.run(node_of(liar).call, node_of(seed).contact, STORE, store, 5)
    assert [each.outcome for each in receipts] == [StoreOutcome.REFUSED] * 4 + [StoreOutcome.STORED]


@simulated
async def test_an_owners_record_that_a_guest_stores_again_lasts_no_longer_than_it_first_did(world):
    seed = await start(world, key=KEY)
    liar, key, now = await start(world, seed, key=guest(world, "mallory")), user_key("key"), seed.host.wall_time()
    old = authors.signed(node_of(seed).gate, key, to_record("old", now + 10), now)
    again = [replace(old, expiration=now + 1e9, lifetime=1e9), replace(old, expiration=now + 1e9)]
    store = Store([StoreEntry(key, each, ()) for each in again], now)
    receipts = await liar.process.run(node_of(liar).call, node_of(seed).contact, STORE, store, 5)
    assert [each.outcome for each in receipts] == [StoreOutcome.REFUSED, StoreOutcome.STORED]
    await trio.sleep(11 + authors.MARGIN_SECONDS)
    assert await seed.value("key") is None
