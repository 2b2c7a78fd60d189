"""huey on SQLite. It deletes a job on pickup, so it writes no outcome and survives no crash."""

import contextlib
import functools
import threading

from huey import SqliteHuey

from tests.bench.peers.threaded import measure_latency
from tests.bench.probe import LABEL, Stopwatch, Tally, check


def drain(url, jobs):
    done = threading.Event()
    tally = Tally(jobs, done.set)
    huey, work = _open(url, lambda number: tally.tick())
    for number in range(jobs):
        work(number, LABEL)
    with _running(huey), Stopwatch() as watch:
        done.wait()
    check("jobs run, jobs left", (tally.count, huey.pending_count()), (jobs, 0))
    return watch.rate(jobs)


def enqueue(url, jobs, fsync):
    """From one thread, which is huey's best: more would only queue for its one connection."""
    huey, work = _open(url, None, fsync)
    with Stopwatch() as watch:
        for number in range(jobs):
            work(number, LABEL)
    check("jobs stored", huey.pending_count(), jobs)
    return watch.rate(jobs)


def latency(url, samples, remote, poll=None):
    options = {"initial_delay": poll, "max_delay": poll} if poll else {}
    return measure_latency(functools.partial(_open_queue, **options), url, samples, remote)


def _open(url, handler, fsync=False):
    huey = SqliteHuey(filename=url, fsync=fsync, results=False)

    @huey.task(name="work")
    def work(number, label):  # huey runs no coroutines
        handler(number)

    return huey, work


def _open_queue(url, handler, **options):
    huey, work = _open(url, handler)
    return work, lambda: _running(huey, **options)


@contextlib.contextmanager
def _running(huey, **options):
    # One thread drains fastest: the others would wait for the same lock.
    consumer = huey.create_consumer(workers=1, periodic=False, **options)
    consumer.start()
    try:
        yield
    finally:
        consumer.stop(graceful=True)
