"""Systems other than Linux, as far as Linux can play them."""

import os
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from p2pavg import DHT, cli
from p2pavg.errors import P2PAvgError
from tests.averaging.loopback import Swarm, average, value

LINUX_ONLY = {os: ["sched_getaffinity"], socket: ["SO_PEERCRED", "TCP_CONGESTION", "MSG_NOSIGNAL"]}


def test_peers_average_without_what_only_linux_has(monkeypatch):
    for module, names in LINUX_ONLY.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    with ExitStack() as stack:
        averagers = Swarm(stack).averagers(*([torch.full((1 << 20,), each)] for each in (1.0, 3.0)))
        average(averagers)
        assert [value(each) for each in averagers] == [2, 2]


def test_windows_is_told_to_use_wsl(monkeypatch, capsys):
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)
    monkeypatch.setattr("p2pavg.net.host.platforms.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(P2PAvgError, match="use it in WSL"):
        DHT()
    assert cli.main(["keygen"]) == cli.FAILED
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), "use it in WSL" in error) == ("", 1, True)
