from contextlib import ExitStack

import pytest

from tests.averaging.loopback import Swarm


@pytest.fixture
def swarm(monkeypatch):
    monkeypatch.delenv("P2PAVG_SWARM_KEY", raising=False)
    monkeypatch.delenv("P2PAVG_SAME_HOST_LANES", raising=False)
    with ExitStack() as stack:
        yield Swarm(stack)
