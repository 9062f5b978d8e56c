"""The cores and memory that this process may use. In a container or a batch job, they are less than the host's.

Linux sets such limits on a cgroup, of version 1 or 2, and on any of its ancestors. Finding one takes a millisecond, so
the cores and the total memory are found once.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")


@functools.cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # no limit is "max" or -1
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def idle_cores() -> int:
    """How many of the usable ones no thread wants at this moment. The caller has one."""
    words = _words(PROC.parent / "loadavg")
    running = words[3].partition("/")[0] if len(words) > 3 else ""
    busy = int(running) if running.isdecimal() else round(os.getloadavg()[0])
    return max(min(usable_cores() - 1, (os.cpu_count() or 1) - busy), 0)


@functools.cache
def total_memory() -> int:
    """The most bytes that this process could hold. What a cgroup has beyond its limit may go to swap."""
    limits = [limit for group in _cgroups("memory") if (limit := _memory_limit(group)) is not None]
    swap = _named_number(PROC.parent / "meminfo", "SwapTotal:") << 10
    return min([int(psutil.virtual_memory().total), *(limit + swap for limit in limits)])


def available_memory() -> int:
    """The bytes that it can take now without swapping. Cached files that aren't in use make way."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        if (limit := _memory_limit(group)) is not None:
            used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
            stat = group / "memory.stat"
            cached = _named_number(stat, "total_inactive_file") or _named_number(stat, "inactive_file")
            available = min(available, max(limit - max(used - cached, 0), 0))
    return available


def _memory_limit(group: Path) -> int | None:
    return _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")


def _cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup and its ancestors, as far as they are mounted here."""
    own = {}  # by the type of file system
    for line in _read(PROC / "cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROC / "mountinfo").splitlines():
        mount, system = (part.split() for part in line.partition(" - ")[::2])
        if len(mount) < 5 or len(system) < 3 or (cgroup := own.get(system[0])) is None:
            continue
        if (system[0] == "cgroup2" or controller in system[2].split(",")) and cgroup.is_relative_to(mount[3]):
            below = cgroup.relative_to(mount[3])  # a container may have only its own cgroup mounted
            if ".." not in below.parts:
                yield from (Path(mount[4], each) for each in (below, *below.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _number(path: Path) -> int | None:
    return int(text) if (text := _read(path).strip()).isdecimal() else None


def _named_number(path: Path, name: str) -> int:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if len(row) > 1 and row[0] == name and row[1].isdecimal()), 0)
