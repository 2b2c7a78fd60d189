"""CPU and memory use, of the machine or the container, as pressure sources for a worker."""

import math
import time
from collections.abc import Callable
from datetime import timedelta

import actors
from actors import cgroups
from actors.integrations import needs_extra, seconds

with needs_extra("pressure"):
    import psutil

__all__ = ["cpu_pressure", "memory_pressure"]


def cpu_pressure(smoothing: float | timedelta = 5.0) -> actors.PressureSource:
    """The share of all cores, or of the container's quota, that is busy, whichever is higher.

    It is averaged over about `smoothing`, and starts at 0.
    """
    machine, container = _machine_cpu(), _container_cpu()
    return _smoothed("cpu", lambda: max(machine(), container()), smoothing, start=0.0)


def memory_pressure(smoothing: float | timedelta = 2.0) -> actors.PressureSource:
    """The share of all memory, or of the container's limit, that is in use, whichever is higher.

    It is averaged over about `smoothing`.
    """

    def read() -> float:
        return max([psutil.virtual_memory().percent / 100, *cgroups.memory_shares()])

    return _smoothed("memory", read, smoothing, start=read())


def _machine_cpu() -> Callable[[], float]:
    """A reader of the busy share since it was last called."""
    # psutil.cpu_percent() measures from anyone's last call, so two users would spoil each other.
    last = _cpu_seconds()
    share = 0.0

    def read() -> float:
        nonlocal last, share
        busy, total = now = _cpu_seconds()
        if total > last[1]:
            share, last = (busy - last[0]) / (total - last[1]), now
        return share

    return read


def _container_cpu() -> Callable[[], float]:
    """A reader of the share of the tightest quota that was used since it was last called."""
    last, last_at = cgroups.cpu_quotas(), time.monotonic()

    def read() -> float:
        nonlocal last, last_at
        quotas, now = cgroups.cpu_quotas(), time.monotonic()
        shares = [
            (quota.seconds_used - last[group].seconds_used) / (quota.cores * (now - last_at))
            for group, quota in quotas.items()
            if group in last and now > last_at
        ]
        last, last_at = quotas, now
        return max(shares, default=0.0)

    return read


def _cpu_seconds() -> tuple[float, float]:
    """Busy, and in all."""
    times: dict[str, float] = psutil.cpu_times()._asdict()
    # Linux counts guest time a second time, under user and nice.
    total = sum(value for name, value in times.items() if not name.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0.0), total


def _smoothed(
    name: str, read: Callable[[], float], smoothing: object, start: float
) -> actors.PressureSource:
    """An exponential average by elapsed time, so that how often it is read does not matter."""
    period = seconds("smoothing", smoothing, positive=True)
    average, read_at = start, time.monotonic()

    def value() -> float:
        nonlocal average, read_at
        now = time.monotonic()
        average += (read() - average) * -math.expm1((read_at - now) / period)
        read_at = now
        return min(1.0, max(0.0, average))

    return actors.PressureSource(name, value)
