"""A keeping seed in the test's own process."""

import contextlib
import functools

from p2pavg import DHT
from p2pavg.seed.folder import open_folder
from p2pavg.seed.keeper import open_keeper


@contextlib.contextmanager
def keeping_seed(path):
    """Yields its address."""
    dht = DHT([], start=False, name="seed")
    with open_folder(path) as folder:
        dht._make_seed(dht._config, functools.partial(open_keeper, folder=folder))
        with dht:
            yield str(dht.get_visible_maddrs()[0])
