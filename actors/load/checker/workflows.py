"""The checks of steps, signals, waits and payments."""

from collections.abc import Iterator

from actors import State
from actors.load.checker.evidence import Evidence
from actors.load.record import (
    TIMED_OUT,
    Kind,
    Sighting,
    Trace,
)
from actors.load.scenario import Workflow


def _workflows(run: Evidence) -> Iterator[tuple[str, Trace, Workflow]]:
    for job_id, job in run.jobs.items():
        if (spec := run.scenario.tasks.get(job.lane.task)) and spec.workflow:
            yield run.name(job_id), job, spec.workflow


def steps(run: Evidence) -> Iterator[str]:
    """A step that has given its value is stored. Only a superseded attempt may not know."""
    for name, job, _ in _workflows(run):
        stored: dict[int, Sighting] = {}
        for gave in job.seen(Kind.STEP_GAVE):
            if stored.setdefault(gave.place, gave).value != gave.value:
                yield f"{name}: step {gave.place} gave another value at {run.when(gave.at)}"
        for ran in job.seen(Kind.STEP_RAN):
            leased = run.unleased[ran.process].next_start(ran.at) > ran.at
            if leased and ran.place in stored and stored[ran.place].at < ran.at:
                yield f"{name}: step {ran.place} ran again at {run.when(ran.at)}"


def signals(run: Evidence) -> Iterator[str]:
    for name, job, spec in _workflows(run):
        given: dict[int, float] = {}
        for each in job.seen(Kind.RECEIVED):
            if given.setdefault(each.place, each.value) != each.value:
                yield f"{name}: receive {each.place} changed at {run.when(each.at)}"
        taken = [int(value) for _, value in sorted(given.items()) if value != TIMED_OUT]
        count = spec.signals if job.state is State.COMPLETED else len(taken)
        if taken != list(range(1, count + 1)):
            yield f"{name} took {taken} of the signals 1 to {spec.signals}"


def waiters(run: Evidence) -> Iterator[str]:
    for job_id, job in run.jobs.items():
        spec = run.scenario.tasks.get(job.lane.task)
        if not (spec and spec.workflow and job.state is State.WAITING):
            continue
        states = (run.jobs[child].state for child in run.children.get(job_id, ()))
        answered = all(state and state.finished for state in states)
        last_run = max((each.end for each in job.attempts), default=0.0)
        slept = last_run + spec.workflow.sleep < run.history.close
        if answered and slept and (job.signalled or not spec.signals):
            yield f"{run.name(job_id)} is still waiting, though all that it waits for is over"


def payments(run: Evidence) -> Iterator[str]:
    for name, job, spec in _workflows(run):
        if job.payments != int(spec.pays and job.state is State.COMPLETED):
            yield f"{name} is {job.state}, and has {job.payments} payments"
