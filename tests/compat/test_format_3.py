"""What only version 3 stores. Its files have the jobs of version 2's too, as upgraded."""

from datetime import date, timedelta

import actors
from actors.store.history import periods
from tests.compat.test_formats import load
from tests.support.connections import sql
from tests.support.waiting import reaches, result, until

DAY = date(2030, 1, 2)


@actors.task(name="echo", queue="third", retention=actors.Retention(keep=7))
async def echo(value):
    return value


def charge() -> str:
    raise AssertionError("its error is stored")


def invoice() -> date:
    raise AssertionError("its result is stored")


@actors.task(name="saga", queue="third")
async def saga(number: int) -> tuple[str, date, bool, str]:
    job = actors.current_job()
    await job.on_abort("undo", echo.bind(("undone", number)))
    try:
        outcome = await job.step("charge", charge)
    except LookupError as error:
        outcome = str(error)
    due = await job.step("invoice", invoice)
    return outcome, due, await job.patched("later"), await job.receive("go", str)


async def test_its_workflows_streams_and_inbox_are_taken_up(url):
    load(url, 3)
    async with actors.open_client(url) as client:
        [done] = await client.find(task=echo)
        assert await client.job(done.id).result() == {"on": DAY, "ids": {1}}
        again = echo.bind(None).options(unique_key="once", unique_for=timedelta(days=30_000))
        assert (await client.enqueue(again)).id == done.id

        undone, resumed = [client.job(job.id, saga) for job in await client.find(task=saga)]
        assert [(x.step, x.value) for x in await resumed.emitted()] == [("invoice", DAY)]
        await resumed.signal("go", "sent")
        await undone.cancel()
        async with actors.open_worker(client, [echo, saga], lease=0.5):
            assert await result(resumed) == ("declined", DAY, False, "sent")
            await client.job(await until(lambda: id_of(url, "from the inbox"))).result()
            await reaches(undone, "cancelled")
        assert await client.job((await client.find(parent=undone))[0].id).result() == ("undone", 2)


def id_of(url, unique_key):
    return sql(url, f"SELECT max(id) FROM actors_status WHERE unique_key = '{unique_key}'")[0][0]


async def test_its_history_is_read(url):
    load(url, 3)
    async with actors.open_client(url) as client:
        totals = await client._store.read(periods.read_totals)
    assert totals["third", "echo"].succeeded == 1
