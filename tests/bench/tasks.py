"""The tasks that our side runs. Each run is counted, which is how a probe sees the end coming."""

import contextlib
import functools
import time
from dataclasses import dataclass

import trio

import actors
from tests.bench.probe import LABEL, NAP_SECONDS, Tally, Timesheet

tally = Tally(0, None)
timesheet = Timesheet()
waits = []


def expect(runs):
    """An event that is set by the last of the next `runs` runs."""
    done = trio.Event()
    token = trio.lowlevel.current_trio_token()
    tally.restart(
        runs, functools.partial(token.run_sync_soon, done.set)
    )  # thread handlers count too
    return done


async def _work(number: int, label: str) -> None:
    tally.tick()


work = actors.task(name="work")(_work)
limited = actors.task(name="limited", rate_limit="10000000/s", max_concurrent=100_000)(_work)
keyed = actors.task(name="keyed", max_concurrent_per_key=2)(_work)
tokens = actors.Limit("tokens", rate="10000000000/s")
disk = actors.Limit("disk", max_concurrent=10**12)
weighted = actors.task(name="weighted", limits=[tokens, disk])(_work)
ordered = actors.task(name="ordered", ordered="strict")(_work)
timed = actors.task(name="timed", timeout=60)(_work)
held = actors.task(name="held")(_work)
many = [actors.task(name=f"task{n}", queue=f"queue{n % 10}")(_work) for n in range(100)]


@actors.task(name="flaky", retry=actors.Retry(base=0))
async def flaky(number: int, label: str) -> None:
    tally.tick()
    if actors.current_job().attempt == 1:
        raise ConnectionError("the first attempt fails")


@actors.batch_task(name="batched", size=500, max_wait=1)
async def batched(rows: list[str]) -> None:
    for _ in rows:
        tally.tick()


@actors.task(name="parent")
async def parent(children: int) -> None:
    actors.current_job().spawn_children(work.bind(n, LABEL) for n in range(children))
    tally.tick()


@actors.task(name="chain")
async def chain(depth: int) -> None:
    if depth > 1:
        actors.current_job().spawn_child(chain.bind(depth - 1))
    tally.tick()


@actors.task(name="stamp")
async def stamp(sent: int, label: str) -> None:
    waits.append(time.monotonic_ns() - sent)
    tally.tick()


@actors.task(name="threaded")
def threaded(number: int, label: str) -> None:
    tally.tick()


@actors.task(name="sleepy")
async def sleepy(number: int, label: str) -> None:
    began = time.perf_counter()
    await trio.sleep(NAP_SECONDS)
    timesheet.note(began)
    tally.tick()


@actors.task(name="sleepy_threaded")
def sleepy_threaded(number: int, label: str) -> None:
    began = time.perf_counter()
    time.sleep(NAP_SECONDS)
    timesheet.note(began)
    tally.tick()


@dataclass
class Line:
    product: str
    quantity: int
    price: float


@dataclass
class Order:
    number: int
    lines: list[Line]
    notes: dict[str, str]


@actors.task(name="nested")
async def nested(order: Order) -> None:
    tally.tick()


@contextlib.asynccontextmanager
async def serve(url):
    """For `actors worker tests.bench.tasks:serve`."""
    async with actors.open_client(url) as client, actors.open_worker(client, [work]) as worker:
        yield worker


@dataclass(frozen=True)
class Shape:
    """A kind of job: the tasks it needs, its nth call, and what each call leads to."""

    tasks: list
    call: object
    jobs_per_call: int = 1
    runs_per_job: int = 1
    queue_policies: dict | None = None


def shape(name, family=1):
    """`family` is the number of jobs in each tree."""
    simple = {
        task.policy.name: task for task in (work, limited, timed, threaded, sleepy, sleepy_threaded)
    }
    if task := simple.get(name):
        return Shape([task], lambda n: task.bind(n, LABEL))
    ageing = {"default": actors.QueuePolicy(ageing=60)}
    large = "x" * 100_000
    lines = [Line(LABEL, quantity, 9.5) for quantity in range(5)]
    return {
        "keyed": Shape([keyed], lambda n: keyed.bind(n, LABEL).options(key=str(n % 10_000))),
        "weighted": Shape(
            [weighted],
            lambda n: weighted.bind(n, LABEL).options(cost={tokens: n % 2000, disk: 1000 + n}),
        ),
        "ageing": Shape([work], lambda n: work.bind(n, LABEL), queue_policies=ageing),
        "ageing_mixed": Shape(
            [work], lambda n: work.bind(n, LABEL).options(priority=n % 3), queue_policies=ageing
        ),
        "ordered": Shape([ordered], lambda n: ordered.bind(n, LABEL).options(key=str(n % 1000))),
        "batched": Shape([batched], lambda n: batched.bind(f"{n} {LABEL}")),
        "many": Shape(many, lambda n: many[n % 100].bind(n, LABEL)),
        "flaky": Shape([flaky], lambda n: flaky.bind(n, LABEL), runs_per_job=2),
        "unique": Shape([work], lambda n: work.bind(n, LABEL).options(unique_key=str(n))),
        "crowded": Shape([work, held], lambda n: work.bind(n, LABEL)),
        "tree": Shape([parent, work], lambda n: parent.bind(family - 1), family),
        "chain": Shape([chain], lambda n: chain.bind(family), family),
        "nested": Shape([nested], lambda n: nested.bind(Order(n, lines, {"gift": LABEL}))),
        "large": Shape([work], lambda n: work.bind(n, large)),
    }[name]
