"""The board's editions and sums, and packed messages."""

import random
import zlib

import pytest

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking import packing
from p2pavg.matchmaking.board import BLANK, Edition, Sums
from p2pavg.matchmaking.messages import MAX_KEYS, MAX_MEMBERS, Changes, Entry, Gauge, Packed, Presence
from p2pavg.net import wire
from tests.matchmaking.standings import member


def entries(mailboxes, note=b""):
    return {mailbox: Entry(b"schema", 0, note, mailbox) for mailbox in mailboxes}


def test_changes_bring_any_edition_up_to_any_other():
    rng, editions = random.Random(0), [BLANK]
    for number in range(1, 12):
        members = {mailbox: member(mailbox) for mailbox in rng.sample(range(6), rng.randrange(7))}
        editions.append(Edition(number, members, entries(rng.sample(range(99), 50), rng.choice([b"a", b"b"]) * 99)))
    for old in editions:
        assert old.since(old) == Changes({}, {})
        for new in editions:
            sent = wire.decode(wire.encode(packing.pack(new.since(old))), Changes | Packed)
            assert old.changed(new.number, packing.unpack(sent, Changes)) == new


def test_a_board_cannot_grow_beyond_a_roster():
    with pytest.raises(ProtocolError, match="over 1024 members"):
        Edition(1, {}, entries(range(MAX_MEMBERS))).changed(2, Changes({}, entries([MAX_MEMBERS])))


def test_a_member_gets_the_others_gauges_for_its_own_key_and_the_leading_ones():
    rng, presences = random.Random(0), {}
    for mailbox in range(100):
        key, gauge = bytes([rng.randrange(12)]), Gauge(rng.choice([None, 0, 1, 2, 3]), rng.randrange(9))
        presences[mailbox] = Presence(rng.choice([b"a", b"a", b"b"]), key=key, rank=key, gauge=gauge)
    for mailbox, own in presences.items():
        alike = [each for each in presences.values() if each.schema == own.schema]
        gauges = Sums(presences).of_others(mailbox)
        assert set(gauges) == {own.key, *sorted({each.key for each in alike})[1 - MAX_KEYS :]}
        for key, gauge in gauges.items():
            others = [each.gauge for each in alike if each.key == key and each is not own]
            assert gauge.total == sum(each.total for each in others)
            assert gauge.highest == max((each.highest for each in others if each.highest is not None), default=None)


@pytest.mark.parametrize(
    "data",
    [b"junk", zlib.compress(wire.encode(Changes({}, {})))[:-1], zlib.compress(bytes(packing.LONGEST + 1))],
    ids=["junk", "short", "long"],
)
def test_a_packed_message_that_is_broken_or_too_long_is_refused(data):
    with pytest.raises(ProtocolError, match="malformed"):
        packing.unpack(Packed(data), Changes)
