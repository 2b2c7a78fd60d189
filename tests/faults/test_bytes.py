"""Large jobs and long error histories: no statement carries more than a batch's bytes."""

import contextlib
import json
import sys
import tracemalloc

import pytest
import trio

import actors
from actors.cli import look
from actors.model import history
from actors.ops.jobs import list_jobs
from actors.store.calls import Calls
from tests.support.connections import sql
from tests.support.waiting import idle, reaches, result

BATCH = 200_000
JOB = BATCH // 10
JOBS = 100


@actors.task
async def echo(text: str) -> str:
    return text


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("actors.") and "BATCH_BYTES" in vars(module):
            monkeypatch.setattr(module, "BATCH_BYTES", BATCH)


def weigh(value):
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return weigh(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(weigh, value))
    # A constant of `Rows` is sent once, whatever their number.
    return weigh([value.constant, value.varying]) if hasattr(value, "varying") else 0


@pytest.fixture
def sizes(monkeypatch):
    """The bytes of text that each query has sent or received."""
    seen, run_batch = [], Calls.__call__

    def note_rows(on_rows):
        return lambda rows: (seen.append(weigh(rows)), on_rows(rows))

    def watched(batch, tx):
        take_deferred = tx.take_deferred

        def take_watched():
            deferred = take_deferred()
            seen.extend(weigh(each.query[1]) for each in deferred)
            return [x._replace(on_rows=x.on_rows and note_rows(x.on_rows)) for x in deferred]

        tx.take_deferred = take_watched
        operation, reply = run_batch(batch, tx), None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = yield step
            seen.extend([weigh(step), weigh(reply)])

    monkeypatch.setattr(Calls, "__call__", watched)
    yield seen
    assert JOB < max(seen) < 1.2 * BATCH


def texts():
    return [f"{n:03}".ljust(JOB, "x") for n in range(JOBS)]


async def test_large_jobs_are_stored_run_and_read_in_pieces(client, url, sizes):
    answers = {}

    async def enqueue_and_wait(text):
        job = await client.enqueue(echo.bind(text))
        answers[text] = await result(job)

    jobs = await client.enqueue_many(map(echo.bind, texts()))
    async with (
        actors.open_client(url) as other,
        actors.open_worker(other, [echo], concurrency=500),
    ):
        async with trio.open_nursery() as nursery:
            for text in texts():
                nursery.start_soon(enqueue_and_wait, text)
        await idle(client)
    assert [answers[text] for text in texts()] == texts()
    found = await client.find(limit=JOBS, before=jobs[-1].id + 1)
    assert [job.result for job in reversed(found)] == texts()


async def test_large_children_are_spawned_and_gathered_in_pieces(client, sizes):
    async def compare(_: None, children: actors.Children[str]) -> bool:
        return await children.results() == texts()

    @actors.task(finalize=compare)
    async def parent() -> None:
        actors.current_job().spawn_children(map(echo.bind, texts()))

    async with actors.open_worker(client, [parent, echo]):
        assert await result(await client.enqueue(parent.bind())) is True


def give_full_histories(url):
    errors = None
    for attempt in range(1, history.MAX_ENTRIES + 1):
        failure = history.Failure("OSError", str(attempt), "x" * (JOB // history.MAX_ENTRIES))
        errors = history.append(errors, failure, attempt, 0, 0.0)
    sql(url, f"UPDATE actors_jobs SET errors = '{errors}'")


async def test_long_histories_are_extended_in_pieces(client, url, sizes):
    jobs = await client.enqueue_many([echo.bind("a")] * JOBS)
    give_full_histories(url)
    async with client.events(kinds=["cancelled"]) as events:
        assert await client.cancel_all() == JOBS
        causes = [(await anext(events)).error for _ in jobs]
    assert set(causes) == {"Cancelled: it was cancelled on request"}
    assert await client.replay_all() == JOBS
    kept = ["1", *map(str, range(3, history.MAX_ENTRIES + 1)), "it was cancelled on request"]
    for job in await client.find():
        assert (job.state, [error.message for error in job.errors]) == ("pending", kept)


async def test_running_jobs_with_long_histories_end_with_their_cause(client, url, sizes):
    @actors.task
    async def forever() -> None:
        await trio.sleep_forever()

    jobs = await client.enqueue_many([forever.bind()] * JOBS)
    give_full_histories(url)
    async with client.events(kinds=["cancelled"]) as events, actors.open_worker(client, [forever]):
        await reaches(jobs[-1], "running")
        await client.cancel_all()
        causes = [(await anext(events)).error for _ in jobs]
    assert set(causes) == {"Cancelled: it was cancelled on request"}


@contextlib.contextmanager
def holding_under_half_of_the_jobs():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 4 * JOBS * JOB // 2
    finally:
        tracemalloc.stop()


@pytest.fixture
async def crowded(client, url):
    await client.enqueue_many(map(echo.bind, texts() * 4))
    return url


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
async def test_the_jobs_command_does_not_hold_all_that_it_lists(crowded, flags, tmp_path):
    def list_to_file():
        with (tmp_path / "output").open("w") as output, contextlib.redirect_stdout(output):
            look.jobs(["--db", crowded, "--limit", "1000", *flags], standalone_mode=False)

    with holding_under_half_of_the_jobs():
        await trio.to_thread.run_sync(list_to_file)
    output = (tmp_path / "output").read_text()
    if flags:
        assert [job["arguments"]["text"] for job in json.loads(output)] == texts()[::-1] * 4
    else:
        assert len(output.splitlines()) == 1 + 4 * JOBS


async def test_the_dashboard_does_not_hold_all_that_it_lists(client, crowded):
    with holding_under_half_of_the_jobs():
        jobs = (await list_jobs(client, 4 * JOBS - 1)).jobs
    assert [job.id for job in jobs] == list(range(4 * JOBS, 1, -1))
