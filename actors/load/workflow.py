"""The synthetic workflow. It notes all that it is given, on every run, for the checker."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import actors
import actors.blocking
from actors.load.payments import Payments
from actors.load.record import TIMED_OUT, Kind, Recorder, entry
from actors.load.scenario import Workflow

SIGNAL = "go"


def run_workflow(
    spec: Workflow, run_time: float, calls: list[actors.Call[Any]], conclude: Callable[[], None]
) -> None:
    """Run as a job's handler, in a thread. `conclude` raises if this attempt is to fail."""
    job = actors.blocking.current_job()
    recorder = job.state(Recorder)

    def note(kind: Kind, place: int = 0, value: float = 0.0) -> None:
        recorder.append(entry(kind, job.id, time.monotonic(), place, value))

    def work(place: int) -> float:
        note(Kind.STEP_RAN, place)
        time.sleep(run_time)
        return time.monotonic()  # No other run of the step gives the same.

    for place in range(spec.steps):
        note(Kind.STEP_GAVE, place, job.step(f"step-{place}", work, place))

    turns = itertools.count()
    for _ in range(spec.signals):
        try:
            value = job.receive(SIGNAL, int, timeout=spec.receive_timeout)
        except TimeoutError:
            note(Kind.RECEIVED, next(turns), TIMED_OUT)
            value = job.receive(SIGNAL, int)  # With no timer to hide a lost wakeup.
        note(Kind.RECEIVED, next(turns), value)

    if spec.sleep:
        job.sleep("sleep", spec.sleep)
    if calls:
        job.call_many("calls", calls)
    if not spec.pays:
        conclude()
        return
    with job.state(Payments).paying(job.id) as connection:
        job.complete_on(connection)
        conclude()
        note(Kind.COMMITTING)
    time.sleep(run_time)  # A kill here is what makes a plain job pay twice.
