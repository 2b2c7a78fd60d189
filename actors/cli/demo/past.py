"""A made-up history for the demo, so that the web page's charts have something to show at once."""

import math
import random
import time
from typing import Any

import actors
from actors.cli.demo import workload
from actors.ops.history import Histogram, Tally, add_past

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# As the workload has them: attempts a minute, the share that fails, and seconds to wait and run.
_USUAL: dict[actors.Task[..., Any, Any], tuple[int, float, float, float]] = {
    workload.thumbnail: (2700, 0.003, 0.004, 0.002),
    workload.send_email: (320, 0.0, 4.0, 0.2),
    workload.webhook: (300, 0.24, 0.01, 0.25),
    workload.charge_card: (130, 0.1, 0.5, 0.1),
    workload.encode_segment: (60, 0.0, 0.4, 3.5),
    workload.caption: (36, 0.0, 0.3, 2.5),
}


async def make_up(client: actors.Client) -> None:
    now = int(time.time())
    minutes = range(now // _MINUTE * _MINUTE - _MINUTE, now - 2 * _HOUR, -_MINUTE)
    fives = range(minutes[-1] - 5 * _MINUTE, now - _DAY, -5 * _MINUTE)
    hours = range(fives[-1] - _HOUR, now - 7 * _DAY, -_HOUR)
    halves = range(hours[-1] - 12 * _HOUR, now - 90 * _DAY, -12 * _HOUR)
    tallies = {
        (start, task.policy.queue, task.name): _tally(start, -starts.step, *usual)
        for starts in (minutes, fives, hours, halves)
        for start in starts
        for task, usual in _USUAL.items()
    }
    for task, usual in _USUAL.items():  # The part of this minute that has gone by.
        lane = task.policy.queue, task.name
        tallies[now - now % _MINUTE, *lane] = _tally(now, now % _MINUTE, *usual)
    await add_past(client, tallies)


def _tally(start: int, length: int, rate: int, failing: float, wait: float, run: float) -> Tally:
    load = (1 + 0.3 * math.sin(2 * math.pi * start / _DAY)) * random.uniform(0.85, 1.15)
    attempts = round(rate * load * length / _MINUTE)
    failed = round(attempts * failing * random.uniform(0.5, 1.5))
    waits, runs = _spread(wait * load, attempts), _spread(run, attempts)
    return Tally(attempts - failed, failed, failed // 12, waits, runs)


def _spread(usual: float, attempts: int) -> Histogram:
    few = Histogram.of([usual * random.lognormvariate(0, 0.3) for _ in range(4)])
    weight = attempts // 4
    return Histogram(
        {bucket: n * weight for bucket, n in few.buckets.items() if weight}, few.total * weight
    )
