"""Jobs that were in crashes: how they restart, and which of them ends dead."""

import contextlib

import pytest
import trio

import actors
from actors.store import rescue
from actors.store.jobs.crashes import next_company
from tests.support.stage import hold_for
from tests.support.waiting import until

LEASE = 15


class Fleet:
    """One worker at a time, which dies whenever a job says so, and is replaced."""

    def __init__(self, client):
        self.client, self.crashes, self.starts = client, [], []

        @actors.task(name="work")
        async def work(seconds: float, kills: bool = False) -> None:
            self.starts.append((actors.current_job().id, trio.current_time()))
            await trio.sleep(seconds)
            if kills:
                await self.kill()
                await trio.sleep_forever()

        self.work = work

    async def kill(self):
        """To the store this is a death. The process goes on, and its attempts are superseded."""

        def die(tx):
            running = yield "SELECT id FROM actors_jobs WHERE state = 'running'", {}
            [(worker,)] = yield "UPDATE actors_workers SET lease = 0 RETURNING id", {}
            yield "UPDATE actors_workers SET heartbeat_at = :now", {"now": tx.now}
            yield from rescue.rescue(tx, worker, LEASE)
            return [job for (job,) in running]

        with trio.CancelScope(shield=True):
            self._life.cancel()
            self.crashes.append(await self.client._store.write(die))

    @contextlib.asynccontextmanager
    async def serving(self, concurrency):
        async def serve():
            while True:
                with trio.CancelScope() as self._life:
                    options = {"concurrency": concurrency, "lease": LEASE, "grace": 0}
                    await actors.serve_worker(self.client, [self.work], **options)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)
            yield
            nursery.cancel_scope.cancel()


def test_company_is_halved_down_to_one():
    companies = [next_company(None, 100)]
    while companies[-1] > 1:
        companies.append(next_company(companies[-1], 100))
    assert companies == [50, 25, 12, 6, 3, 1]


async def test_a_thousand_jobs_that_were_killed_twice_all_restart_at_once(autojump_clock, virtual):
    fleet = Fleet(virtual)
    await virtual.enqueue_many([fleet.work.bind(3600)] * 1000)
    async with fleet.serving(1000):
        for started in 1000, 2000:
            await until(lambda started=started: len(fleet.starts) == started, 2 * LEASE)
            await fleet.kill()
        await until(lambda: len(fleet.starts) == 3000, 2 * LEASE)


@pytest.mark.parametrize("culprits", [1, 3])
async def test_a_culprit_dies_alone_and_no_neighbour_does(autojump_clock, virtual, culprits):
    fleet = Fleet(virtual)
    good = await virtual.enqueue_many([fleet.work.bind(20)] * 30)
    bad = await virtual.enqueue_many([fleet.work.bind(1, kills=True)] * culprits)
    good += await virtual.enqueue_many([fleet.work.bind(20)] * 100)
    async with fleet.serving(64):
        await virtual.wait_idle()
    assert {(await job.info()).state for job in good} == {"completed"}
    for job in bad:
        assert (await job.info()).state == "dead"
        assert [crash for crash in fleet.crashes if job.id in crash][-1] == [job.id]
    assert trio.current_time() < 400 * culprits


async def test_a_long_job_outlives_two_culprits(autojump_clock, virtual):
    fleet = Fleet(virtual)
    innocent = await virtual.enqueue(fleet.work.bind(3600))
    async with fleet.serving(10):
        for _ in range(2):
            with pytest.raises(actors.JobFailed, match="WorkerLost"):
                await (await virtual.enqueue(fleet.work.bind(0.1, kills=True))).result()
            await trio.sleep(60)
        await innocent.result()
    assert (await innocent.info()).crashes >= 5


async def test_a_suspect_that_waits_its_turn_says_so(autojump_clock, virtual):
    fleet = Fleet(virtual)
    jobs = await virtual.enqueue_many([fleet.work.bind(3600)] * 8)
    async with fleet.serving(8):
        for started in 8, 16, 24:
            await until(lambda started=started: len(fleet.starts) == started, 2 * LEASE)
            await trio.sleep(10)
            await fleet.kill()
        await until(lambda: len(fleet.starts) == 28)
        assert (await hold_for(virtual, "suspect")).task == "work"
        assert await jobs[-1].why() == (
            "It has been in 3 crashes, so it is suspected of crashing its worker, "
            "and waits its turn to run among at most 4 suspects."
        )
        await until(lambda: len(fleet.starts) == 32, 20)
    assert 10 < fleet.starts[-1][1] - fleet.starts[27][1] < 15
