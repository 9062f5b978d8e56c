"""Keeping seeds as simulated processes, on real folders, and readers of their runs."""

import contextlib

import trio

from p2pavg.net.identity import Identity
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping.listing import list_runs
from p2pavg.seed.folder import open_folder
from p2pavg.seed.keeper import open_keeper
from p2pavg.seed.recorder import open_recorder
from tests.dht import swarm


class Seed:
    """A machine with a folder, or with None for one that keeps nothing on disk. The first is the trainers' seed.

    Only one that `records` crawls its swarm, which takes long to simulate.
    """

    def __init__(self, world, path, *, name="seed", room=None, records=False, **options):
        self.world, self.path, self.room, self.records = world, path, room, records
        self.host, self.peer, self.keeper = world.add_host(), None, None
        self._options = {"name": name, "identity": Identity(world.rng.randbytes(32)), **options}
        self._files = contextlib.ExitStack()

    async def start(self, *initial):
        @contextlib.asynccontextmanager
        async def companion(dht):
            with self._files:  # a killed process gets here only when the world ends
                folder = self.path and self._files.enter_context(open_folder(self.path))
                async with open_keeper(dht, folder, self.room) as self.keeper:
                    recording = open_recorder(dht, self.keeper.store, folder) if self.records else None
                    async with recording or contextlib.nullcontext() as self.recorder:
                        yield

        self._files = contextlib.ExitStack()
        options = {"companion": companion, "ensure_bootstrap_success": False, "startup_timeout": 2, **self._options}
        self.peer = await swarm.start(self.world, *initial, host=self.host, **options)
        if not hasattr(self.world, "seed_peer"):
            self.world.seed_peer = self.peer
        return self

    @property
    def up(self):
        return self.peer is not None and not self.peer.process.killed

    def kill(self):
        self.peer.process.kill()
        self._files.close()  # as the kernel would, which frees the lock

    async def restart(self, *initial):
        self.kill()
        await trio.sleep(1)
        await self.start(*initial)

    def epochs(self, run_id="run"):
        return [each.lineage.epoch for each in self.keeper.store.served(run_id)]

    def files(self, run_id="run"):
        return [self.path / "snapshots" / each.file for each in self.keeper.store.entries.get(run_id, ())]


async def add_reader(world, *initial, **options):
    return await swarm.start(world, *(initial or [world.seed_peer]), name="reader", client=True, **options)


async def fetch(peer, run_id="run", timeout=60, epoch=None):
    return (await peer.process.run(Reader(peer.dht, run_id, timeout, epoch).fetch)).snapshot


async def runs(peer, run_id=None):
    return await peer.process.run(list_runs, peer.dht, run_id, 5)
