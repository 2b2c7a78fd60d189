"""Queues on Redis. They keep no result, and the clock stops when the last handler has run.

Each imports its own library, so that one that is broken or missing fails only its own case.
"""

import asyncio
import logging
import threading

import uvloop

from tests.bench.probe import LABEL, Stopwatch, Tally, batches

logging.disable(logging.INFO)


def taskiq(url, jobs, slots):
    from taskiq.api import run_receiver_task
    from taskiq_redis import RedisStreamBroker

    async def prepare(work):
        broker = RedisStreamBroker(url, xread_count=slots)
        task = broker.task("work")(work)
        await broker.startup()
        for number in range(jobs):
            await task.kiq(number, LABEL)
        return lambda: run_receiver_task(broker, max_async_tasks=slots, max_prefetch=slots)

    return drain_on_uvloop(prepare, jobs)


def streaq(url, jobs, slots):
    from streaq import Worker

    async def prepare(work):
        worker = Worker(redis_url=url, concurrency=slots, handle_signals=False)
        task = worker.task(name="work", ttl=0, silent=True)(work)
        async with worker:
            for batch in batches(jobs):
                await worker.enqueue_many([task.enqueue(number, LABEL) for number in batch])
        return worker.run_async

    return drain_on_uvloop(prepare, jobs)


def saq(url, jobs, slots):
    from saq import Queue, Worker

    async def prepare(work):
        async def handler(context, number, label):
            await work(number, label)

        queue = Queue.from_url(url)
        for number in range(jobs):
            await queue.enqueue("work", number=number, label=LABEL, ttl=-1)
        return Worker(queue, [("work", handler)], concurrency=slots).start

    return drain_on_uvloop(prepare, jobs)


def bullmq(url, jobs, slots):
    from bullmq import Queue, Worker

    async def prepare(work):
        async def handler(job, token):
            await work(*job.data)

        queue, options = Queue("work", {"connection": url}), {"removeOnComplete": True}
        for batch in batches(jobs):
            await queue.addBulk(
                [{"name": "work", "data": [n, LABEL], "opts": options} for n in batch]
            )
        settings = {"connection": url, "concurrency": slots, "autorun": False}
        return Worker("work", handler, settings).run

    return drain_on_uvloop(prepare, jobs)


def dramatiq(url, jobs, slots):
    from dramatiq import Worker, actor
    from dramatiq.brokers.redis import RedisBroker

    broker, done = RedisBroker(url=url, middleware=[]), threading.Event()
    tally = Tally(jobs, done.set)

    @actor(broker=broker)
    def work(number, label):
        tally.tick()

    for number in range(jobs):
        work.send(number, LABEL)
    worker = Worker(broker, worker_threads=slots)
    worker.queue_prefetch = 1000
    with Stopwatch() as watch:
        worker.start()
        done.wait()
    worker.stop()
    return watch.rate(jobs)


def celery(url, jobs, slots):
    """Timed from its first job, since its worker is slow to start."""
    from celery import Celery
    from celery.contrib.testing.worker import start_worker

    app, begun, done = Celery(broker=url), threading.Event(), threading.Event()
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=0)  # No bound.
    tally = Tally(jobs, done.set)

    @app.task(name="work")
    def work(number, label):
        begun.set()
        tally.tick()

    for number in range(jobs):
        work.delay(number, LABEL)
    pool = "solo" if slots == 1 else "threads"
    with start_worker(app, slots, pool, perform_ping_check=False):
        begun.wait()
        early = tally.count
        with Stopwatch() as watch:
            done.wait()
    return watch.rate(jobs - early)


def drain_on_uvloop(prepare, jobs):
    """`prepare` stores the jobs of a handler, and gives the async function that serves them."""

    async def work(number: int, label: str) -> None:
        tally.tick()

    async def measure():
        serve = await prepare(work)
        with Stopwatch() as watch:
            serving = asyncio.ensure_future(serve())
            waiting = asyncio.ensure_future(done.wait())
            await asyncio.wait([serving, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not done.is_set():
            raise AssertionError(f"the worker ended early: {serving.result()}")
        return watch.rate(jobs)

    done = asyncio.Event()
    tally = Tally(jobs, done.set)
    # The loop is left as it is, since these workers each stop in a way of their own.
    return uvloop.new_event_loop().run_until_complete(measure())
