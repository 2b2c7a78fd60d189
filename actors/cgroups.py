"""How near this process is to the limits of its Linux control groups, as a container sets them.

A limit may be on the process's own group or on one above it, such as a pod's, so each is read.
Version 2 has one tree of groups, and version 1 a tree for each controller.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_MEMBERSHIPS = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
_VERSION_2 = ""  # Its line in the list of memberships names no controller.


class CpuQuota(NamedTuple):
    cores: float
    seconds_used: float


def usable_cores() -> int:
    """How many processes can compute at once, within this one's CPU set and its quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota.cores) for quota in cpu_quotas().values())])


def memory_shares() -> list[float]:
    """For each group, the share of its limit in use, not counting cache that can be dropped."""
    return [
        *_read_each(_VERSION_2, _memory_share_v2).values(),
        *_read_each("memory", _memory_share_v1).values(),
    ]


def cpu_quotas() -> dict[Path, CpuQuota]:
    """The groups that have a quota."""
    quotas = _read_each(_VERSION_2, _cpu_quota_v2) | _read_each("cpu", _cpu_quota_v1)
    return {group: quota for group, quota in quotas.items() if quota.cores > 0}


def _memory_share_v2(group: Path) -> float:
    limit = int((group / "memory.max").read_text())
    cache = _statistic(group / "memory.stat", "inactive_file")
    return (int((group / "memory.current").read_text()) - cache) / limit


def _memory_share_v1(group: Path) -> float:
    limit = int((group / "memory.limit_in_bytes").read_text())  # Huge where there is none.
    cache = _statistic(group / "memory.stat", "total_inactive_file")
    return (int((group / "memory.usage_in_bytes").read_text()) - cache) / limit


def _cpu_quota_v2(group: Path) -> CpuQuota:
    quota, period = map(int, (group / "cpu.max").read_text().split())
    return CpuQuota(quota / period, _statistic(group / "cpu.stat", "usage_usec") / 1e6)


def _cpu_quota_v1(group: Path) -> CpuQuota:
    quota = int((group / "cpu.cfs_quota_us").read_text())  # -1 where there is none.
    period = int((group / "cpu.cfs_period_us").read_text())
    usage = _ROOT / "cpuacct" / group.relative_to(_ROOT / "cpu") / "cpuacct.usage"
    return CpuQuota(quota / period, int(usage.read_text()) / 1e9)


def _statistic(file: Path, name: str) -> int:
    return int(dict(line.split() for line in file.read_text().splitlines())[name])


def _read_each(controller: str, read: Callable[[Path], T]) -> dict[Path, T]:
    readings = {}
    for group in _groups(controller):
        # A container cannot see the groups above its own, and a limit may be the word "max".
        with suppress(OSError, ValueError, KeyError):
            readings[group] = read(group)
    return readings


def _groups(controller: str) -> Iterator[Path]:
    """The process's group in the controller's tree, and every group above it."""
    if not _MEMBERSHIPS.exists():
        return
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_ROOT / controller / group for group in (own, *own.parents))
