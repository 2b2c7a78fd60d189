"""The filters of `find` and the bulk operations, and what they cost."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

import actors
from actors.store.search import dead, ids, sources
from tests.support.connections import sql
from tests.support.effort import metered_client
from tests.support.stage import ONCE
from tests.support.waiting import idle, reaches


async def found(client, **filters):
    return [job.id for job in await client.find(**filters)]


async def test_every_way_to_look_gives_the_same_jobs(url, client, stage, monkeypatch):
    tasks = [stage.task(name, retry=ONCE) for name in "ab"]
    stage.fail("dead")
    stage.hold("running")
    later = {"scheduled": {"delay": 3600}, "pending": {"queue": "unserved"}}
    await client.enqueue_many(
        task.bind(label).options(key=key, tags=tags, priority=len(tags), **later.get(label, {}))
        for tags, label, key, task in itertools.product(
            ([], ["t"]), ("done", "dead", "running", *later), (None, "k", "l"), tasks
        )
    )
    suspects = "UPDATE actors_jobs SET crashes = 2 WHERE queue = 'unserved' AND key = 'l'"
    sql(url, suspects)
    async with stage.worker(client, queues=["default"]):
        await stage.starts(*["running"] * 12)
        for job in await client.find():
            if state := {"done": "completed", "dead": "dead"}.get(job.arguments["label"]):
                await reaches(client.job(job.id), state)
        jobs = await client.find()
        states = (None, "completed", "dead", "running", "scheduled", "pending")
        choices = itertools.product(states, (None, "a"), (None, "k"), (None, "t"))
        for few, (state, task, key, tag) in itertools.product((0, 500), choices):
            monkeypatch.setattr(sources, "_FEW", few)
            expected = [
                job.id
                for job in jobs
                if state in (None, job.state) and task in (None, job.task)
                if key in (None, job.key) and tag in (None, *job.tags)
            ]
            filters = {"state": state, "task": task, "key": key, "tag": tag}
            assert await found(client, **filters, limit=4, before=expected[0]) == expected[1:5]


@pytest.mark.parametrize("limit", [1, 1000])
async def test_pending_jobs_of_many_keys_are_found_in_order(client, stage, limit):
    call = stage.task().bind("x")
    jobs = await client.enqueue_many(call.options(key=str(n % 30)) for n in range(600))
    assert await found(client, task="work", limit=limit) == [job.id for job in jobs[::-1][:limit]]


async def test_a_search_costs_what_it_returns(url, stage):
    common, rare = stage.task("common"), stage.task("rare")
    async with actors.open_client(url) as client:
        for delay in (None, 3600):
            await client.enqueue(rare.bind("x").options(key="k", tags=["t"], delay=delay))
        await client.enqueue_many([stage.task("buried").bind("x")] * 2000)
        call = common.bind("x").options(key="other", tags=["other"])
        await client.enqueue_many([call, call.options(delay=3600)] * 2500)
    async with metered_client(url) as (client, meter):
        for filters in ({"task": rare}, {"key": "k"}, {"tag": "t"}):
            assert await found(client, **filters) == [2, 1]
            assert await found(client, **filters, state="scheduled") == [2]
        for filters in ({"task": "buried"}, {"task": common}, {"key": "other"}, {"tag": "other"}):
            assert len(await found(client, **filters, limit=2)) == 2
    assert meter.rows < 4000


async def test_an_error_is_found_by_literal_text_in_its_type_or_message(client, stage, monkeypatch):
    monkeypatch.setattr(ids, "_FEWEST_CANDIDATES", 1)
    monkeypatch.setattr("actors.store.jobs.find.BATCH_BYTES", 1)
    work = stage.task(retry=ONCE)
    stage.fail("odd", error=ValueError('50% of "é\\_"\n\0: bad'))
    stage.fail("plain", error=OSError("500 of them"))
    odd, plain, _ = await client.enqueue_many(map(work.bind, ["odd", "plain", "fine"]))
    async with stage.worker(client):
        await idle(client)
    for text in ("%", "_", 'of "é\\', "\n\0", "ValueError: 50", "ValueError:", ": bad"):
        assert await found(client, error=text, limit=1) == [odd.id], text
    for text in ("Traceback", "stage.py", "u00e9", "5_0", "valueerror", '","'):
        assert await found(client, error=text) == [], text
    assert await found(client, error=": ") == [plain.id, odd.id]
    assert await client.replay_all(error="OSError") == 1


async def test_jobs_are_found_by_unique_key_and_by_when_they_were_enqueued(client, stage):
    call = stage.task().bind("x")
    first, second, third = [await client.enqueue(call.options(unique_key=key)) for key in "abc"]
    then = (await second.info()).created_at
    assert await found(client, since=then) == [third.id, second.id]
    assert await found(client, until=then) == [first.id]
    assert await client.cancel_all(since=then, until=then + timedelta(microseconds=2)) == 1
    assert await found(client, unique_key="b", state="cancelled") == [second.id]


@pytest.mark.parametrize("name", ["tag", "unique_key", "error", "since", "until"])
async def test_a_missing_value_does_not_widen_a_destructive_call(autojump_clock, virtual, name):
    for method in (virtual.cancel_all, virtual.replay_all, virtual.purge):
        for value in (None, "", datetime.now(UTC).replace(tzinfo=None)):
            with pytest.raises(actors.ConfigError, match=name):
                await method(**{name: value})
    assert await virtual.find(**{name: None}) == []


async def test_the_size_of_dead_jobs_is_estimated(client, stage):
    label = "x" * 10_000
    stage.fail(label, error=ValueError())
    await client.enqueue_many([stage.task(retry=ONCE).bind(label)] * 30)
    async with stage.worker(client):
        await idle(client)
    assert 300_000 < await client._store.read(lambda tx: dead.estimate_bytes(30)) < 360_000
