import pytest


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("P2PAVG_SWARM_KEY", "P2PAVG_INITIAL_PEERS", "P2PAVG_SAME_HOST_LANES"):
        monkeypatch.delenv(name, raising=False)
