"""`unique_for`: a duplicate also resolves to a job that has lately completed."""

import pytest
import trio

import actors
from actors.store.jobs import unique_keys
from tests.support.waiting import idle, reaches, result


@actors.task(retry=actors.Retry(attempts=1))
async def echo(text: str) -> str:
    assert text != "fail"
    return text


def post(text, message="m", **options):
    return echo.bind(text).options(**{"unique_key": message, "unique_for": 3600, **options})


async def test_a_repost_gets_the_completed_job_unless_that_came_to_nothing(client):
    cancelled = await client.enqueue(post("cancelled"))
    await cancelled.cancel()
    async with actors.open_worker(client, [echo]):
        await reaches(await client.enqueue(post("fail")), "dead")
        await result(first := await client.enqueue(post("first")))
        calls = [post("again"), post("new", "n"), post("replacing", on_duplicate="replace")]
        jobs = await client.enqueue_many([*calls, post("other tenant", key="k")])
        assert [await result(job) for job in jobs] == ["first", "new", "first", "other tenant"]
    assert [(job.id == first.id, job.duplicate) for job in jobs[:2]] == [(True, True), (False,) * 2]


async def test_the_time_counts_from_completion_and_retention_waits_for_it(virtual, autojump_clock):
    async with actors.open_worker(virtual, [echo], retention=actors.Retention(keep=0, min_age=1)):
        first = await virtual.enqueue(post("first", delay=1000))
        await trio.sleep(4500)
        assert await result(await virtual.enqueue(post("second"))) == "first"
        await trio.sleep(200)
        with pytest.raises(actors.JobNotFound):
            await first.info()
        assert await result(await virtual.enqueue(post("third"))) == "third"


async def test_the_key_is_free_after_that_time_or_a_purge(virtual, autojump_clock):
    async with actors.open_worker(virtual, [echo]):
        await result(await virtual.enqueue(post("first")))
        await trio.sleep(3601)
        assert await result(second := await virtual.enqueue(post("second"))) == "second"
        assert await second.purge()
        assert await result(await virtual.enqueue(post("third"))) == "third"


async def test_a_job_that_comes_and_goes_during_an_enqueue_is_found(postgres_url, monkeypatch):
    def blind_once(tx, entries):
        monkeypatch.undo()
        yield from ()

    async with actors.open_client(postgres_url) as client, actors.open_worker(client, [echo]):
        first = await client.enqueue(post("first"))
        await idle(client)
        monkeypatch.setattr(unique_keys, "resolve", blind_once)
        assert (await client.enqueue(post("second"))).id == first.id


async def test_it_needs_a_unique_key(virtual, autojump_clock):
    with pytest.raises(actors.ConfigError, match="unique_for needs a unique_key"):
        await virtual.enqueue(echo.bind("x").options(unique_for=5))
