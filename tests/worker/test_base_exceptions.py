"""Only a real signal stops a worker, wherever in a job an exception comes from."""

import asyncio

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.stage import ONCE, canary
from tests.support.waiting import reaches, result

PLACES = ["def", "from_thread", "to_thread", "nursery", "middleware", "finalize", "abort"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt, SystemExit, GeneratorExit, asyncio.CancelledError, StopIteration]
)
async def test_it_fails_only_its_job(place, error):
    def fail() -> None:
        raise error

    async def fail_in_trio(*_) -> None:
        fail()

    def from_thread() -> None:
        trio.from_thread.run(fail_in_trio)

    async def run() -> None:
        if place == "to_thread":
            await trio.to_thread.run_sync(fail)
        async with trio.open_nursery() as nursery:
            if place == "nursery":
                nursery.start_soon(fail_in_trio)

    async def give_up(*_) -> None:
        raise actors.GiveUp

    async def middleware(job, call_next):
        await (fail_in_trio if job.task == "bad" else call_next)()

    steps = {
        "finalize": {"finalize": fail_in_trio},
        "abort": {"finalize": give_up, "abort": fail_in_trio},
    }
    function = {"def": fail, "from_thread": from_thread}.get(place, run)
    task = actors.task(function, name="bad", retry=ONCE, **steps.get(place, {}))
    options = {"middleware": [middleware]} if place == "middleware" else {}
    async with open_test_client() as client, actors.open_worker(client, [task, canary], **options):
        info = await reaches(await client.enqueue(task.bind()), "dead", 5)
        await result(await client.enqueue(canary.bind()), 5)
    assert any(error.__name__ in f"{each} {each.traceback}" for each in info.errors)
