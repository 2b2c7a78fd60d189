"""huey on SQLite. It deletes a job on pickup, so it writes no outcome and survives no crash."""

import contextlib
import functools
import threading
import time

from huey import SqliteHuey

from tests.bench.peers.threaded import measure_latency
from tests.bench.probe import LABEL, NAP_SECONDS, Stopwatch, Tally, Timesheet, check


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


def busy(url, jobs, slots):
    def nap(number):
        began = time.perf_counter()
        time.sleep(NAP_SECONDS)
        timesheet.note(began)
        tally.tick()

    done = threading.Event()
    tally, timesheet = Tally(jobs, done.set), Timesheet()
    huey, work = _open(url, nap)
    for number in range(jobs):
        work(number, LABEL)
    with _running(huey, workers=slots):
        done.wait()
    check("jobs run, jobs left", (tally.count, huey.pending_count()), (jobs, 0))
    return timesheet.busy(slots)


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
def _running(huey, workers=1, **options):
    # Unless jobs wait, one thread drains fastest: the others would queue for the same lock.
    consumer = huey.create_consumer(workers=workers, periodic=False, **options)
    consumer.start()
    try:
        yield
    finally:
        consumer.stop(graceful=True)
