"""The actors together: what one's trouble does to the others."""

import pytest
import trio

import actors
from actors.worker import wiring
from tests.support.connections import is_postgres, sql
from tests.support.waiting import idle


async def test_a_result_that_the_database_rejects_kills_only_its_job(client, url):
    @actors.task
    async def echo(n: int) -> int:
        runs.append(n)
        return n

    if is_postgres(url):
        sql(url, "ALTER TABLE actors_jobs ADD CONSTRAINT unlucky CHECK (result <> '13')")
    else:
        trigger = "TRIGGER t BEFORE UPDATE ON actors_jobs WHEN new.result = '13'"
        sql(url, f"CREATE {trigger} BEGIN SELECT raise(ABORT, 'unlucky'); END")
    runs = []
    jobs = await client.enqueue_many(map(echo.bind, range(20)))
    async with client.events() as events, actors.open_worker(client, [echo]):
        await idle(client)
        ends = {}
        with trio.fail_after(30):
            async for event in events:
                if event.kind in ("completed", "dead"):
                    assert ends.setdefault(event.job_id, event) is event
                    if len(ends) == 20:
                        break
    assert sorted(runs) == list(range(20))
    assert [job_id for job_id, event in ends.items() if event.kind == "dead"] == [jobs[13].id]
    assert "unlucky" in (await jobs[13].info()).errors[-1].message
    counts = (await client.snapshot()).counts
    assert (counts["completed"], counts["dead"]) == (19, 1)


@pytest.mark.parametrize("name", ["RateLimiter", "Scheduler", "Dispatcher", "Finalizer"])
async def test_an_actor_that_dies_takes_the_worker_down(sqlite_url, monkeypatch, name):
    async def die(*_, **__):
        await trio.sleep(0.02)
        raise ZeroDivisionError

    monkeypatch.setattr(getattr(wiring, name), "run", die)
    task = actors.task(lambda: None, name="task")
    async with actors.open_client(sqlite_url) as client:
        await client.enqueue(task.bind())
        with trio.fail_after(30), pytest.raises((ZeroDivisionError, ExceptionGroup)) as caught:
            await actors.serve_worker(client, [task])
    # Its neighbours may add that their channels broke.
    assert ExceptionGroup("", [caught.value]).subgroup(ZeroDivisionError)
