"""The dispatcher by itself: commands go in, and one outcome for each claim comes out."""

import threading
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import actors
from actors.model.work import Ending
from actors.worker.attempts.state import WorkerContext
from actors.worker.dispatcher import Dispatcher
from actors.worker.handlers.stuck import StuckThreads
from actors.worker.messages import Interrupt, Start, Stop
from tests.worker.claims import claim


class Rig:
    """Each attempt runs until the test releases them all."""

    def __init__(self, client, nursery):
        self._client, self._nursery = client, nursery
        self.started, self.release = [], trio.Event()
        self.commands, self._commands = trio.open_memory_channel(10)
        self._outcomes, self.outcomes = trio.open_memory_channel(1)

    async def wait(self) -> None:
        self.started.append(actors.current_job().id)
        await self.release.wait()

    def start(self, function):
        context = WorkerContext(self._client, (), print, lambda: False)
        tasks = {"task": actors.task(function, name="task")}
        dispatcher = Dispatcher(
            tasks, (), context, StuckThreads(10, pytest.fail, pytest.fail), on_ctrl_c=pytest.fail
        )
        self._nursery.start_soon(
            partial(dispatcher.run, commands=self._commands, outcomes=self._outcomes)
        )

    async def send(self, *commands):
        for command in commands:
            self.commands.send_nowait(command)
        await wait_all_tasks_blocked()

    async def endings(self, count):
        outcomes = []
        while len(outcomes) < count:
            outcomes += await self.outcomes.receive()
        assert len(outcomes) == count
        return {each.claim.id: each.ending for each in outcomes}


@pytest.fixture
async def rig(autojump_clock, virtual, nursery):
    return Rig(virtual, nursery)


@pytest.mark.parametrize("size", [1, 20])
async def test_it_starts_all_in_order_and_loses_none_to_a_full_channel(autojump_clock, rig, size):
    rig.start(rig.wait)
    for first in range(0, 20, size):
        await rig.send(Start([claim(n) for n in range(first, first + size)]))
    assert rig.started == list(range(20))
    rig.release.set()
    await wait_all_tasks_blocked()
    assert await rig.endings(20) == dict.fromkeys(range(20), Ending.COMPLETED)
    rig.commands.close()
    assert [each async for each in rig.outcomes] == []


async def test_it_stops_only_the_attempts_that_are_named(autojump_clock, rig):
    rig.start(rig.wait)
    claims = list(map(claim, range(4)))
    # The last is another claim of job 1, which has long ended.
    await rig.send(Start(claims))
    await rig.send(Stop([claims[0], claims[2], claim(1)]))
    assert await rig.endings(2) == dict.fromkeys([0, 2], Ending.RELEASED)
    rig.release.set()
    assert await rig.endings(2) == dict.fromkeys([1, 3], Ending.COMPLETED)


async def test_an_interrupt_releases_what_runs_and_what_comes_later(autojump_clock, rig):
    rig.start(rig.wait)
    await rig.send(Start([claim(0)]))
    await rig.send(Interrupt(), Start([claim(1)]))
    assert await rig.endings(2) == {0: Ending.RELEASED, 1: Ending.UNSTARTED}
    assert rig.started == [0]


@pytest.mark.parametrize("in_thread", [False, True], ids=["async", "def"])
async def test_a_claim_that_comes_stopped_never_runs(autojump_clock, rig, in_thread):
    rig.start((lambda: rig.started.append(0)) if in_thread else rig.wait)
    await rig.send(Start([claim(0)], stopped=True))
    assert await rig.endings(1) == {0: Ending.UNSTARTED}
    assert not rig.started


@pytest.mark.parametrize("timeout", [None, 60])
async def test_a_thread_that_outlasts_an_interrupt_is_abandoned(autojump_clock, rig, timeout):
    def block() -> None:
        started.set()
        leave.wait(10)

    started, leave = threading.Event(), threading.Event()
    rig.start(block)
    await rig.send(Start([claim(0, timeout=timeout)]))
    await trio.to_thread.run_sync(started.wait, 10)
    await rig.send(Interrupt())
    autojump_clock.jump(1)
    assert await rig.endings(1) == {0: Ending.ABANDONED}
    leave.set()
