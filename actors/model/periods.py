"""What happened in a period of time: counts of attempts, and histograms of how long they took."""

import bisect
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from actors.model.records import moment
from actors.model.snapshot import Percentiles

# Histograms are stored by the place of each bound in this list, so it must never change.
# Each bound is at most 14% above the last, so the middle of a bucket is within 7% of all of it.
_TENTHS = "10 11 12 13 14 15 16 18 20 22 25 28 30 33 36 40 45 50 55 60 65 70 75 80 90"
BOUNDS = [0.0, *(float(f"{n}e{power}") for power in range(-7, 8) for n in _TENTHS.split())]


@dataclass(frozen=True, slots=True)
class Period:
    """One step of the history. The times are None if no attempt ended in it."""

    start: datetime
    succeeded: int
    """This and `failed` count attempts, so a job that is retried counts in both."""
    failed: int
    dead: int
    """The jobs that died, whatever has become of them since."""
    wait_time: Percentiles | None
    run_time: Percentiles | None


@dataclass(slots=True)
class Histogram:
    """Durations in seconds. Bucket `n` counts those above `BOUNDS[n - 1]`, up to `BOUNDS[n]`."""

    buckets: dict[int, int] = field(default_factory=dict)
    total: float = 0.0

    @classmethod
    def of(cls, durations: Sequence[float]) -> Self:
        """The work is for each bucket and not each duration, but for a sort."""
        ordered, buckets, counted = sorted(durations), {}, 0
        while counted < len(ordered):
            bucket = bisect.bisect_left(BOUNDS, ordered[counted])
            is_off_the_scale = bucket >= len(BOUNDS) - 1
            end = len(ordered) if is_off_the_scale else bisect.bisect(ordered, BOUNDS[bucket])
            buckets[min(bucket, len(BOUNDS) - 1)], counted = end - counted, end
        # A clock that steps back gives durations below zero.
        return cls(buckets, sum(ordered[buckets.get(0, 0) :]))

    def add(self, other: "Histogram") -> None:
        buckets = self.buckets
        for bucket, count in other.buckets.items():
            buckets[bucket] = buckets.get(bucket, 0) + count
        self.total += other.total

    def count_up_to(self, bound: float) -> int:
        """Exact, if it is one of `BOUNDS`."""
        return sum(count for bucket, count in self.buckets.items() if BOUNDS[bucket] <= bound)

    def percentiles(self) -> Percentiles | None:
        return Percentiles(self._percentile(50), self._percentile(99)) if self.buckets else None

    def _percentile(self, percent: int) -> float:
        left = math.ceil(sum(self.buckets.values()) * percent / 100)
        for bucket in sorted(self.buckets):
            if (left := left - self.buckets[bucket]) <= 0:
                break
        return math.sqrt(BOUNDS[bucket - 1] * BOUNDS[bucket]) if bucket else 0.0


@dataclass(slots=True)
class Tally:
    """Tallies add up: over workers, over tasks, and from minutes to hours."""

    succeeded: int = 0
    failed: int = 0
    dead: int = 0
    waits: Histogram = field(default_factory=Histogram)
    runs: Histogram = field(default_factory=Histogram)

    def add(self, other: "Tally") -> None:
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.dead += other.dead
        self.waits.add(other.waits)
        self.runs.add(other.runs)

    def as_period(self, start: float) -> Period:
        return Period(
            start=moment(start),
            succeeded=self.succeeded,
            failed=self.failed,
            dead=self.dead,
            wait_time=self.waits.percentiles(),
            run_time=self.runs.percentiles(),
        )

    def as_stored(self) -> tuple[int, int, int, str]:
        """The counts, and as JSON each histogram's buckets, their counts and its total."""
        times = [[[*x.buckets], [*x.buckets.values()], x.total] for x in (self.waits, self.runs)]
        return self.succeeded, self.failed, self.dead, json.dumps(times, separators=(",", ":"))

    @classmethod
    def from_stored(cls, succeeded: int, failed: int, dead: int, times: str | None) -> Self:
        histograms = [
            Histogram(dict(zip(buckets, counts, strict=True)), total)
            for buckets, counts, total in (json.loads(times) if times else ())
        ]
        return cls(succeeded, failed, dead, *histograms)
