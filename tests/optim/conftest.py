import pytest

from tests.optim.trainers import Run


@pytest.fixture
def run(one_thread):
    run = Run()
    with run.stack:
        yield run
