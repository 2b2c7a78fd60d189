"""The cluster's snapshot, limits and history as Prometheus metrics."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta

import trio

import actors
from actors.client.methods import Methods
from actors.integrations import needs_extra, seconds
from actors.ops.history import Tally, read_totals

with needs_extra("prometheus"):
    from prometheus_client.core import (
        REGISTRY,
        CollectorRegistry,
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector

__all__ = ["SnapshotCollector", "open_collector"]

# A read that takes longer counts as failed until it ends. The client itself retries for far longer.
_SECONDS_TO_ANSWER = 5.0
# Each is also a bound of the stored histograms, so the counts are exact.
_BUCKETS = (
    0.001,
    0.005,
    0.025,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    300.0,
    1800.0,
    9000.0,
)

Totals = Mapping[tuple[str, str], Tally]

_LIMIT_METRICS: dict[str, tuple[str, Callable[[actors.LimitInfo], float | None]]] = {
    "in_use": ("What the running jobs cost together.", lambda x: x.in_use),
    "max_concurrent": ("The cap in force.", lambda x: x.max_concurrent),
    "rate": ("The rate in force: this much in each period.", lambda x: x.rate_count),
    "rate_period_seconds": ("The period of the rate in force.", lambda x: x.rate_period),
    "rate_used": ("The costs that started in the latest period.", lambda x: x.rate_used),
    "pending": ("Ready jobs that come under the limit.", lambda x: x.pending),
    "overridden": ("Whether an operator has set it.", lambda x: x.override is not None),
}


class SnapshotCollector(Collector):
    """Serves the latest snapshot, so a scrape never waits and may come from any thread."""

    def __init__(
        self,
        snapshot: actors.Snapshot,
        limits: Sequence[actors.LimitInfo] = (),
        totals: Totals | None = None,
    ) -> None:
        self.snapshot = snapshot
        self.limits = limits
        self.totals = totals or {}
        self.up = True

    def collect(self) -> Iterator[Metric]:
        snapshot = self.snapshot
        yield _up(self.up)
        taken = [(snapshot.at.timestamp(),)]
        yield _family("snapshot_timestamp_seconds", "When these values were read.", [], taken)
        yield from _jobs(snapshot)
        yield from _limits(self.limits, snapshot.holds)
        yield from _workers(snapshot)
        yield from _tasks(self.totals)


class Unreachable(Collector):
    """What is served in place of a snapshot that could not be read."""

    def collect(self) -> Iterator[Metric]:
        yield _up(False)


async def _read(client: Methods) -> tuple[actors.Snapshot, list[actors.LimitInfo], Totals]:
    return await client.snapshot(), await client.limits(), await read_totals(client)


async def read_collector(client: Methods) -> SnapshotCollector:
    return SnapshotCollector(*await _read(client))


@asynccontextmanager
async def open_collector(
    client: actors.Client,
    registry: CollectorRegistry = REGISTRY,
    *,
    interval: float | timedelta = 5.0,
) -> AsyncIterator[SnapshotCollector]:
    """Register a collector for the length of the block, and refresh it every `interval`."""
    period = seconds("interval", interval, positive=True)
    collector = await read_collector(client)

    async def mark_overdue() -> None:
        await trio.sleep(_SECONDS_TO_ANSWER)
        collector.up = False

    async def refresh() -> None:
        while True:
            await trio.sleep(period)
            async with actors.unwrapped_nursery() as reading:
                reading.start_soon(mark_overdue)
                try:
                    collector.snapshot, collector.limits, collector.totals = await _read(client)
                    collector.up = True
                except actors.StoreError:
                    collector.up = False
                reading.cancel_scope.cancel()

    registry.register(collector)
    try:
        async with actors.unwrapped_nursery() as nursery:
            nursery.start_soon(refresh)
            yield collector
            nursery.cancel_scope.cancel()
    finally:
        registry.unregister(collector)


def _family(
    name: str,
    meaning: str,
    labels: Sequence[str],
    samples: Iterable[tuple[*tuple[object, ...], float]],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    """Each sample is its label values, then its value."""
    family = kind(f"actors_{name}", meaning, labels=labels)
    for sample in samples:
        family.add_metric([str(label) for label in sample[:-1]], float(sample[-1]))
    return family


def _up(is_up: bool) -> Metric:
    return _family("up", "Whether the last read of the store worked.", [], [(is_up,)])


def _tasks(totals: Totals) -> Iterator[Metric]:
    lane = ["queue", "task"]
    ended = [(*names, "succeeded", tally.succeeded) for names, tally in totals.items()]
    ended += [(*names, "failed", tally.failed) for names, tally in totals.items()]
    yield _family(
        "task_attempts", "Attempts ended.", [*lane, "outcome"], ended, CounterMetricFamily
    )
    died = ((*names, tally.dead) for names, tally in totals.items())
    yield _family("task_deaths", "Jobs that became dead.", lane, died, CounterMetricFamily)
    waits = HistogramMetricFamily("actors_task_wait_seconds", "From due to started.", labels=lane)
    runs = HistogramMetricFamily("actors_task_run_seconds", "How long attempts ran.", labels=lane)
    for names, tally in totals.items():
        for family, times in (waits, tally.waits), (runs, tally.runs):
            buckets = [
                ("+Inf" if x == math.inf else str(x), times.count_up_to(x))
                for x in (*_BUCKETS, math.inf)
            ]
            family.add_metric(names, buckets, times.total)
    yield from (waits, runs)


def _jobs(snapshot: actors.Snapshot) -> Iterator[Metric]:
    lanes, now = snapshot.lanes, snapshot.at
    counts = ((x.queue, x.task, state, n) for x in lanes for state, n in x.counts.items())
    yield _family("jobs", "Stored jobs.", ["queue", "task", "state"], counts)
    ages = (
        (x.queue, x.task, max(0.0, (now - (x.oldest_pending or now)).total_seconds()))
        for x in lanes
    )
    yield _family("oldest_pending_seconds", "Age of the oldest ready job.", ["queue", "task"], ages)
    dead = [(snapshot.dead_bytes,)]
    yield _family("dead_bytes", "Roughly the space that dead jobs take.", [], dead)
    # Keys are counted rather than labelled: there may be one for every tenant.
    holds = Counter((x.queue or "", x.task or "", x.reason) for x in snapshot.holds)
    held = ((*labels, count) for labels, count in holds.items())
    yield _family("holds", "What keeps jobs from starting.", ["queue", "task", "reason"], held)
    for name, times in (("wait", snapshot.wait_time), ("run", snapshot.run_time)):
        samples = [("50", times.p50), ("99", times.p99)] if times else []
        yield _family(f"{name}_seconds", f"Recent {name} times.", ["percentile"], samples)


def _limits(limits: Sequence[actors.LimitInfo], holds: Iterable[actors.Hold]) -> Iterator[Metric]:
    # As with holds, no key becomes a label.
    wide = [info for info in limits if info.key is None]
    labels = ["limit", "queue", "task", "per_key"]
    names = [(x.limit or "", x.queue or "", x.task or "", str(x.per_key).lower()) for x in wide]
    for name, (meaning, read) in _LIMIT_METRICS.items():
        values = zip(names, map(read, wide), strict=True)
        samples = ((*each, value) for each, value in values if value is not None)
        yield _family(f"limit_{name}", meaning, labels, samples)
    of_keys = Counter((x.limit or "", x.queue or "", x.task or "") for x in limits if x.key)
    overrides = ((*each, count) for each, count in of_keys.items())
    yield _family("limit_key_overrides", "Keys that have an override.", labels[:3], overrides)
    reasons = Counter((x.limit, x.reason) for x in holds if x.limit)
    held = ((*each, count) for each, count in reasons.items())
    yield _family("limit_holds", "Holds by a named limit.", ["limit", "reason"], held)


def _workers(snapshot: actors.Snapshot) -> Iterator[Metric]:
    alive = [worker for worker in snapshot.workers if worker.alive]
    yield _family("workers", "Workers whose lease holds.", [], [(len(alive),)])
    slots = ((x.id, x.concurrency) for x in alive)
    yield _family("worker_slots", "The most jobs a worker runs.", ["worker"], slots)
    yield _family("worker_running", "Slots in use.", ["worker"], ((x.id, x.running) for x in alive))
    draining = ((x.id, x.draining) for x in alive)
    yield _family("worker_draining", "Whether it has been told to stop.", ["worker"], draining)
    ages = ((x.id, (snapshot.at - x.heartbeat_at).total_seconds()) for x in snapshot.workers)
    yield _family("worker_heartbeat_age_seconds", "Time since a heartbeat.", ["worker"], ages)
    fills = ((x.id, name, actor.fill) for x in alive for name, actor in x.actors.items())
    yield _family("channel_fill", "Items in an actor's channel.", ["worker", "actor"], fills)
    readings = ((x.id, name, value) for x in alive for name, value in x.pressure.items())
    yield _family("pressure", "A pressure source, from 0 to 1.", ["worker", "source"], readings)
    ended = [(x.id, "succeeded", x.succeeded) for x in alive]
    ended += [(x.id, "failed", x.failed) for x in alive]
    yield _family("attempts", "Attempts ended.", ["worker", "outcome"], ended, CounterMetricFamily)
