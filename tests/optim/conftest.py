import pytest
import torch

from tests.optim.trainers import Run


@pytest.fixture
def run(monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    run = Run(monkeypatch)
    with run.stack:
        yield run
    torch.set_num_threads(threads)
