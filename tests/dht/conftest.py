from contextlib import ExitStack

import pytest

from p2pavg import DHT


@pytest.fixture
def make_dht(monkeypatch):
    """Makes DHTs on loopback, and shuts them down after the test."""
    monkeypatch.delenv("P2PAVG_SWARM_KEY", raising=False)
    monkeypatch.delenv("P2PAVG_SAME_HOST_LANES", raising=False)
    with ExitStack() as stack:
        yield lambda *args, **options: stack.push(DHT(*args, **options))
