"""flexiq, with the pool, batch and poll that drain fastest."""

import contextlib
import functools
import os
import threading

from flexiq import Queue
from flexiq.context import current_job

from tests.bench.peers.threaded import measure_latency
from tests.bench.probe import LABEL, STEPS, Stopwatch, Tally, batches, check, wait_until

TUNED = {
    "workers": 256,
    "async_concurrency": 256,
    "scheduler_batch_size": 500,
    "scheduler_poll_interval_ms": 1,
    # These count polls, so at their defaults the short poll would run upkeep 50 times as often.
    "scheduler_reap_interval": 100_000,
    "scheduler_cleanup_interval": 100_000,
    "event_workers": 1,
}

os.environ["FLEXIQ_LOG_LEVEL"] = "WARNING"  # by default it logs two lines per job


def drain(url, jobs):
    done = threading.Event()
    tally = Tally(jobs, done.set)
    queue, _ = _open(url, lambda number: tally.tick())
    _fill(queue, jobs)
    with _running(queue), Stopwatch() as watch:
        done.wait()
        wait_until(lambda: queue.stats()["completed"] == jobs)
    check("jobs run", tally.count, jobs)
    return watch.rate(jobs)


def workflows(url, jobs, slots, threaded):
    """It deletes a job's steps when the job ends, so only their runs can be counted."""
    begun, done = threading.Event(), threading.Event()
    steps_run, ended = Tally(1, begun.set), Tally(jobs, done.set)

    def in_thread(number, label):
        for step in range(STEPS):
            current_job.step.run(f"step-{step}", steps_run.tick)
        ended.tick()

    async def on_loop(number, label):
        for step in range(STEPS):
            await current_job.step.arun(f"step-{step}", steps_run.tick)
        ended.tick()

    place = {"backend": "postgres", "db_url": url} if "://" in url else {"db_path": url}
    sizes = {"workers": slots, "async_concurrency": slots}
    queue = Queue(**place, **TUNED | sizes)
    queue.task(name="work")(in_thread if threaded else on_loop)
    _fill(queue, jobs)
    with _running(queue):
        begun.wait()
        with Stopwatch() as watch:
            done.wait()
            wait_until(lambda: queue.stats()["completed"] == jobs)
    check("steps run", steps_run.count, jobs * STEPS)
    return watch.rate(jobs)


def enqueue_many(url, jobs):
    queue, _ = _open(url, None)
    with Stopwatch() as watch:
        _fill(queue, jobs)
    check("jobs stored", queue.stats()["pending"], jobs)
    return watch.rate(jobs)


def latency(url, samples, remote, **options):
    return measure_latency(functools.partial(_open_queue, **options), url, samples, remote)


def _open(url, handler, **options):
    queue = Queue(db_path=url, **TUNED, **options)

    @queue.task(name="work")
    async def work(number, label):
        handler(number)

    return queue, work


def _open_queue(url, handler, **options):
    queue, work = _open(url, handler, **options)
    return work.delay, lambda: _running(queue)


def _fill(queue, jobs):
    for batch in batches(jobs):
        queue.enqueue_many("work", [(number, LABEL) for number in batch])


@contextlib.contextmanager
def _running(queue):
    thread = threading.Thread(target=queue.run_worker, daemon=True)
    thread.start()
    try:
        yield
    finally:
        queue.shutdown()
        thread.join()
