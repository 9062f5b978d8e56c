"""Members as a coordinator sees them, for tests of the pure rules. Each is known by a small number."""

from p2pavg import Reason
from p2pavg.matchmaking.messages import Join, Member, Presence, RoundMark, Terms
from p2pavg.matchmaking.report import Exclusion, Phase
from p2pavg.matchmaking.schema import Schema
from p2pavg.matchmaking.standing import Standing
from p2pavg.net.address import Address
from p2pavg.net.identity import Identity
from p2pavg.net.wire import Contact

IDS = [Identity(bytes([index]) * 32).peer_id for index in range(8)]
SCHEMA = Schema.of([])
MIN_TIME, STRAGGLER = 2.0, 60.0
TERMS = Terms(None, 2, MIN_TIME, STRAGGLER, None, STRAGGLER)
NOW = 100.0


def member(index, *, dialable=True):
    addresses = (Address.of("127.0.0.1", 1),) if dialable else ()
    return Member(Contact(IDS[index], 0, str(index), addresses), index, 0.0, client_mode=False)


def mark(*members, number=1):
    return RoundMark(bytes([number]), number, dict.fromkeys(members, 0))


def named(index, reason):
    return Exclusion(IDS[index], str(index), Phase.ALLREDUCE, Reason(reason), "")


def presence(awaited, key=b"leading"):
    return Presence(SCHEMA.digest, key=key, awaited=awaited, rank=key)


def join(at=NOW, terms=TERMS, **fields):
    return Join(terms, b"", at, **{"triggered": at, **fields})


def standing(index, **fields):
    """By default it has been in the roster for long, and hasn't joined."""
    arrived = fields["join"].since if fields.get("join") else NOW
    return Standing(member(index), **{"added": 0.0, "schema": SCHEMA, "arrived": arrived, **fields})
