"""The counter of round trips, on paths whose length is known."""

from contextlib import closing

import psycopg
import pytest
import trio
from psycopg import pq

from tests.support.round_trips import in_lockstep


class Pipeline:
    """A connection on which sending and waiting are separate steps."""

    def __init__(self, connection):
        self._server = connection.pgconn
        self._server.enter_pipeline_mode()
        self._unanswered = 0

    def send(self, *statements):
        for statement in statements:
            self._server.send_query_params(statement.encode(), None)
        self._server.pipeline_sync()
        self._unanswered += 1

    async def ask(self, *statements):
        self.send(*statements)
        while self._unanswered:
            while self._server.is_busy():
                await trio.lowlevel.wait_readable(self._server.socket)
                self._server.consume_input()
            if result := self._server.get_result():
                self._unanswered -= result.status == pq.ExecStatus.PIPELINE_SYNC


async def one_after_another(ours, other):
    for _ in range(3):
        await ours.ask("SELECT 1")


async def pipelined(ours, other):
    await ours.ask("BEGIN", "SELECT 1", "COMMIT")


async def slow_at_the_server(ours, other):
    other.send("SELECT 1")
    await ours.ask("SELECT pg_sleep(0.03)")


async def commit_not_waited_for(ours, other):
    for _ in range(2):
        await ours.ask("BEGIN", "SELECT 1")
        ours.send("COMMIT")


async def failing(ours, other):
    await ours.ask("SELECT 1 / 0", "SELECT 1")


async def behind_a_lock(ours, other):
    async def unlock():
        await other.ask("SELECT 1")
        await other.ask("COMMIT")

    await other.ask("BEGIN", "SELECT pg_advisory_xact_lock(1)")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(unlock)
        await ours.ask("SELECT pg_advisory_xact_lock(1)")


@in_lockstep
async def beside_a_busy_connection(url, relay, path):
    async def poll(pipeline):
        while True:
            await pipeline.ask("SELECT 1")

    first, second, third = [await trio.to_thread.run_sync(psycopg.connect, url) for _ in range(3)]
    with closing(first), closing(second), closing(third):
        ours, other = Pipeline(first), Pipeline(second)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poll, Pipeline(third))
            count = await relay.count(lambda: path(ours, other))
            nursery.cancel_scope.cancel()
    return count


@pytest.mark.parametrize(
    ("path", "trips"),
    [
        (one_after_another, 3),
        (pipelined, 1),
        (slow_at_the_server, 1),
        (commit_not_waited_for, 2),
        (failing, 1),
        (behind_a_lock, 3),
    ],
)
def test_only_the_waits_of_the_path_are_counted(postgres_url, path, trips):
    assert beside_a_busy_connection(postgres_url, path=path) == trips
