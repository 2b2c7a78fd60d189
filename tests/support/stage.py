"""Tasks that a test steers and watches from inside the worker's process.

Every job has a label. Its finalize and abort steps are "<label>:finalize" and "<label>:abort".
"""

import itertools
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest
import trio

import actors
import actors.testing
from tests.support.processes import Processes, Record
from tests.support.waiting import result, until

START = datetime(2030, 1, 1, tzinfo=UTC)
ONCE = actors.Retry(attempts=1)
AT_ONCE = actors.Retry(base=0)


@actors.task(queue="canary", priority=100)
async def canary() -> None:
    pass


async def claim_rounds(client):
    """Let the worker claim twice more, so that a job that has not started was held back."""
    for _ in range(2):
        await result(await client.enqueue(canary.bind()))


async def states(*jobs):
    return [(await job.info()).state for job in jobs]


async def error_types(job):
    return [error.type for error in (await job.info()).errors]


async def hold_for(client, reason):
    """The snapshot's entry for a hold of this kind, once there is one."""

    async def found():
        return [hold for hold in (await client.snapshot()).holds if hold.reason == reason]

    return (await until(found))[0]


class Stage:
    def __init__(self):
        self.tasks = [canary]
        self.started, self.ended, self.times = [], [], []
        self.peak = 0
        self._holds, self._errors = {}, {}
        self._children = defaultdict(list)

    def task(self, name="work", *, steps=(), **policy):
        """A task that returns its label. Its finalize step returns its children's results."""

        async def run(label: str) -> str:
            for calls, optional in self._children[label]:
                actors.current_job().spawn_children(calls, optional=optional)
            await self._act(label)
            return label

        async def finalize(label: str, children: actors.Children) -> list:
            await self._act(f"{label}:finalize")
            return [child.result async for child in children]

        async def abort(label: str) -> None:
            await self._act(f"{label}:abort")

        policy |= {step.__name__: step for step in (finalize, abort) if step.__name__ in steps}
        self.tasks.append(actors.task(name=name, **policy)(run))
        return self.tasks[-1]

    def worker(self, client, **options):
        return actors.open_worker(client, self.tasks, **{"grace": 0, **options})

    def spawn(self, label, *calls, optional=False):
        self._children[label].append((calls, optional))

    def hold(self, *labels):
        self._holds |= {label: trio.Event() for label in labels}

    def release(self, *labels):
        for label in labels or list(self._holds):
            self._holds.pop(label).set()

    def fail(self, *labels, error=None, times=None):
        for label in labels:
            each = error or RuntimeError(f"{label} broke")
            self._errors[label] = itertools.islice(itertools.repeat(each), times)

    @property
    def running(self):
        return sorted((Counter(self.started) - Counter(self.ended)).elements())

    def times_of(self, label):
        return [at for each, at in zip(self.started, self.times, strict=True) if each == label]

    async def starts(self, *labels):
        await until(lambda: not Counter(labels) - Counter(self.started))

    async def _act(self, label):
        self.started.append(label)
        self.times.append(trio.current_time())
        self.peak = max(self.peak, len(self.started) - len(self.ended))
        try:
            await (self._holds[label].wait() if label in self._holds else trio.sleep(0))
            if error := next(self._errors.get(label, iter(())), None):
                raise error.with_traceback(None)
        finally:
            self.ended.append(label)


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "record")


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
async def virtual(autojump_clock):
    """A client on virtual time: `START` is 0 on trio's clock."""
    assert trio.lowlevel.current_clock() is autojump_clock, "the test must ask for the clock itself"
    async with actors.testing.open_test_client(START) as client:
        yield client
