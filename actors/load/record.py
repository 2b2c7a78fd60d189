"""The record that producers and handlers keep outside the queue, and the history read from it.

Each process appends fixed-size entries to a file of its own, unbuffered, so that `kill -9` loses
none. Times are `time.monotonic()`, which all processes of a machine share.
"""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from actors import State

PHASES = {"run": 0, "finalize": 1, "abort": 2}
RUN, FINALIZE, ABORT = PHASES.values()
TIMED_OUT = 0  # In place of a signal, whose values count from 1.

# Kind, job, time, then what the kind needs of: another job, a value, lane, phase, attempt number.
_ENTRY = struct.Struct("<BqdqdIBI")


class Kind(IntEnum):
    ACKNOWLEDGED = 1  # The time is the earliest start allowed, the value when the job was due.
    DEPENDS = 2  # On the other job.
    CANCEL = 3  # `cancel()` returned True.
    STARTED = 4  # The other job is the parent, and the value the job's place in its batch.
    RETURNED = 5
    FAILED = 6
    INTERRUPTED = 7
    ENDED = 8  # This process committed the job's outcome.
    STALL = 9  # The event loop stood still from the time until the value.
    MEMORY = 10  # The value is the peak so far, in bytes.
    SUSPENDED = 11
    STEP_RAN = 12  # In place of the other job, these three have the step's or receive's number.
    STEP_GAVE = 13  # The value is what `step` returned.
    RECEIVED = 14  # The value is the signal's.
    SIGNALLED = 15  # All the job's signals are stored.
    COMMITTING = 16  # Its transaction has the payment and `complete_on`.
    ENQUEUED = 17  # For an ordered job: the time is when it was sent, the value when acknowledged.
    COST = 18  # The other is the cost, under the limit whose name stands as the lane's task.


class Lane(NamedTuple):
    task: str
    queue: str
    key: str | None


class Recorder:
    def __init__(self, entries: BinaryIO, lanes: BinaryIO) -> None:
        self.append = entries.write
        self._lanes_file = lanes
        self._lanes: dict[tuple[str, str, str | None], int] = {}

    def lane(self, *lane: *tuple[str, str, str | None]) -> int:
        """The number that stands for a task, queue and key in this file."""
        if lane not in self._lanes:
            self._lanes_file.write(json.dumps(lane).encode() + b"\n")
            self._lanes[lane] = len(self._lanes)
        return self._lanes[lane]


def entry(
    kind: Kind,
    job: int,
    at: float,
    other: int = 0,
    value: float = 0.0,
    lane: int = 0,
    phase: int = 0,
    number: int = 0,
) -> bytes:
    return _ENTRY.pack(kind, job, at, other, value, lane, phase, number)


@contextmanager
def open_recorder(directory: Path, process: int) -> Iterator[Recorder]:
    with (
        (directory / f"{process}.record").open("ab", buffering=0) as entries,
        (directory / f"{process}.lanes").open("ab", buffering=0) as lanes,
    ):
        yield Recorder(entries, lanes)


@dataclass(slots=True)
class Attempt:
    """`outcome` is None if the process died first; `end` is then its last sign of life."""

    process: int
    phase: int
    number: int
    start: float
    end: float
    outcome: Kind | None
    place_in_batch: int = 0  # From 1, if it was in one.


class Enqueue(NamedTuple):
    sent: float
    acknowledged: float


class Sighting(NamedTuple):
    """What one run of a workflow saw of a step, a receive or its own commit."""

    kind: Kind
    at: float
    process: int
    place: int = 0
    value: float = 0.0


@dataclass(slots=True)
class Trace:
    """All that is known of one job. Its state, error, crashes and payments are the store's."""

    lane: Lane = Lane("", "", None)
    due: float | None = None  # Set if a producer had it acknowledged.
    not_before: float = -math.inf
    parent: int = 0
    needs: tuple[int, ...] = ()
    attempts: list[Attempt] = field(default_factory=list)
    cancelled_at: float = math.inf
    endings: int = 0
    ended_at: float = math.inf
    state: State | None = None
    error: str | None = None
    crashes: int = 0
    sightings: tuple[Sighting, ...] = ()
    signalled: bool = False
    payments: int = 0
    enqueue: Enqueue | None = None
    costs: dict[str, int] | None = None  # By limit, as a producer gave them.

    def seen(self, kind: Kind) -> list[Sighting]:
        """In order of time."""
        return sorted(each for each in self.sightings if each.kind is kind)

    def returned_at(self, phase: int) -> float:
        """When this phase first returned, or infinity."""
        first = math.inf
        for attempt in self.attempts:
            if attempt.phase == phase and attempt.outcome is Kind.RETURNED:
                first = min(first, attempt.end)
        return first


@dataclass
class Strike:
    """A fault as it happened. Its kind is "exit" if a worker died unasked."""

    kind: str
    start: float
    end: float = math.inf  # Resumed, replaced by a worker that is serving, or reachable again.
    process: int | None = None


@dataclass
class History:
    """`workers` gives the worker's number, from 1, for each process that stood in its place."""

    origin: float = 0.0
    close: float = math.inf  # When the queue had drained, or time ran out.
    jobs: defaultdict[int, Trace] = field(default_factory=lambda: defaultdict(Trace))
    workers: dict[int, int] = field(default_factory=dict)
    strikes: list[Strike] = field(default_factory=list)
    stalls: list[tuple[int, float, float]] = field(default_factory=list)
    memory: dict[int, float] = field(default_factory=dict)
    in_doubt: int = 0  # Jobs whose enqueue may or may not have been committed.

    def read(self, directory: Path) -> None:
        for path in directory.glob("*.record"):
            self._read_process(path)
        for job in self.jobs.values():
            if len(job.attempts) > 1:
                job.attempts.sort(key=lambda attempt: attempt.start)
            # A job that completes itself gives up its claim then, and not when it returns.
            for commit in job.seen(Kind.COMMITTING) if job.sightings else ():
                for attempt in job.attempts:
                    if attempt.process == commit.process and attempt.start <= commit.at:
                        attempt.end = min(attempt.end, commit.at)

    def _read_process(self, path: Path) -> None:
        process, jobs = int(path.stem), self.jobs
        lines = path.with_suffix(".lanes").read_bytes().split(b"\n")[:-1]
        lanes = [Lane(*json.loads(line)) for line in lines]
        data = memoryview(path.read_bytes())
        kinds = {kind.value: kind for kind in Kind}
        # An attempt is known by its job and its start, which its last entry repeats as the value.
        running: dict[tuple[int, float], Attempt] = {}
        at = 0.0
        entries = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        for code, job_id, at, other, value, lane, phase, number in entries:
            match kind := kinds[code]:
                case Kind.STARTED:
                    job = jobs[job_id]
                    job.lane, job.parent = lanes[lane], other
                    attempt = Attempt(process, phase, number, at, at, None, int(value))
                    running[job_id, at] = attempt
                    job.attempts.append(attempt)
                case Kind.RETURNED | Kind.FAILED | Kind.INTERRUPTED | Kind.SUSPENDED:
                    attempt = running.pop((job_id, value))
                    attempt.end, attempt.outcome = at, kind
                case Kind.ENDED:
                    job = jobs[job_id]
                    job.endings += 1
                    job.ended_at = min(job.ended_at, at)
                case Kind.ACKNOWLEDGED:
                    job = jobs[job_id]
                    job.lane, job.not_before, job.due = lanes[lane], at, value
                case Kind.ENQUEUED:
                    jobs[job_id].enqueue = Enqueue(at, value)
                case Kind.COST:
                    job = jobs[job_id]
                    job.costs = {**(job.costs or {}), lanes[lane].task: other}
                case Kind.DEPENDS:
                    jobs[job_id].needs += (other,)
                case Kind.CANCEL:
                    jobs[job_id].cancelled_at = at
                case Kind.STEP_RAN | Kind.STEP_GAVE | Kind.RECEIVED | Kind.COMMITTING:
                    jobs[job_id].sightings += (Sighting(kind, at, process, other, value),)
                case Kind.SIGNALLED:
                    jobs[job_id].signalled = True
                case Kind.STALL:
                    self.stalls.append((process, at, value))
                case Kind.MEMORY:
                    self.memory[process] = value
        for attempt in running.values():
            attempt.end = max(attempt.start, at)
