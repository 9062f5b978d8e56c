from contextlib import ExitStack

import pytest

from tests.averaging.loopback import Swarm


@pytest.fixture
def swarm():
    with ExitStack() as stack:
        yield Swarm(stack)
