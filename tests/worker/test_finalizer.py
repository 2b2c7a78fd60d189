"""The finalizer by itself, with a stand-in for the scheduler and for the store."""

import time
from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from actors.model.errors import Contended, Rejected, StoreAway, StoreError, StoreLost
from actors.model.work import BATCH_BYTES, Ending, Outcome
from actors.store.history.recorder import HistoryRecorder
from actors.store.sql.dialects import Postgres
from actors.worker.finalizer import Finalizer
from actors.worker.lease import Lease
from actors.worker.stats import Stats
from tests.worker.claims import claim


def completed(count):
    return [Outcome(claim(job_id), Ending.COMPLETED) for job_id in range(count)]


async def finalize(
    given, limit, error_for=lambda ids: None, *, leaving=False, seconds=0, slots=100, offered=None
):
    """The batches that were stored, from senders who all wait on a tiny channel.

    `offered` gets the size of each batch that the scheduler was given.
    """
    written, released = [], []

    async def store(batch):
        await trio.sleep(seconds)
        ids = [each.claim.id for each in batch]
        if error := error_for(ids):
            raise error
        written.append(ids)

    async def schedule():
        async for batch in batches:
            if offered is not None:
                offered.append(len(batch))
            try:
                await store(batch)
                released.extend((each.claim.id, True) for each in batch)
                send_answers.send_nowait(True)
            except StoreError:
                send_answers.send_nowait(False)

    async def send(channel, outcome):
        with channel:
            await channel.send([outcome])

    server = SimpleNamespace(
        try_once=lambda request, write: store(*request.call.arguments),
        driver=SimpleNamespace(dialect=Postgres()),
        clock=SimpleNamespace(date=time.time),
    )
    lease = Lease(server, 5, 1)
    if leaving:
        lease.give_up_soon()
    send_outcomes, outcomes = trio.open_memory_channel(2)
    send_batches, batches = trio.open_memory_channel(1)
    send_answers, answers = trio.open_memory_channel(1)
    send_finished, finished = trio.open_memory_channel(len(given))
    async with trio.open_nursery() as nursery:
        with send_outcomes:
            for outcome in given:
                nursery.start_soon(send, send_outcomes.clone(), outcome)
                await wait_all_tasks_blocked()
        nursery.start_soon(schedule)
        await Finalizer(lease, Stats(HistoryRecorder()), limit, slots).run(
            outcomes=outcomes, answers=answers, batches=send_batches, finished=send_finished
        )
    released += [(each.id, stored) async for claims, stored in finished for each in claims]
    # The scheduler hears of each job once, and whether its outcome was stored.
    stored = {job_id for ids in written for job_id in ids}
    assert sorted(released) == [(each.claim.id, each.claim.id in stored) for each in given]
    return written


async def test_it_takes_its_cap_and_no_more_while_senders_refill(autojump_clock):
    batches = await finalize(completed(23), limit=10)
    assert batches == [list(range(10)), list(range(10, 20)), [20, 21, 22]]
    assert trio.current_time() == 0, "it waited for a batch to fill"


@pytest.mark.parametrize(("duration", "size"), [(0.0001, 100), (0.008, 13), (0.04, 10), (1, 100)])
async def test_batches_of_short_jobs_only_just_keep_up(autojump_clock, duration, size):
    given = [each._replace(duration=duration) for each in completed(300)]
    batches = await finalize(given, limit=100, seconds=0.001)
    assert len(batches[1]) == size


@pytest.mark.parametrize(
    ("slots", "first", "expected"),
    [
        (200, Ending.COMPLETED, [30]),
        (199, Ending.COMPLETED, [100, 30]),
        (200, Ending.SNOOZED, [100, 30]),
        (200, Ending.RELEASED, [100, 30]),
    ],
)
async def test_a_large_batch_is_stored_beside_the_claims(autojump_clock, slots, first, expected):
    given, offered = [Outcome(claim(0), first), *completed(130)[1:]], []
    batches = await finalize(given, limit=100, slots=slots, offered=offered)
    assert list(map(len, batches)) == [100, 30]
    assert offered == expected


async def test_a_batch_is_bounded_in_bytes(autojump_clock):
    result = "x" * (BATCH_BYTES // 2)
    large = [each._replace(result=result) for each in completed(5)]
    assert await finalize(large, 10) == [[0, 1], [2, 3], [4]]


async def test_it_keeps_a_batch_while_the_store_is_away(autojump_clock):
    batches = await finalize(completed(3), 10, lambda _: trio.current_time() < 600 and StoreAway())
    assert batches == [[0, 1, 2]]


def locked(ids):
    return 1 in ids and trio.current_time() < 9 and Contended()


async def test_one_locked_job_holds_up_no_other(autojump_clock):
    assert await finalize(completed(5), 3, locked) == [[0], [2], [3, 4], [1]]


async def test_the_jobs_beside_a_locked_tree_stay_one_batch(autojump_clock):
    outcomes = completed(4)
    outcomes[1] = Outcome(claim(1, root_id=99), Ending.COMPLETED)
    assert await finalize(outcomes, 10, locked) == [[0, 2, 3], [1]]


async def test_a_rejected_batch_is_written_job_by_job_in_order(autojump_clock):
    batches = await finalize(completed(3), 10, lambda ids: len(ids) > 1 and Rejected())
    assert batches == [[0], [1], [2]]


async def test_a_full_disk_is_outlasted_while_a_rejected_call_is_taken_apart(autojump_clock):
    errors = iter([Rejected(), Rejected(), Rejected(), StoreError("the disk is full")])
    leader, other = completed(2)
    call = leader._replace(others=(other,))
    assert (await finalize([call], 10, lambda _: next(errors, None)))[-1] == [0]


async def test_nothing_is_written_for_a_thread_that_still_runs(autojump_clock):
    assert await finalize([*completed(1), Outcome(claim(1), Ending.ABANDONED)], 10) == [[0]]


async def test_a_worker_that_is_leaving_tries_for_one_lease(autojump_clock):
    assert await finalize(completed(3), 10, lambda _: StoreAway(), leaving=True) == []
    assert 5 <= trio.current_time() <= 6


async def test_a_lost_store_is_not_tried_again(autojump_clock):
    with pytest.raises(ExceptionGroup) as caught:
        await finalize(completed(1), 10, lambda _: StoreLost())
    assert caught.group_contains(StoreLost)
    assert trio.current_time() == 0
