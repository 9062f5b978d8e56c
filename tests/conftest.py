import gc
import os
import signal

import pytest

# No test, nor any process that one starts, may join the developer's own swarm or colour its output.
for name in ("P2PAVG_INITIAL_PEERS", "P2PAVG_SWARM_KEY", "P2PAVG_SAME_HOST_LANES", "FORCE_COLOR", "TTY_COMPATIBLE"):
    os.environ.pop(name, None)
os.environ.pop("STATE_DIRECTORY", None)
# A job in a shell's background ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """A seed on a fixed port keeps its runs there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_modifyitems(config, items):
    """The files at the top have long tests, and one worker would idle if they came last."""
    items.sort(key=lambda item: item.path.parent != config.rootpath / "tests")


def pytest_collection_finish():
    """Simulations make many objects, and each full collection would walk all of torch and of the suite."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def one_thread():
    """Beside another busy process, torch's threads spin for longer than a small model's work takes."""
    import torch  # a seed's tests run without it

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
