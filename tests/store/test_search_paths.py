"""Clients of one set of tables share its locks and its channel, however each of them finds it."""

import zlib

import psycopg
import pytest
import trio

import actors
from actors.store.sql.dialects import channel_of
from actors.store.upgrade import upgrade
from tests.client.test_transactions import ship
from tests.support.connections import connect, sql
from tests.support.waiting import PATIENCE, idle, until

ADVISORY_WAITS = """
    SELECT classid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


def search(url, path):
    """Give the connections that are opened from now on this search path."""
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET search_path = {path}")


@pytest.fixture(params=["public", "jobs"])
async def schema(request, postgres_url):
    """The schema of the tables. New connections find it behind an empty one."""
    async with actors.open_client(postgres_url, schema=request.param):
        sql(postgres_url, "CREATE SCHEMA own")
        search(postgres_url, f"own, {request.param}")
    return request.param


async def test_a_cap_holds_across_search_paths(postgres_url, schema, stage):
    work = stage.task(max_concurrent=1)
    async with (
        actors.open_client(postgres_url, schema=schema) as named,
        actors.open_client(postgres_url) as searching,
        stage.worker(named),
        stage.worker(searching),
    ):
        for _ in range(30):
            async with trio.open_nursery() as nursery:
                for client in (named, searching):
                    nursery.start_soon(client.enqueue, work.bind("job"))
            await idle(named)
    assert (len(stage.ended), stage.peak) == (60, 1)


@pytest.mark.parametrize("lock", ["migration", "backlog default"])
async def test_a_client_waits_for_the_lock_of_the_schema_it_finds(postgres_url, schema, lock):
    async with actors.open_client(postgres_url, max_pending={"default": 10}) as client:
        with connect(postgres_url) as holder:
            holder.execute(
                "SELECT pg_advisory_xact_lock(hashtext(%s), %s)",
                [f"actors {schema}", zlib.crc32(lock.encode()) >> 1],
            )
            async with trio.open_nursery() as nursery:
                if lock == "migration":
                    nursery.start_soon(client._store.write, upgrade)
                else:
                    nursery.start_soon(client.enqueue, ship.bind(1))
                await until(lambda: sql(postgres_url, ADVISORY_WAITS))
                holder.rollback()


async def test_hints_go_to_the_channel_of_the_schema(postgres_url, schema):
    with psycopg.connect(postgres_url, autocommit=True) as listener:
        listener.execute(f"LISTEN {channel_of(schema)}")
        async with actors.open_client(postgres_url) as client:
            await client.enqueue(ship.bind(1))
        assert list(listener.notifies(timeout=PATIENCE, stop_after=1))


async def test_a_worker_listens_on_the_channel_of_the_schema(postgres_url, schema):
    def channels(tx):
        return (yield "SELECT pg_listening_channels()", {})

    async def is_listening():
        return await client._store.read(channels) == [(channel_of(schema),)]

    async with actors.open_client(postgres_url) as client, actors.open_worker(client, [ship]):
        await until(is_listening)


async def test_a_cap_holds_however_the_schema_is_spelt(postgres_url):
    running = [0]
    peaks = []

    @actors.task(max_concurrent=2)
    async def capped() -> None:
        running[0] += 1
        peaks.append(running[0])
        await trio.sleep(0.002)
        running[0] -= 1

    async with (
        actors.open_client(postgres_url) as one,
        actors.open_client(postgres_url, schema="public") as other,
    ):
        await one.enqueue_many(capped.bind() for _ in range(200))
        async with actors.open_worker(one, [capped]), actors.open_worker(other, [capped]):
            await idle(one)
    assert max(peaks) == 2
