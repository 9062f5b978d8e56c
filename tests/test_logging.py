"""What a program that never configures logging gets to see."""

import itertools
import logging
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import p2pavg
from p2pavg import DiLoCoOptimizer, Optimizer
from tests.averaging import conftest as averaging
from tests.averaging.loopback import average, value
from tests.optim import conftest as optim
from tests.sim.trainers import finish, start_trainers
from tests.sim.world import simulated

swarm, training = averaging.swarm, optim.run
PROGRAM = """
import logging, sys
from p2pavg import DHT

with DHT([]) as first, DHT(first.get_visible_maddrs()) as second:
    second.get("key")
print("a seed is down", file=sys.stderr)
DHT(sys.argv[1], startup_timeout=0.1, ensure_bootstrap_success=False).shutdown()
loggers = [logging.root, *logging.root.manager.loggerDict.values()]
print([each for each in loggers if getattr(each, "handlers", None)], logging.root.level)
"""


def shown(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_warning_reaches_stderr_with_no_configuration_and_nothing_else_does():
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", PROGRAM, f"127.0.0.1:{down.getsockname()[1]}"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.startswith("a seed is down\nStarting alone")
    assert done.stdout == f"[] {logging.WARNING}\n"


def test_every_module_logs_under_p2pavg_and_leaves_handlers_to_the_program():
    root = Path(p2pavg.__file__).parent
    names = (".".join(file.relative_to(root.parent).with_suffix("").parts) for file in root.rglob("*.py"))
    modules = [import_module(name.removesuffix(".__init__")) for name in names]
    loggers = [each for module in modules for each in vars(module).values() if isinstance(each, logging.Logger)]
    assert len(loggers) > 20
    for logger in [logging.getLogger("p2pavg"), *loggers]:
        assert logger.name.partition(".")[0] == "p2pavg"
        assert (logger.handlers, logger.propagate, logger.level) == ([], True, logging.NOTSET)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_rounds_and_goodbyes_in_any_order_are_quiet(swarm, caplog, order):
    dhts = [swarm.dht() for _ in order]
    averagers = [swarm.averager(at, dht, expected_peers=3) for at, dht in enumerate(dhts)]
    average(averagers)
    dhts[order[0]].shutdown()
    average(rest := [averagers[at] for at in order[1:]])
    assert [value(each) for each in rest] == [1, 1]
    for at in order[1:]:
        averagers[at].shutdown()
        dhts[at].shutdown()
    assert shown(caplog) == []


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
def test_training_is_quiet_while_peers_finish_one_by_one(training, caplog, kind):
    trainers = training.start(3, kind=kind)
    for epoch in (2, 3, 4):
        training.train(trainers, epoch)
        trainers.pop(0).opt.shutdown()
    # A model this small earns the one piece of advice: to exchange less often.
    assert [line for line in shown(caplog) if "exchanging takes" not in line] == []


@pytest.mark.parametrize(("fate", "words"), [("kill", ["disconnected"]), ("freeze", ["has waited 10 s", "straggler"])])
@simulated
async def test_a_lost_peer_and_the_wait_for_it_are_warnings_that_name_it(world, caplog, fate, words):
    *others, lost = await start_trainers(world, 3)
    await finish([each.step() for each in (*others, lost)])
    assert shown(caplog) == []
    getattr(lost.process, fate)()
    await finish([each.step() for each in others], within=120)
    naming = [line for line in shown(caplog) if str(lost.id)[-6:] in line]
    assert [word for word in words if not any(word in line for line in naming)] == []
