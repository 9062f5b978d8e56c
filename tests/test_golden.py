"""Today's code reads every message of release 0.1.0, and writes it as that release can read it.

The fixture was recorded from that release, and is never regenerated. When a class moves, change only `TYPES`.
"""

import ast
import json
from pathlib import Path

import msgspec
import pytest
import torch

from p2pavg import errors
from p2pavg.allreduce import transfer
from p2pavg.compression import NoCompression
from p2pavg.dht import leases
from p2pavg.dht import messages as dht
from p2pavg.matchmaking import exclusion, schema
from p2pavg.matchmaking import messages as matchmaking
from p2pavg.net import address, connection, dialback, lanes, values, wire
from p2pavg.net.identity import Identity
from p2pavg.net.transport import channel, frames, handshake
from p2pavg.state import messages as state_messages
from p2pavg.state import snapshot as state_format
from p2pavg.status import messages as status
from p2pavg.status import reporter

GOLDEN = json.loads((Path(__file__).parent / "fixtures" / "messages-v1.json").read_text())
TYPES = {
    "net.Address": address.Address,
    "net.Contact": wire.Contact,
    "net.Hello": handshake.Hello,
    "net.Proof": handshake._Proof,
    "net.Answer": handshake._Answer,
    "net.DialFailure": errors.DialFailure,
    "net.Reason": errors.Reason,
    "net.Control": connection.Control,
    "net.LaneRequest": lanes._Request,
    "net.DialBackRequest": dialback.DIAL_BACK.request,
    "net.DialBackResult": dialback.DIAL_BACK.response,
    "dht.Find": dht.Find,
    "dht.Found": dht.Found,
    "dht.Store": dht.Store,
    "dht.Receipt": dht.Receipt,
    "dht.Reading": dht.Reading,
    "dht.Lease": dht.StoreEntry,
    "status.Question": status.Question,
    "status.Answer": status.StatusAnswer,
    "matchmaking.Member": matchmaking.Member,
    "matchmaking.Phase": exclusion.Phase,
    "matchmaking.SchemaEntry": schema.SchemaEntry,
    "matchmaking.Schema": schema.Schema,
    "matchmaking.Post": matchmaking.Post,
    "allreduce.Opening": transfer.Opening,
    "allreduce.Resume": transfer.Resume,
    "state.Ask": state_messages.Ask,
    "state.Offer": state_messages.Offer,
    "state.Fetch": state_messages.Fetch,
    "state.Push": state_messages.Push,
    "state.Answer": state_messages.FetchAnswer,
    "optimizer.Post": matchmaking.Post,
    "optimizer.Contribution": object,  # opaque `gather` data, which only that release's optimizers read
}
# That release's optimizers share no run with today's, so their messages need only decode.
READ_ONLY = ("optimizer.Post", "optimizer.Contribution")


def recorded(name, index=0):
    return bytes.fromhex(GOLDEN["messages"][name][index]["hex"])


def assert_extends(new, old, path):
    """The old release skips items at the end of an array, and keys that it doesn't know."""
    assert type(new) is type(old), path
    if isinstance(old, list):
        assert len(new) >= len(old), path
        for index, item in enumerate(old):
            assert_extends(new[index], item, f"{path}[{index}]")
    elif isinstance(old, dict):
        for key, item in old.items():
            assert key in new, f"{path}.{key}"
            assert_extends(new[key], item, f"{path}.{key}")
    else:
        assert new == old, path


def assert_same_places(message, fields, path):
    """A field may be renamed. But two of one type that swap places would decode, each with the other's meaning."""
    if isinstance(fields, list):
        assert_same_places(message[0], fields[0], f"{path}[0]")
    elif fields and isinstance(message, msgspec.Struct):
        for (old, inner), new in zip(fields.items(), message.__struct_fields__, strict=False):
            assert new == old or old not in message.__struct_fields__, f"{path}.{old} has moved"
            assert_same_places(getattr(message, new), inner, f"{path}.{old}")


@pytest.mark.parametrize("name", GOLDEN["messages"])
def test_a_message_decodes_and_goes_back_as_it_came(name):
    for index, case in enumerate(GOLDEN["messages"][name]):
        data = recorded(name, index)
        message = wire.decode(data, TYPES[name])
        if name not in READ_ONLY:
            again = wire.encode(message)
            assert_extends(msgspec.msgpack.decode(again), msgspec.msgpack.decode(data), f"{name} {index}")
            assert_same_places(message, case["fields"], f"{name} {index}")


def test_users_values_keep_their_bytes():
    cases = [(ast.literal_eval(case["python"]), case["hex"]) for case in GOLDEN["values"]]
    for value, data in [*cases, (Identity(bytes(32)).peer_id, GOLDEN["peer_id_value"])]:
        assert values.pack(value).hex() == data
        assert repr(values.unpack(bytes.fromhex(data))) == repr(value)


def test_calls_keep_their_names_and_frames_their_kinds():
    methods = [dialback.DIAL_BACK, dht.CLOCK, dht.FIND, dht.STORE, dht.MEET, reporter.RELAY]
    methods += [state_messages.offer_method("run"), state_messages.push_method("run")]
    assert [method.name for method in methods] == GOLDEN["methods"]
    kinds = {"message": channel.MESSAGE, "data": frames.DATA, "wait": frames.WAIT}  # test_frames.py has the loans
    assert {name: channel.HEADER.pack(kind, 258).hex() for name, kind in kinds.items()}.items() <= GOLDEN[
        "frames"
    ].items()


def test_what_both_sides_hash_or_sign_is_unchanged():
    """An appended field would pass the other tests, and still change these."""
    lease = wire.decode(recorded("dht.Lease"), TYPES["dht.Lease"])
    assert lease.key == dht.Key.of(dht.Space.LEASE, b"averagers/run")
    assert leases.is_authentic(lease.key, lease.record)

    entries = [wire.decode(recorded("matchmaking.SchemaEntry", i), TYPES["matchmaking.SchemaEntry"]) for i in (0, 1)]
    old_schema = wire.decode(recorded("matchmaking.Schema"), TYPES["matchmaking.Schema"])
    assert type(old_schema).of(entries).digest == old_schema.digest

    snapshot = state_format.seal(state_format.copy_state(({"epoch": 3}, [torch.arange(4.0)]), NoCompression()))
    assert snapshot.manifest == wire.decode(recorded("state.Answer"), TYPES["state.Answer"]).manifest
    assert snapshot.buffers[0].hex() == GOLDEN["snapshot"]
