"""Only type-checked. Each line marked `# wrong` must be an error, and no other."""

from datetime import timedelta
from typing import assert_type

import actors
import actors.testing


@actors.task
async def resize(path: str, width: int = 200) -> int:
    return width


@actors.task(retry=actors.Retry(attempts=5), rate_limit="100/m", timeout=timedelta(minutes=1))
def checksum(path: str, *, priority: bytes) -> str:
    return path


async def total(value: str, parts: actors.Children[int]) -> float:
    return sum(await parts.results())


@actors.task(finalize=total)
async def album(name: str) -> str:
    return name


def count(value: str, parts: actors.blocking.Children[int]) -> bytes:
    assert_type([part.result for part in parts], list[int | None])
    return bytes(parts.results())


@actors.task(runs_in="process", finalize=count, abort=print, aliases=["old.render"])
def render(name: str) -> str:
    job = actors.blocking.current_job()
    assert_type(job, actors.blocking.JobContext)
    assert_type(job.client.enqueue(render.bind("a")).result(), bytes)
    assert_type(actors.testing.blocking.run_job(resize.bind("a")), int)
    actors.task(runs_in="thread")  # wrong
    return name


@actors.task(runs_in="asyncio")
async def fetch(url: str) -> int:
    job = actors.aio.current_job()
    assert_type(job.client, actors.aio.Client)
    assert_type(await actors.testing.aio.run_job(fetch.bind("a")), int)
    return await (await job.client.enqueue(render.bind("a"))).result()  # wrong


async def fee(cents: int) -> float:
    return cents / 100


async def workflow_on_trio(job: actors.JobContext) -> None:
    assert_type(await job.step("s", fee, 1), float)
    assert_type(await job.step("s", checksum, "a", priority=b""), str)
    assert_type(await job.receive("r", bool, timeout=timedelta(days=1)), bool)
    assert_type(await job.receive("r", list[int]), list[int])
    assert_type(await job.call("c", album.bind("a")), float)
    assert_type(await job.call_many("c", map(resize.bind, "ab")), list[int])
    await job.receive("r", int | None)
    await job.receive("r", timeout=1)
    await job.step("s", fee, "1")  # wrong
    await job.step("s", fee(1))  # wrong
    await job.call("c", resize)  # wrong
    await job.sleep("s", "1")  # wrong


async def workflow_on_asyncio(job: actors.aio.JobContext) -> None:
    assert_type(await job.step("s", fee, cents=1), float)
    assert_type(await job.receive("r", bool), bool)
    assert_type(await job.call("c", resize.bind("a")), int)
    await job.step("s", fee)  # wrong


def workflow_in_thread(job: actors.blocking.JobContext) -> None:
    assert_type(job.step("s", fee, 1), float)
    assert_type(job.step("s", checksum, "a", priority=b""), str)
    assert_type(job.receive("r", bool, timeout=1), bool)
    assert_type(job.receive_any(["a", "b"])[0], str)
    assert_type(job.call("c", album.bind("a")), float)
    assert_type(job.call_many("c", [resize.bind("a")]), list[int])
    assert_type(job.client.job(1).signal("r", True), bool)
    job.step("s", fee, "1")  # wrong
    job.sleep("s", "1")  # wrong


async def right(client: actors.Client) -> None:
    assert_type(await resize("a"), int)
    assert_type(checksum("a", priority=b""), str)
    assert_type(await album("a"), str)
    assert_type(resize.bind("a", width=1).options(priority=5), actors.Call[int])
    assert_type(checksum.bind("a", priority=b""), actors.Call[str])
    assert_type(album.bind("a"), actors.Call[float])
    job = await client.enqueue(resize.bind("a"))
    assert_type(await job.result(), int)
    assert_type(await client.enqueue_many(map(resize.bind, "ab")), list[actors.Job[int]])
    assert_type(await client.job(job.id, resize).result(), int)
    assert_type(await actors.testing.run_job(album.bind("a")), float)
    assert_type(actors.current_job().state(timedelta), timedelta)
    wider: tuple[actors.Job[object], actors.Call[object]] = job, resize.bind("a")
    await client.enqueue_many([wider[1], album.bind("a").options(depends_on=[job, 3])])
    async with actors.open_worker(client, [resize, checksum, album], concurrency=5) as worker:
        assert_type(worker, actors.Worker)


async def wrong(client: actors.Client, job: actors.Job[int]) -> str:
    resize.bind(1)  # wrong
    resize.bind()  # wrong
    resize.bind("a", height=1)  # wrong
    checksum.bind("a", b"")  # wrong
    album.bind(1)  # wrong
    await resize(1)  # wrong
    await checksum("a", priority=b"")  # wrong
    resize.bind("a").options(priority="high")  # wrong
    resize.bind("a").options(on_duplicate="merge")  # wrong
    resize.bind("a").options(priorty=1)  # wrong
    actors.task(priority="high")  # wrong
    actors.open_worker(client, [resize], concurrency="5")  # wrong
    await client.enqueue(resize)  # wrong
    await client.enqueue(resize("a"))  # wrong
    (await client.job(1, resize).result()).upper()  # wrong
    (await (await client.enqueue(album.bind("a"))).result()).upper()  # wrong
    return await job.result()  # wrong


async def on_asyncio() -> None:
    async with actors.aio.open_client("jobs.db") as client:
        job = await client.enqueue(resize.bind("a"))
        assert_type(job, actors.aio.Job[int])
        assert_type(await job.result(timeout=1), int)
        assert_type([info async for info in job.watch()], list[actors.JobInfo])
        await client.enqueue(resize)  # wrong
        (await client.job(1, resize).result()).upper()  # wrong


def blocking() -> None:
    with actors.blocking.open_client("jobs.db") as client:
        job = client.enqueue(resize.bind("a"))
        assert_type(job.result(timeout=timedelta(seconds=1)), int)
        assert_type(client.enqueue_many([album.bind("a")]), list[actors.blocking.Job[float]])
        assert_type(list(job.watch()), list[actors.JobInfo])
        assert_type(job.info(), actors.JobInfo)
        assert_type(client.find(state="dead", limit=5), list[actors.JobInfo])
        client.find(limit="5")  # wrong
        client.cancel_all(queue=5)  # wrong
        client.enqueue(resize)  # wrong
        client.job(1, resize).result().upper()  # wrong


@actors.batch_task(size=500, max_wait=timedelta(seconds=1), rate_limit="1/s")
async def index(texts: list[str]) -> list[int | Exception] | None:
    assert_type([job.id for job in actors.current_job().batch], list[int])
    return None


@actors.batch_task(size=10, max_wait=0.5, runs_in="process")
def weigh(texts: list[str]) -> list[float]:
    return []


@actors.batch_task(size=10, max_wait=1)
async def store(numbers: list[int]) -> None:
    pass


@actors.batch_task(size=10, max_wait=1)
def deliver(numbers: list[int]) -> list[Exception | None]:
    return []


async def batches(client: actors.Client) -> None:
    assert_type(await (await client.enqueue(index.bind("a"))).result(), int)
    assert_type(await client.job(1, index).result(), int)
    assert_type(weigh.bind("a").options(key="k"), actors.Call[float])
    assert_type(store.bind(1), actors.Call[None])
    assert_type(deliver.bind(1), actors.Call[None])
    await store([1, 2])
    actors.open_worker(client, [index, weigh, store, resize])
    index.bind(["a"])  # wrong
    index.bind("a", "b")  # wrong
    await store(1)  # wrong
    actors.batch_task(size=10, ordered="strict")  # wrong
    actors.batch_task(size=10)(timedelta.total_seconds)  # wrong
