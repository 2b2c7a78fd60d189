"""What the dashboard knows about the cluster, and how little it reads to know it."""

from collections import deque
from datetime import datetime, timedelta
from typing import NamedTuple

import trio

import actors

_HISTORY = 300
# Longer than this without a heartbeat, and a worker's last rate no longer counts.
_RATE_LASTS = 3.0


class _Pace(NamedTuple):
    at: datetime
    succeeded: int
    failed: int
    rates: tuple[float, float] | None


class Feed:
    def __init__(self, client: actors.Client) -> None:
        self.client = client
        self.snapshot: actors.Snapshot | None = None
        self.read_at = self._charted_at = trio.current_time()
        self.problem = ""
        self.succeeded: deque[float] = deque(maxlen=_HISTORY)
        """This and `failed` have a rate for each of the latest seconds."""
        self.failed: deque[float] = deque(maxlen=_HISTORY)
        self._paces: dict[int, _Pace] = {}

    async def read(self) -> None:
        snapshot = await self.client.snapshot()
        if self.snapshot is None:
            await self._start_charts(snapshot.at)
        self._measure(snapshot)
        self.snapshot, self.read_at, self.problem = snapshot, trio.current_time(), ""

    async def _start_charts(self, now: datetime) -> None:
        """Each second before the dashboard opened gets the mean of its minute."""
        for period in await self.client.history(timedelta(seconds=_HISTORY)):
            seconds = min(60, 1 + max(0, int((now - period.start).total_seconds())))
            self.succeeded += [period.succeeded / seconds] * seconds
            self.failed += [period.failed / seconds] * seconds

    def _measure(self, snapshot: actors.Snapshot) -> None:
        """Rates run from heartbeat to heartbeat, so they do not beat against our own polling."""
        paces = {}
        for worker in snapshot.workers:
            pace = _Pace(worker.heartbeat_at, worker.succeeded, worker.failed, None)
            newcomer = _Pace(worker.started_at, 0, 0, None) if self.snapshot else pace
            last = self._paces.get(worker.id, newcomer)
            if (elapsed := (pace.at - last.at).total_seconds()) > 0:
                gained = pace.succeeded - last.succeeded, pace.failed - last.failed
                pace = pace._replace(rates=(gained[0] / elapsed, gained[1] / elapsed))
            elif (snapshot.at - pace.at).total_seconds() < _RATE_LASTS:
                pace = last
            paces[worker.id] = pace
        self._paces = paces
        # Keys bring reads forward, which must not make the charts run faster.
        if self.snapshot and trio.current_time() - self._charted_at > 0.9:
            self._charted_at = trio.current_time()
            rates = [pace.rates for pace in paces.values() if pace.rates]
            self.succeeded.append(sum(succeeded for succeeded, _ in rates))
            self.failed.append(sum(failed for _, failed in rates))
