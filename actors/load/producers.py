"""Producers. Arrivals follow the clock, not the queue, and a job is timed from its arrival."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import trio

import actors
from actors.load.record import History, Kind, Recorder, entry
from actors.load.scenario import Producer, Scenario
from actors.load.workflow import SIGNAL
from actors.load.workload import Workload

_BATCH_JOBS = 1000
_BATCH_BYTES = 8 * 2**20


def arrivals(producer: Producer, rng: random.Random) -> Iterator[float]:
    """Seconds from the start of the run: bursts, or a Poisson process whose rate may ramp."""
    if producer.rate is None:
        every = producer.every or math.inf
        for n in range(max(1, math.ceil(producer.duration / every))):
            yield from itertools.repeat(producer.start + (n and n * every), producer.count or 0)
        return
    first = producer.rate
    last = first if producer.ramp_to is None else producer.ramp_to
    peak, at = max(first, last), 0.0
    while (at := at + rng.expovariate(peak)) < producer.duration:
        if rng.random() * peak <= first + (last - first) * at / producer.duration:
            yield producer.start + at


async def sleep_until(moment: float) -> None:
    await trio.sleep(max(0.0, moment - time.monotonic()))


@dataclass(slots=True)
class _Order:
    call: actors.Call[Any]
    key: str | None
    arrival: float
    delay: float
    follows: bool  # Depends on the order before it.
    cancel_after: float | None
    signal_gaps: list[float]
    costs: dict[str, int]


@dataclass
class Producers:
    scenario: Scenario
    workload: Workload
    client: actors.Client
    recorder: Recorder
    history: History
    acknowledged: int = 0

    async def run(self) -> None:
        async with actors.unwrapped_nursery() as nursery:
            for n, producer in enumerate(self.scenario.producers):
                rng = random.Random(f"{self.scenario.seed} producer {n}")
                nursery.start_soon(self._produce, producer, rng, nursery)

    async def _produce(self, producer: Producer, rng: random.Random, nursery: trio.Nursery) -> None:
        names, weights = list(producer.tasks), list(itertools.accumulate(producer.tasks.values()))
        batch: list[_Order] = []
        size, now = 0, 0.0
        for offset in arrivals(producer, rng):
            arrival = self.history.origin + offset
            if arrival > now or len(batch) >= _BATCH_JOBS or size >= _BATCH_BYTES:
                await self._enqueue(batch, nursery)
                await sleep_until(arrival)
                batch, size, now = [], 0, time.monotonic()
            [name] = rng.choices(names, cum_weights=weights)
            batch += self._orders(name, producer.key, arrival, rng)
            size += self.scenario.tasks[name].payload_bytes
        await self._enqueue(batch, nursery)

    def _orders(
        self, name: str, key: str | None, arrival: float, rng: random.Random
    ) -> list[_Order]:
        spec = self.scenario.tasks[name]
        if key is None and spec.keys:
            key = f"key-{rng.randint(1, spec.keys)}"
        orders: list[_Order] = []
        for _ in range(spec.chain):
            call = self.workload.call(name, rng.getrandbits(48), self.history.origin, key)
            if spec.delay:
                call = call.options(delay=spec.delay)
            if costs := {limit: rng.randint(*bounds) for limit, bounds in spec.cost.items()}:
                call = call.options(cost=costs)
            if orders:
                call = call.options(depends_on=[orders[-1].call])
            elif spec.chain > 1:
                call = call.options()  # Calls of one batch are told apart by identity.
            doomed = rng.random() < spec.cancel_rate
            cancel_after = rng.uniform(0, spec.cancel_within) if doomed else None
            within = spec.workflow.signal_within if spec.workflow else 0.0
            gaps = [rng.uniform(0, within) for _ in range(spec.signals)]
            orders.append(
                _Order(call, key, arrival, spec.delay, bool(orders), cancel_after, gaps, costs)
            )
        return orders

    async def _enqueue(self, batch: list[_Order], nursery: trio.Nursery) -> None:
        if not batch:
            return
        sent = time.monotonic()
        # Until the answer comes they are in doubt, and stay so if the run ends first.
        self.history.in_doubt += len(batch)
        while True:
            try:
                jobs = await self.client.enqueue_many(order.call for order in batch)
                break
            except actors.StoreError as error:
                if error.in_doubt:
                    return
                if not self._struck_since(sent):
                    raise
                await trio.sleep(0.1)
        self.history.in_doubt -= len(batch)
        self.acknowledged += len(batch)
        entries, answered = [], time.monotonic()
        for n, (order, job) in enumerate(zip(batch, jobs, strict=True)):
            task = order.call.task
            lane = self.recorder.lane(task.name, task.policy.queue, order.key)
            earliest, due = sent + order.delay, order.arrival + order.delay
            entries.append(entry(Kind.ACKNOWLEDGED, job.id, earliest, value=due, lane=lane))
            if task.policy.ordered:
                entries.append(entry(Kind.ENQUEUED, job.id, sent, value=answered))
            for limit, cost in order.costs.items():
                name = self.recorder.lane(limit, "", None)
                entries.append(entry(Kind.COST, job.id, sent, other=cost, lane=name))
            if order.follows:
                entries.append(entry(Kind.DEPENDS, job.id, sent, other=jobs[n - 1].id))
            if order.cancel_after is not None:
                nursery.start_soon(self._cancel, job, order.cancel_after)
            if order.signal_gaps:
                nursery.start_soon(self._signal, job, order.signal_gaps)
        self.recorder.append(b"".join(entries))

    async def _cancel(self, job: actors.Job[Any], after: float) -> None:
        await trio.sleep(after)
        asked = time.monotonic()
        try:
            if await job.cancel():
                self.recorder.append(entry(Kind.CANCEL, job.id, time.monotonic()))
        except actors.JobNotFound:
            pass  # The checker reports it as lost.
        except actors.StoreError:
            if not self._struck_since(asked):
                raise

    async def _signal(self, job: actors.Job[Any], gaps: list[float]) -> None:
        """Send 1, 2, 3 and so on. The first goes twice, which its unique key must hide."""
        with suppress(actors.JobNotFound):  # The checker reports it as lost.
            for number, gap in enumerate(gaps, 1):
                await trio.sleep(gap)
                for _ in range(2 if number == 1 else 1):
                    await self._send(job, number)
            self.recorder.append(entry(Kind.SIGNALLED, job.id, time.monotonic()))

    async def _send(self, job: actors.Job[Any], number: int) -> None:
        asked = time.monotonic()
        while True:
            try:
                await job.signal(SIGNAL, number, unique_key=str(number))
                return
            except actors.StoreError:
                if not self._struck_since(asked):
                    raise
                await trio.sleep(0.1)

    def _struck_since(self, moment: float) -> bool:
        return any(strike.end >= moment for strike in self.history.strikes)
