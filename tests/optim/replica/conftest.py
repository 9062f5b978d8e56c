import pytest

from p2pavg import _native
from p2pavg.optim.replica import passes


@pytest.fixture(params=[(each, n) for each in _native.CpuEngine.variants() for n in (1, 3)], ids=str)
def on_any_host(request, monkeypatch):
    variant, threads = request.param
    monkeypatch.setattr(passes, "engine", _native.OuterEngine(variant))
    monkeypatch.setattr(passes, "count_threads", lambda _: threads)
