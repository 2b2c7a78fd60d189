"""`job.arguments` and `job.check_cancelled()`, in each place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

import actors
from tests.support.waiting import reaches, result, until

once = actors.Retry(attempts=1)


def own_arguments(day: date, size: int = 3) -> dict:
    actors.current_job().check_cancelled()
    return actors.current_job().arguments


async def own_arguments_async(day: date, size: int = 3) -> dict:
    return own_arguments(day)


in_trio = actors.task(own_arguments_async, name="trio", retry=once)
in_asyncio = actors.task(own_arguments_async, name="asyncio", runs_in="asyncio", retry=once)
in_thread = actors.task(own_arguments, name="thread", retry=once)


@actors.task(runs_in="process", retry=once)
def in_process(day: date, size: int = 3) -> dict:
    return own_arguments(day)


@actors.batch_task(max_wait=0, retry=once)
def in_batch(rows: list[int]) -> list[dict]:
    return [job.arguments for job in actors.current_job().batch]


@pytest.mark.parametrize("task", [in_trio, in_asyncio, in_thread, in_process], ids=repr)
async def test_middleware_and_handlers_see_the_arguments_as_they_are_stored(sqlite_url, task):
    seen = []

    async def note(job, call_next):
        seen.append(job.arguments)
        job.arguments.clear()
        await call_next()

    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [task, in_batch], middleware=[note], processes=1),
    ):
        job = await client.enqueue(task.bind(date(2030, 1, 2)))
        assert [await result(job)] == seen == [{"day": "2030-01-02"}]
        rows = await client.enqueue_many(map(in_batch.bind, [1, 2]))
        assert [await result(each) for each in rows] == [{"row": 1}, {"row": 2}]


@pytest.mark.parametrize("in_own_thread", [False, True])
@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_a_plain_function_hears_of_a_cancel_or_its_timeout(client, timeout, in_own_thread):
    began, ended = threading.Event(), []

    def spin(job):
        began.set()
        try:
            while not threading.Event().wait(0.005):
                job.check_cancelled()
        except BaseException as error:
            ended.append(type(error).__name__)
            raise

    @actors.task(timeout=timeout, retry=once)
    def work() -> None:
        job = actors.current_job()
        if not in_own_thread:
            return spin(job)
        with ThreadPoolExecutor() as pool:
            return pool.submit(spin, job).result()

    async with actors.open_worker(client, [work]):
        job = await client.enqueue(work.bind())
        await until(began.is_set)
        if not timeout:
            await job.cancel()
        info = await reaches(job, "dead" if timeout else "cancelled")
    assert ended == ["Cancelled"]
    assert info.errors[-1].type == ("TimeoutError" if timeout else "Cancelled")
