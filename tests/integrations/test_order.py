"""The order of the data under a callback, with no framework. `orders_of_data.py` tries it under both."""

import io
import itertools
import pickle
import random
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from p2pavg.integrations import sources
from p2pavg.integrations.order import SLOT_BITS, Order, Place
from p2pavg.integrations.turning import Turn, Window, turned
from tests.integrations.loaders import BATCH, COUNT, LOADERS, Stream

PER_PASS = COUNT // BATCH
every_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)


def in_pass(loader, number):
    if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
        sampler.set_epoch(number)
    return loader


def read(make, salt, batches, checkpoint=None):
    """As a framework that leaves nothing out by itself. Return the batches, and a checkpoint."""
    torch.manual_seed(0)
    random.seed(0)
    order, seen = Order(1, 1, framework_skips=False), []
    loader = order.wrap(make())
    if saved := checkpoint and torch.load(io.BytesIO(checkpoint), weights_only=True):
        getattr(loader, "load_state_dict", lambda _: None)(saved["loader"])
    order.start(salt, saved, saved and Place(0, 1))
    while len(seen) < batches:
        order.begin_pass()
        for batch in itertools.islice(in_pass(loader, order.passes), batches - len(seen)):
            order.before_batch(salt % (1 << SLOT_BITS))
            seen.append(tuple(batch.tolist()))
            order.after_batches(1)
    torch.save({"order": order.save(), "loader": getattr(loader, "state_dict", dict)()}, file := io.BytesIO())
    order.close()
    return seen, file.getvalue()


def examples(batches):
    return sorted(itertools.chain(*batches))


def are_apart(*orders):
    return all(len(set(step)) == len(orders) for step in zip(*orders, strict=True))


@every_loader
def test_peers_take_different_batches_and_each_all_in_a_pass_and_the_first_keeps_its_order(make):
    orders = [read(make, slot, 2 * PER_PASS)[0] for slot in range(5)]
    assert are_apart(*orders)
    assert all(examples(each[:PER_PASS]) == examples(each[PER_PASS:]) == list(range(COUNT)) for each in orders)
    torch.manual_seed(0)
    random.seed(0)
    plain = make()
    assert orders[0] == [tuple(each.tolist()) for number in range(2) for each in in_pass(plain, number)]


@every_loader
@pytest.mark.parametrize("slots", [(0, 0, 0), (0, 1, 0), (1, 1, 2), (2, 0, 3)])
def test_a_pass_that_is_resumed_twice_has_each_example_once(make, slots):
    seen, checkpoint = [], None
    for slot, batches in zip(slots, (PER_PASS + 5, 9, PER_PASS - 14), strict=True):
        more, checkpoint = read(make, slot, batches, checkpoint)
        seen += more
    assert examples(seen[PER_PASS:]) == list(range(COUNT))


@every_loader
def test_copies_of_a_checkpoint_part_at_once_and_for_good(make):
    _, checkpoint = read(make, 1, 5)
    assert are_apart(*(read(make, slot, 2 * PER_PASS, checkpoint)[0] for slot in range(4)))


def test_a_joiner_goes_on_where_its_slot_would_be():
    make = LOADERS["in order"]
    for slot in (0, 1):
        assert read(make, slot + (7 << SLOT_BITS), PER_PASS)[0] == read(make, slot, 7 + PER_PASS)[0][7:]


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_long_stream_is_dealt_out_and_read_again_for_the_rest(shuffles):
    def make():
        return DataLoader(Stream(shuffles=shuffles), BATCH)

    with mock.patch.object(sources, "EXAMPLES", Window(31)):
        orders = [read(make, slot, PER_PASS)[0] for slot in range(4)]
        first, checkpoint = read(make, 1, 7)
        rest, _ = read(make, 2, PER_PASS - 7, checkpoint)
    assert are_apart(*(each[:5] for each in orders))
    assert all(examples(each) == list(range(COUNT)) for each in [*orders, first + rest])
    assert shuffles or not set(examples(orders[2][:5])) & set(examples(orders[3][:5]))


def test_what_can_be_read_only_once_loses_nothing_and_large_items_are_not_hoarded():
    items = (torch.full((1000,), each) for each in range(100))
    order = turned(lambda: items, Turn(0, 0.5), 1, Window(size=10 * 8000), may_reread=False)
    assert [int(each[0]) for each in order] == [*range(6, 100), *range(6)]


def test_a_loader_looks_the_same_goes_to_workers_and_is_given_back():
    loader, order = DataLoader(stream := Stream(), BATCH), Order(1, 1, framework_skips=True)
    order.wrap(loader)
    order.start(1, None, None)
    assert (isinstance(loader.dataset, Stream), loader.dataset.count) == (True, COUNT)
    assert next(iter(pickle.loads(pickle.dumps(loader.dataset)))) == COUNT // 2
    order.close()
    assert loader.dataset is stream
