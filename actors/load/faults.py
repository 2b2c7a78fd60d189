"""Faults: when each strikes, whom, and how."""

import itertools
import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio

import actors
from actors.load.fleet import Fleet, Place
from actors.load.producers import sleep_until
from actors.load.record import History, Strike
from actors.load.scenario import Fault, Scenario
from actors.load.scratch import Scratch, hold_snapshot

# By name, since only Unix has them all.
_SIGNALS = {"kill": "SIGKILL", "term": "SIGTERM", "stop": "SIGSTOP"}


def _times(fault: Fault) -> Iterator[float]:
    if fault.every is None:
        return iter(sorted(fault.at))
    ticks = itertools.count(fault.every, fault.every)
    return itertools.takewhile(lambda at: at <= fault.until, ticks)


@dataclass
class Faults:
    scenario: Scenario
    fleet: Fleet
    scratch: Scratch
    history: History
    _one_outage: trio.Lock = field(default_factory=trio.Lock)

    async def run(self, drained: trio.Event) -> None:
        """Strike until the queue has drained and every fault with a set time has had its turn."""
        async with (
            actors.unwrapped_nursery() as striking,
            actors.unwrapped_nursery() as repeating,
        ):
            for n, fault in enumerate(self.scenario.faults):
                rng = random.Random(f"{self.scenario.seed} fault {n}")
                nursery = repeating if fault.every else striking
                nursery.start_soon(self._schedule, fault, rng, striking)
            await drained.wait()
            repeating.cancel_scope.cancel()

    async def _schedule(self, fault: Fault, rng: random.Random, striking: trio.Nursery) -> None:
        for at in _times(fault):
            await sleep_until(self.history.origin + at)
            if fault.kind == "outage":
                await striking.start(self._cut_off, fault)
                continue
            if fault.kind == "snapshot":
                striking.start_soon(self._hold_snapshot, fault)
                continue
            place = await self._victim(fault, rng)
            strike = Strike(fault.kind, time.monotonic(), process=place.process_number)
            place.strike, place.downtime = strike, fault.duration
            self.history.strikes.append(strike)
            place.send(signal.Signals[_SIGNALS[fault.kind]])
            if fault.kind == "stop":
                striking.start_soon(self._resume, place, strike, fault.duration)

    async def _victim(self, fault: Fault, rng: random.Random) -> Place:
        """A fault waits for a worker that is serving, since any other would not feel it."""
        places = [each for each in self.fleet.places if fault.worker in (None, each.number)]
        while not (sound := [each for each in places if each.process and not each.strike]):
            await trio.sleep(0.02)
        return rng.choice(sound)

    async def _resume(self, place: Place, strike: Strike, after: float) -> None:
        await trio.sleep(after)
        strike.end = time.monotonic()
        if place.strike is strike:
            place.send(signal.SIGCONT)
            place.strike = None

    async def _hold_snapshot(self, fault: Fault) -> None:
        self.history.strikes.append(strike := Strike("snapshot", time.monotonic()))
        await hold_snapshot(self.scratch.url, fault.duration)
        strike.end = time.monotonic()

    async def _cut_off(
        self, fault: Fault, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        assert self.scratch.outage
        async with self._one_outage:
            task_status.started()
            strike = Strike("outage", time.monotonic())
            self.history.strikes.append(strike)
            await self.scratch.outage(fault.duration)
            strike.end = time.monotonic()
