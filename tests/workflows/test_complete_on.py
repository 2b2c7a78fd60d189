"""Completing a job in its handler's own transaction."""

import contextlib

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
import trio
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession

import actors
from tests.client.test_connections import async_engine, engine_url
from tests.support.connections import connect, is_postgres, sql
from tests.support.waiting import idle, reaches, result, until
from tests.workflows.flows import Payment, double, square
from tests.workflows.support import ONCE, children_of, started

PAY = "INSERT INTO payments VALUES (1)"
TWICE = actors.Retry(attempts=2, base=0.001)


@pytest.fixture
async def postgres_client(postgres_url):
    async with actors.open_client(postgres_url) as client:
        yield client


def open_blocking(url, kind):
    if kind == "psycopg2" and is_postgres(url):
        return contextlib.closing(psycopg2.connect(url))
    if kind == "sqlalchemy":
        driver = "psycopg" if is_postgres(url) else "pysqlite"
        return orm.Session(
            sqlalchemy.create_engine(engine_url(url, driver), poolclass=sqlalchemy.NullPool)
        )
    return connect(url)


def _pay(url, kind):
    """The first attempt rolls back and the second commits. Both then fail."""
    job = actors.blocking.current_job()
    job.progress(1, 2)
    with open_blocking(url, kind) as held:
        held.execute(sqlalchemy.text(PAY)) if kind == "sqlalchemy" else held.cursor().execute(PAY)
        job.complete_on(held, Payment(job.attempt, "r"))
        held.rollback() if job.attempt == 1 else held.commit()
    raise OSError


@actors.task(retry=TWICE)
def pay_in_thread(url: str, kind: str) -> Payment:
    _pay(url, kind)


@actors.task(retry=TWICE, runs_in="process")
def pay_in_process(url: str, kind: str) -> Payment:
    _pay(url, kind)


@actors.task(retry=TWICE)
async def pay_on_trio(url: str, kind: str) -> Payment:
    job = actors.current_job()
    job.progress(1, 2)
    with connect(url) as held:
        held.execute(PAY)
        await job.complete_on(held, Payment(job.attempt, "r"))
        held.rollback() if job.attempt == 1 else held.commit()
    raise OSError


@actors.task(retry=TWICE, runs_in="asyncio")
async def pay_on_asyncio(url: str, kind: str) -> Payment:
    job = actors.aio.current_job()
    job.progress(1, 2)
    if kind == "sqlalchemy":
        held = AsyncSession(async_engine(url, "asyncpg" if is_postgres(url) else "aiosqlite"))
    elif not is_postgres(url):
        held = await aiosqlite.connect(url, timeout=30)
    elif kind == "psycopg":
        held = await psycopg.AsyncConnection.connect(url)
    else:
        held = await asyncpg.connect(url)
        await held.execute("BEGIN")
    text = sqlalchemy.text if kind == "sqlalchemy" else str
    await held.execute(text(PAY))
    await job.complete_on(held, Payment(job.attempt, "r"))
    await held.execute(text("ROLLBACK" if job.attempt == 1 else "COMMIT"))
    await held.close()
    raise OSError


async def test_the_effect_and_the_end_commit_together_on_every_connection(client, url):
    sql(url, "CREATE TABLE payments (id integer)")
    kinds = {
        pay_in_thread: ["plain", "psycopg2", "sqlalchemy"],
        pay_in_process: ["plain"],
        pay_on_trio: ["plain"],
        pay_on_asyncio: ["asyncpg", "psycopg", "sqlalchemy"],
    }
    async with actors.open_worker(client, list(kinds), processes=1):
        for task, kind in [(x, kind) for x, own in kinds.items() for kind in own]:
            job = await client.enqueue(task.bind(url, kind))
            assert await result(job) == Payment(2, "r")
            info = await job.info()
            assert (len(info.errors), info.progress.done) == (1, 1), (task, kind)
    assert len(sql(url, "SELECT * FROM payments")) == 8
    assert {state: n for state, n in (await client.snapshot()).counts.items() if n} == {
        "completed": 8
    }


@actors.task(max_concurrent=1)
def settle(url: str, number: int) -> int:
    with connect(url) as connection:
        actors.blocking.current_job().complete_on(connection, number)
        connection.commit()
    return -1


async def total(_: None, children: actors.Children[int]) -> int:
    return sum(await children.results())


async def test_callers_parents_dependents_and_caps_learn_of_the_end(client, url):
    @actors.task(finalize=total)
    async def tree() -> None:
        actors.current_job().spawn_children(settle.bind(url, n) for n in (1, 2))

    @actors.task
    async def flow():
        return await actors.current_job().call_many("c", [tree.bind(), settle.bind(url, 4)])

    async with started(client, flow, tree, settle, square) as job:
        first = settle.bind(url, 0)
        _, after = await client.enqueue_many([first, square.bind(3).options(depends_on=[first])])
        assert (await result(job), await result(after)) == ([3, 4], 9)
        await idle(client)


async def test_a_rollback_leaves_the_job_to_end_as_usual(client, url):
    @actors.task
    def flow() -> int:
        with connect(url) as connection:
            actors.blocking.current_job().complete_on(connection, 1)
        return 2

    async with started(client, flow) as job:
        assert await result(job) == 2


async def test_a_superseded_attempt_can_write_nothing(client, url):
    errors = []

    @actors.task
    def flow():
        job = actors.blocking.current_job()
        job.step("first", double, 1)
        sql(url, "UPDATE actors_jobs SET token = token + 1")
        with connect(url) as connection, pytest.raises(actors.JobLost) as lost:
            job.complete_on(connection)
        errors.append(lost.value)

    @actors.task
    def stepper():
        job = actors.blocking.current_job()
        with pytest.raises(actors.JobLost) as lost:
            job.step("lost", sql, url, "UPDATE actors_jobs SET token = token + 1")
        errors.append(lost.value)

    for task, steps in [(flow, ["first"]), (stepper, [])]:
        async with started(client, task) as job:
            await until(lambda: errors)
            info = await job.info()
        errors.clear()
        assert ([step.name for step in info.steps], info.finished_at) == (steps, None)


def after_spawn(job, connection):
    job.spawn_child(square.bind(1))
    job.complete_on(connection)


def after_call(job, connection):
    job.call("c", square.bind(1))
    job.complete_on(connection)


def before_step(job, connection):
    job.complete_on(connection)
    job.step("s", double, 1)


def before_wait(job, connection):
    job.complete_on(connection)
    job.sleep("s", 1)


@pytest.mark.parametrize("misuse", [after_spawn, after_call, before_step, before_wait])
async def test_children_and_later_steps_are_refused(sqlite_url, misuse):
    @actors.task(retry=ONCE)
    def flow():
        with connect(sqlite_url) as connection:
            misuse(actors.blocking.current_job(), connection)

    async with actors.open_client(sqlite_url) as client, started(client, flow, square) as job:
        with pytest.raises(actors.JobFailed, match=r"ConfigError.*complete_on"):
            await result(job)


@pytest.mark.parametrize("meanwhile", ["runs", "returns", "parent cancelled", "cancelled"])
async def test_an_open_transaction_holds_up_no_other_job(postgres_client, postgres_url, meanwhile):
    client, locked, committed = postgres_client, trio.Event(), trio.Event()
    go_on = trio.Event()

    @actors.task
    async def holder() -> int:
        job = actors.current_job()
        await job.complete_on(connection, 10)
        job.progress(1)
        locked.set()
        if meanwhile != "returns":
            with trio.CancelScope(shield=True):
                await committed.wait()
        return 0

    @actors.task
    async def sibling() -> int:
        await go_on.wait()
        actors.current_job().progress(1)
        return await actors.current_job().step("s", double, 1)

    @actors.task(finalize=total)
    async def tree() -> None:
        actors.current_job().spawn_children([holder.bind(), sibling.bind(), sibling.bind()])

    with connect(postgres_url) as connection:
        async with (
            started(client, tree, holder, sibling, square) as job,
            actors.open_client(postgres_url) as other,
            trio.open_nursery() as nursery,
        ):
            try:
                await locked.wait()
                held, *siblings = await children_of(client, job)
                if meanwhile == "parent cancelled":
                    await job.cancel()
                if meanwhile == "cancelled":
                    nursery.start_soon(other.job(held.id).cancel)
                    blocked = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'"
                    await until(lambda: sql(postgres_url, blocked))
                ending = "cancelled" if meanwhile == "parent cancelled" else "completed"
                if ending == "completed":
                    go_on.set()
                for each in siblings:
                    await reaches(client.job(each.id), ending)
                assert await result(await client.enqueue(square.bind(3))) == 9
            finally:
                connection.commit()
                committed.set()
            assert await result(client.job(held.id)) == 10
            await reaches(job, ending)
