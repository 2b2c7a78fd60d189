"""A server that takes connections and never answers.

The clock is virtual once the server is silent, so the real deadlines are checked at no cost.
"""

import contextlib
import socket
import sqlite3

import pytest
import trio
import trio.testing

import actors
from tests.support.connections import sql
from tests.support.postgres import HOST, with_port
from tests.support.waiting import result, until

PATIENCE, CANCEL_SECONDS = 30, 3


@actors.task
async def echo(text: str) -> str:
    return text


@actors.task
async def forever() -> None:
    await trio.sleep_forever()


CALLS = {
    "enqueue": lambda client: client.enqueue(echo.bind("a")),
    "keyed enqueue": lambda client: client.enqueue(echo.bind("a").options(unique_key="k")),
    "find": lambda client: client.find(),
    "snapshot": lambda client: client.snapshot(),
    "info": lambda client: client.job(1).info(),
    "cancel": lambda client: client.job(1).cancel(),
    "replay": lambda client: client.job(1).replay(),
    "cancel_all": lambda client: client.cancel_all(),
    "purge": lambda client: client.purge(),
    "pause": lambda client: client.pause(queue="default"),
    "wait_idle": lambda client: client.wait_idle(),
}


@pytest.fixture
def fall_silent(proxy, mock_clock):
    """Call it to silence the server. It gives a function that tells the seconds since.

    pytest-trio uses `mock_clock` only if the test itself names it too.
    """
    mock_clock.rate = 1

    def fall():
        proxy.black_hole()
        mock_clock.rate, mock_clock.autojump_threshold = 0, 0.002
        began = trio.current_time()
        return lambda: trio.current_time() - began

    return fall


@pytest.fixture
def url(postgres_url, proxy):
    return proxy.url_for(postgres_url)


async def test_every_call_fails_after_30_seconds(url, mock_clock, fall_silent):
    took = {}

    async def time_call(name, client):
        with pytest.raises(actors.StoreError, match="did not answer"):
            await CALLS[name](client)
        took[name] = round(elapsed())

    async with contextlib.AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(actors.open_client(url)) for name in CALLS}
        elapsed = fall_silent()
        async with trio.open_nursery() as nursery:
            for name, client in clients.items():
                nursery.start_soon(time_call, name, client)
    assert took == pytest.approx(dict.fromkeys(CALLS, PATIENCE), abs=2)


async def test_calls_that_wait_in_line_fail_after_30_seconds_too(url, mock_clock, fall_silent):
    async def fail(call):
        with pytest.raises(actors.StoreError):
            await call(client)

    async with actors.open_client(url) as client:
        elapsed = fall_silent()
        async with trio.open_nursery() as nursery:
            for call in [*CALLS.values()] * 10:
                nursery.start_soon(fail, call)
        assert elapsed() < PATIENCE + 3


@pytest.mark.parametrize("name", [*CALLS, "result"])
async def test_a_call_is_cancelled_and_its_client_closed_in_3_seconds(
    url, mock_clock, fall_silent, name
):
    call = CALLS.get(name, lambda client: client.job(1).result())
    with trio.CancelScope() as scope:
        async with actors.open_client(url) as client:
            await client.enqueue(echo.bind("a"))
            elapsed = fall_silent()
            scope.deadline = trio.current_time() + 1
            await call(client)
    assert scope.cancelled_caught
    assert elapsed() <= 1 + CANCEL_SECONDS


async def test_opening_can_be_cancelled(url, mock_clock, fall_silent):
    elapsed = fall_silent()
    with trio.move_on_after(1):
        async with actors.open_client(url):
            pytest.fail("it opened")
    assert elapsed() == 1


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
async def test_a_cancelled_worker_leaves_in_3_seconds(url, mock_clock, fall_silent, busy):
    with trio.CancelScope() as scope:
        async with actors.open_client(url) as client, actors.open_worker(client, [echo, forever]):
            if busy:
                await client.enqueue(forever.bind())
            await result(await client.enqueue(echo.bind("a")))
            elapsed = fall_silent()
            scope.deadline = trio.current_time() + 2
            await trio.sleep_forever()
    assert elapsed() <= 2 + CANCEL_SECONDS


async def test_a_worker_that_is_already_leaving_can_be_cancelled(url, mock_clock, fall_silent):
    with trio.CancelScope() as scope:
        async with actors.open_client(url) as client, actors.open_worker(client, [echo], grace=0):
            await result(await client.enqueue(echo.bind("a")))
            elapsed = fall_silent()
            scope.deadline = trio.current_time() + 2
    assert elapsed() <= 2 + CANCEL_SECONDS


async def cancel_with_outcomes_in_hand(client, slow_down):
    """Two jobs end, one after the other, as their worker is cancelled. Gives their states."""
    started, turns = [], [trio.Event(), trio.Event()]

    @actors.task
    async def step(n: int) -> None:
        started.append(n)
        await turns[n].wait()

    jobs = await client.enqueue_many([step.bind(0), step.bind(1)])
    with trio.CancelScope() as scope:
        async with actors.open_worker(client, [step]):
            await until(lambda: len(started) == 2)
            slow_down()
            for turn in turns:
                turn.set()
                await trio.testing.wait_all_tasks_blocked(0.002)
            scope.cancel()
    return [(await job.info()).state for job in jobs]


async def test_a_cancelled_worker_waits_for_a_long_commit(postgres_url):
    def slow_down():
        for statement in (
            "CREATE SEQUENCE commits",
            """CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('commits') = 1 THEN PERFORM pg_sleep(2.5); END IF; RETURN NULL;
            END $$""",
            """CREATE CONSTRAINT TRIGGER dawdle AFTER UPDATE ON actors_jobs
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()""",
        ):
            sql(postgres_url, statement)

    async with actors.open_client(postgres_url) as client:
        assert await cancel_with_outcomes_in_hand(client, slow_down) == ["completed"] * 2


async def test_a_cancelled_worker_waits_for_a_busy_file(sqlite_url, nursery):
    async def unlock(other):
        with contextlib.closing(other):
            await trio.sleep(2.5)

    def slow_down():
        other = sqlite3.connect(client._store.driver.identity, isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        nursery.start_soon(unlock, other)

    async with actors.open_client(sqlite_url) as client:
        assert await cancel_with_outcomes_in_hand(client, slow_down) == ["completed"] * 2


async def test_leaving_does_not_wait_for_a_heartbeat_that_is_connecting(url, proxy):
    async with actors.open_client(f"{url}&connect_timeout=3600") as client:
        proxy.black_hole()
        connections = proxy.accepted
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client._store.driver.repeat_apart, lambda write: write(None, 1))
            await until(lambda: proxy.accepted > connections)
            nursery.cancel_scope.cancel()


async def test_a_host_is_reached_behind_one_that_outlasts_each_try(postgres_url, cluster):
    with socket.create_server((HOST, 0)) as mute:
        hosts = f"{HOST}:{mute.getsockname()[1]},{HOST}:{cluster.port}"
        url = with_port(postgres_url, 1).replace(f"{HOST}:1", hosts)
        async with actors.open_client(postgres_url) as client:
            pool = client._store.driver.pool
            pool.close_idle()
            pool.connector._conninfo, pool.connector._seconds = url, 2

            async def take():
                with contextlib.suppress(actors.StoreError):
                    return await pool.take(timeout=0.5)

            pool.give_back(await until(take, 10))
