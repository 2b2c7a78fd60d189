"""The thread pool by itself. Its jobs are functions."""

import contextlib
import threading

import trio

from actors.worker.handlers import thread_pool
from tests.support.waiting import until


class Pool(thread_pool.ThreadPool):
    def __init__(self):
        super().__init__(self.open_thread, lambda batch: self.results.extend(batch))
        self.results, self.opened, self.ended = [], [], []

    @contextlib.contextmanager
    def open_thread(self):
        self.opened.append(threading.current_thread())
        yield lambda job: (result := job(), result != "unfit")
        self.ended.append(threading.current_thread())

    async def gives(self, count):
        await until(lambda: len(self.results) >= count, 10)
        return self.results

    async def empties(self):
        await until(lambda: len(self.ended) == len(self.opened), 10)


async def test_each_short_job_runs_once_in_few_threads():
    with contextlib.closing(Pool()) as pool:
        for first in range(0, 5000, 100):
            pool.submit(lambda n=n: n for n in range(first, first + 100))
            await trio.lowlevel.checkpoint()
        assert sorted(await pool.gives(5000)) == list(range(5000))
    assert len(pool.opened) < 100
    await pool.empties()


async def test_jobs_that_block_all_run_at_once():
    barrier = threading.Barrier(30, timeout=10)
    with contextlib.closing(Pool()) as pool:
        pool.submit([barrier.wait] * 30)
        assert sorted(await pool.gives(30)) == list(range(30))


async def test_a_job_that_blocks_delays_no_result_before_or_after_it():
    leave = threading.Event()
    with contextlib.closing(Pool()) as pool:
        pool.submit([lambda: "before", lambda: leave.wait(20)])
        assert await pool.gives(1) == ["before"]
        pool.submit([lambda: "after"])
        assert await pool.gives(2) == ["before", "after"]
        leave.set()
        await pool.gives(3)


async def test_an_unfit_thread_ends_and_leaves_the_queue_to_others():
    def unfit():
        threads.append(threading.current_thread())
        return "unfit"

    threads = []
    with contextlib.closing(Pool()) as pool:
        pool.submit([unfit] * 10)
        await pool.gives(10)
        await until(lambda: set(threads) <= set(pool.ended))
    assert len(set(threads)) == 10


async def test_idle_threads_end_and_new_ones_start(monkeypatch):
    monkeypatch.setattr(thread_pool, "_IDLE_SECONDS", 0.001)
    with contextlib.closing(Pool()) as pool:
        for count in range(1, 4):
            pool.submit([int])
            await pool.gives(count)
            await pool.empties()
    assert len(pool.opened) >= 3


def refuse_threads(monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)


async def test_at_the_system_s_limit_jobs_wait_for_a_free_thread(monkeypatch, caplog):
    leave = threading.Event()
    with contextlib.closing(Pool()) as pool:
        pool.submit([lambda: leave.wait(10)])
        await until(lambda: pool.opened)
        refuse_threads(monkeypatch)
        pool.submit([int] * 5)
        leave.set()
        await pool.gives(6)
    assert caplog.text.count("lower the worker's concurrency") == 1


async def test_a_thread_that_could_not_start_is_tried_again(monkeypatch):
    with contextlib.closing(Pool()) as pool:
        refuse_threads(monkeypatch)
        pool.submit([int])
        monkeypatch.undo()
        assert await pool.gives(1) == [0]


async def test_closing_returns_the_jobs_that_no_thread_took(monkeypatch):
    refuse_threads(monkeypatch)
    pool = Pool()
    pool.submit([int, str])
    assert pool.close() == [int, str]
