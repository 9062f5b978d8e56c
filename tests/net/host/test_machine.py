"""Limits of cgroups, in made-up /proc and /sys trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from p2pavg.net.host import machine

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/job/task",
    "proc/self/mountinfo": "30 1 0:26 / {root}/sys rw shared:4 - cgroup2 cgroup2 rw",
    "sys/job/cpu.max": "250000 100000",
    "sys/job/memory.max": 4 * GIB,
    "sys/job/memory.current": 3 * GIB,
    "sys/job/memory.stat": f"anon 5\ninactive_file {GIB}",
    "sys/job/task/cpu.max": "max 100000",
    "sys/job/task/memory.max": "max",
}
V1_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:cpuset:/other\n0::/",
    "proc/self/mountinfo": "30 1 0:26 /docker/a {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "31 1 0:27 /docker/a {root}/memory rw - cgroup cgroup rw,memory",
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 4 * GIB,
    "memory/memory.usage_in_bytes": 3 * GIB,
    "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}",
}
HOST = (16, 64 * GIB, 32 * GIB)
CASES = {
    "version 2, on an ancestor": (V2, (3, 4 * GIB, 2 * GIB)),
    "version 1, in a container": (V1_CONTAINER, (3, 4 * GIB, 2 * GIB)),
    "with swap": (V2 | {"proc/meminfo": "SwapTotal: 1048576 kB"}, (3, 5 * GIB, 2 * GIB)),
    "no limits": (V1_CONTAINER | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}, HOST),
    "outside the mounted cgroup": (V2 | {"proc/self/cgroup": "0::/../sys/job"}, HOST),
    "unreadable": ({"proc/self/cgroup": "junk", "proc/self/mountinfo": "junk - junk"}, HOST),
    "another system": ({}, HOST),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(case, tmp_path, monkeypatch):
    files, expected = CASES[case]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n".format(root=tmp_path))
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc/self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(HOST[0]), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=HOST[1], available=HOST[2]))
    uncached = machine.usable_cores.__wrapped__, machine.total_memory.__wrapped__, machine.available_memory
    assert tuple(find() for find in uncached) == expected


@pytest.mark.parametrize(("running", "idle"), [("1/900", 3), ("14/900", 2), ("40/900", 0), ("junk", 1)])
def test_idle_cores_are_usable_ones_that_no_thread_wants(running, idle, tmp_path, monkeypatch):
    (tmp_path / "loadavg").write_text(f"9.00 9.00 9.00 {running} 4711\n")
    monkeypatch.setattr(machine, "PROC", tmp_path / "self")
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "getloadavg", lambda: (14.8, 0, 0))
    assert machine.idle_cores() == idle
