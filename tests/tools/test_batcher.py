"""The batcher, on virtual time."""

import email.utils
import itertools
import logging
import threading
from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors


class Sink:
    """Records each call, and raises `errors` in turn."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.times, self.batches = [], []

    async def __call__(self, batch):
        self.times.append(trio.current_time())
        self.batches.append(list(batch))
        batch.clear()
        if self.errors:
            raise self.errors.pop(0)

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]


async def send_one(sink, **options):
    async with actors.open_batcher(sink, max_size=1, **options) as batcher:
        await batcher.add("item")
    return batcher


async def test_flushes_at_max_size_and_on_exit_in_silence(autojump_clock, caplog):
    caplog.set_level(logging.DEBUG, "actors")
    sink = Sink()
    async with actors.open_batcher(sink, max_size=3) as batcher:
        for item in range(7):
            await batcher.add(item)
    assert sink.batches == [[0, 1, 2], [3, 4, 5], [6]]
    assert sink.times == [0, 0, 0]
    assert (batcher.sent, batcher.dropped, caplog.records) == (7, 0, [])
    with pytest.raises(trio.ClosedResourceError):
        await batcher.add(8)


async def test_max_wait_is_jittered_and_counts_from_the_first_item(autojump_clock):
    sink = Sink()
    async with actors.open_batcher(sink, max_size=100) as batcher:
        for turn in range(200):
            await trio.sleep_until(turn * 100)
            await batcher.add("first")
            await trio.sleep(3)
            await batcher.add("second")
        await trio.sleep(100)
    waits = [time % 100 for time in sink.times]
    assert sink.batches == [["first", "second"]] * 200
    assert 4 <= min(waits) < 4.4 and 5.6 < max(waits) <= 6


async def test_overdue_items_still_go_in_full_batches(autojump_clock):
    sink = Sink(actors.RetryAfter(5))
    async with actors.open_batcher(sink, max_size=4, max_wait=0) as batcher:
        await batcher.add(0)
        await trio.sleep(1)
        for item in range(1, 6):
            await batcher.add(item)
    assert sink.batches == [[0], [0], [1, 2, 3, 4], [5]]


async def test_retries_with_full_jitter_capped_at_five_seconds(autojump_clock, caplog):
    gaps = []
    for _ in range(100):
        sink = Sink(*[OSError()] * 4)
        await send_one(sink)
        assert sink.batches == [["item"]] * 5
        gaps += sink.gaps
    assert min(gaps) < 0.2 and 3 < max(gaps) <= 5
    assert not caplog.records


@pytest.mark.parametrize(
    ("value", "least", "most"),
    [("3", 3, 3), (timedelta(seconds=2), 2, 2), ("3600", 5, 5), ("soon", 0, 0.5), (None, 0, 0.5)],
)
async def test_retry_after_is_a_capped_floor(autojump_clock, value, least, most):
    sink = Sink(actors.RetryAfter(value))
    await send_one(sink)
    assert least <= sink.gaps[0] <= most


async def test_retry_after_as_a_date(autojump_clock):
    date = email.utils.format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    sink = Sink(actors.RetryAfter(date))
    await send_one(sink)
    assert sink.gaps == [5]


async def test_a_spent_batch_is_logged_once_and_the_next_is_sent(autojump_clock, caplog):
    sink = Sink(*[OSError("down\x1b[2J\nforged")] * 3)
    async with actors.open_batcher(sink, max_size=2, retry=actors.Retry(attempts=3)) as batcher:
        for item in range(3):
            await batcher.add(item)
    assert sink.batches == [[0, 1]] * 3 + [[2]]
    assert (batcher.sent, batcher.dropped) == (1, 2)
    assert caplog.messages == [
        r"dropped 2 unsent item(s): attempt 3 failed with OSError: down\x1b[2J\nforged"
    ]


@pytest.mark.parametrize("error", [actors.GiveUp("no"), KeyError("no")])
async def test_some_errors_are_not_retried(autojump_clock, error):
    sink = Sink(error)
    batcher = await send_one(sink, retry=actors.Retry(never_on=(KeyError,)))
    assert (len(sink.batches), batcher.dropped) == (1, 1)


async def test_add_waits_while_the_buffer_is_full(autojump_clock):
    release, added = trio.Event(), 0
    async with actors.open_batcher(lambda _: release.wait(), max_size=2, buffer=3) as batcher:
        with trio.move_on_after(60):
            for item in range(100):
                await batcher.add(item)
                added += 1
        with pytest.raises(trio.WouldBlock):
            batcher.add_nowait("more")
        release.set()
    assert added == batcher.sent == 5


async def test_a_clean_exit_waits_longer_than_grace(autojump_clock):
    assert (await send_one(lambda _: trio.sleep(60), grace=1)).sent == 1


async def test_an_error_in_the_block_comes_out_as_itself_after_a_flush(autojump_clock):
    sink = Sink()
    with pytest.raises(KeyError):
        async with actors.open_batcher(sink, max_size=10) as batcher:
            await batcher.add(1)
            raise KeyError
    assert sink.batches == [[1]]


@pytest.mark.parametrize(("takes", "sent", "ends"), [(1, 3, 2), (1000, 0, 11)])
async def test_cancellation_flushes_within_grace(autojump_clock, takes, sent, ends, caplog):
    with trio.move_on_after(1):
        async with actors.open_batcher(lambda _: trio.sleep(takes), max_size=10) as batcher:
            for item in range(3):
                await batcher.add(item)
            await trio.sleep_forever()
    assert (batcher.sent, batcher.dropped, trio.current_time()) == (sent, 3 - sent, ends)
    assert len(caplog.records) == (not sent)


@pytest.mark.parametrize(
    "bad",
    [{"max_size": 0}, {"max_size": "9"}, {"max_wait": float("nan")}, {"retry": 3}, {"buffer": -1}],
)
async def test_a_bad_option_is_named(autojump_clock, bad):
    with pytest.raises(actors.ConfigError, match=f"{next(iter(bad))}=.* is not valid"):
        async with actors.open_batcher(Sink(), **{"max_size": 1} | bad):
            pass


async def test_a_plain_function_is_called_in_a_thread_and_retried():
    calls = []

    def send(items):
        calls.append((items, threading.current_thread() is threading.main_thread()))
        if len(calls) == 1:
            raise OSError

    batcher = await send_one(send, retry=actors.Retry(base=0))
    assert calls == [(["item"], False)] * 2
    assert (batcher.sent, batcher.dropped) == (1, 0)


async def test_a_coroutine_that_a_def_or_a_lambda_returns_is_awaited():
    sink = Sink()

    def forward(items):
        return sink(items)

    await send_one(forward)
    await send_one(lambda items: sink(items))
    assert sink.batches == [["item"]] * 2


async def test_a_lambda_that_blocks_fails_once(autojump_clock):
    batches = []
    with pytest.raises(actors.ConfigError, match="write a def"):
        await send_one(lambda items: batches.append(items))
    assert batches == [["item"]]


async def test_a_stuck_thread_does_not_outlast_the_grace():
    release = threading.Event()

    def send(items):
        trio.from_thread.run_sync(scope.cancel)
        release.wait()

    with trio.CancelScope() as scope:
        async with actors.open_batcher(send, max_size=1, grace=0) as batcher:
            await batcher.add("item")
    release.set()
    assert (batcher.sent, batcher.dropped) == (0, 1)
