"""A member's side of `reading.py`: it tells a reader which lineage it would serve."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from p2pavg.net.node import Node
from p2pavg.net.wire import Message, Method
from p2pavg.optim.model import Model
from p2pavg.optim.replica.replica import Replica
from p2pavg.run.lineage import Lineage
from p2pavg.state.messages import Ask, method_name


class Shelf(Message, frozen=True):
    """What a member would serve."""

    lineage: Lineage | None  # None if nothing
    is_behind: bool


class Stock(NamedTuple):
    """What a member has for a reader that shares its DHT, since a node can't call itself."""

    shelf: Callable[[], Shelf]
    replica: Replica
    model: Model


_stocks: dict[tuple[Node, str], Stock] = {}


def own_stock(node: Node, run_id: str) -> Stock | None:
    return _stocks.get((node, run_id))


def shelf_method(run_id: str) -> Method[Ask, Shelf]:
    return Method(method_name("state.shelf", run_id), Ask, Shelf)


@contextlib.contextmanager
def answering_readers(node: Node, run_id: str, stock: Stock) -> Iterator[None]:
    async def answer(*_: object) -> Shelf:
        return stock.shelf()

    node.rpc.serve(method := shelf_method(run_id), answer)
    _stocks[node, run_id] = stock
    try:
        yield
    finally:
        del _stocks[node, run_id]
        node.rpc.withdraw(method)
