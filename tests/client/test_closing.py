"""What is under way when a client closes."""

import contextlib

import pytest
import trio

import actors
from tests.support.waiting import until


@actors.task
async def nothing() -> None:
    pass


@pytest.mark.parametrize("turns", [1, 5, 20])
async def test_calls_of_other_tasks_end_or_say_that_the_client_is_closed(url, turns):
    cancelled = []

    async def cancel(job):
        with contextlib.suppress(actors.StoreError):
            await job.cancel()
            cancelled.append(job.id)
            await job.info()

    async with trio.open_nursery() as nursery, actors.open_client(url) as client:
        for job in await client.enqueue_many([nothing.bind()] * 10):
            nursery.start_soon(cancel, job)
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
    async with actors.open_client(url) as client:
        assert sorted(job.id for job in await client.find(state="cancelled")) == sorted(cancelled)


async def test_a_worker_that_outlives_its_client_says_so(url):
    with trio.fail_after(30), pytest.raises(ExceptionGroup) as caught:
        async with trio.open_nursery() as nursery, actors.open_client(url) as client:
            await nursery.start(actors.serve_worker, client, [nothing])
    assert caught.group_contains(actors.StoreError, match="the client is closed")
    assert caught.value.split(actors.StoreError)[1] is None


async def test_a_subscription_ends_with_its_client(url):
    async def listen(client):
        async with client.events() as events:
            heard.append("listening")
            heard.extend([event.kind async for event in events])

    heard = []
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery, actors.open_client(url) as client:
            nursery.start_soon(listen, client)
            await until(lambda: heard)
            await client.enqueue(nothing.bind())
    assert heard == ["listening", "enqueued"]
