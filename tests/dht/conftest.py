from contextlib import ExitStack

import pytest

from p2pavg import DHT


@pytest.fixture
def make_dht():
    """Makes DHTs on loopback, and shuts them down after the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.push(DHT(*args, **options))
