"""The process that takes one measurement, and what all probes share.

A probe is `function(url, **arguments)`. It returns a dict: the figure under "value", commits
per job under "commits", and anything else worth printing under a name that explains it.
"""

import importlib
import json
import multiprocessing
import operator
import random
import statistics
import sys
import time
from pathlib import Path

LABEL = "a short string"
BATCH = 1000
PRODUCERS = 100
STEPS = 5  # of a workflow
IDLE_SECONDS = 1.5
NAP_SECONDS = 0.01  # how long a job that waits does so

processes = multiprocessing.get_context("spawn")


class Stopwatch:
    def __enter__(self):
        self.started = time.perf_counter()
        return self

    def __exit__(self, *exc_info):
        self.seconds = time.perf_counter() - self.started

    def rate(self, jobs):
        return {"value": jobs / self.seconds}


class Tally:
    """Counts runs of a handler, and calls `on_last` at the last one expected.

    Threads may share it with no lock: `next` on a range is one step under the GIL, as `+=` is not.
    """

    NUMBERS = range(1, sys.maxsize)

    def __init__(self, expected, on_last):
        self.restart(expected, on_last)

    def restart(self, expected, on_last):
        self.expected = expected
        self.on_last = on_last
        self._unused = iter(self.NUMBERS)

    @property
    def count(self):
        return len(self.NUMBERS) - operator.length_hint(self._unused)

    def tick(self):
        if next(self._unused) == self.expected:
            self.on_last()


class Timesheet:
    """When each run of a handler began and ended. Threads may share it: `append` is one step."""

    def __init__(self):
        self._runs = []

    def note(self, began):
        self._runs.append((began, time.perf_counter()))

    def busy(self, slots):
        """The share of their time that slots spent in handlers, from first start to last end."""
        starts, ends = zip(*self._runs, strict=True)
        seconds = max(ends) - min(starts)
        in_handlers = sum(end - start for start, end in self._runs)
        return {"value": in_handlers / (slots * seconds), "jobs/s": len(starts) / seconds}


def batches(jobs, size=BATCH):
    return (range(start, min(start + size, jobs)) for start in range(0, jobs, size))


def skewed(kinds, jobs):
    """A kind for each job. The n-th kind has 1/n of the first one's jobs."""
    return random.Random(1).choices(range(kinds), [1 / (n + 1) for n in range(kinds)], k=jobs)


def check(what, found, expected):
    if found != expected:
        raise AssertionError(f"{what}: {found}, but expected {expected}")


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def pauses(count):
    """Idle times before each job of a latency run: uneven, so that no poll keeps in step."""
    generator = random.Random(0)
    return [generator.uniform(0.05, 0.15) for _ in range(count)]


def idle_load():
    """Block while the worker idles, and return the percentage of a core that it used."""
    time.sleep(0.3)  # let its start-up finish
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    return 100 * (time.process_time() - before) / IDLE_SECONDS


def latency_result(nanoseconds, idle):
    return {"value": statistics.median(nanoseconds) / 1e6, "idle % of a core": idle}


def start_helper(function, *arguments):
    process = processes.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def main():
    probe, url, arguments, result_path = json.loads(sys.argv[1])
    module, _, name = probe.rpartition(".")
    function = getattr(importlib.import_module(f"tests.bench.{module}"), name)
    Path(result_path).write_text(json.dumps(function(url, **arguments)))


if __name__ == "__main__":
    main()
