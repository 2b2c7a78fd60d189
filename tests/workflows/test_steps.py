"""What a step stores, what is run again, and what a job may not do."""

import functools
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction

import cattrs
import pytest
import trio

import actors
from actors.testing import open_test_client, run_job
from actors.worker.workflows import journal, opening
from tests.support.waiting import reaches, result
from tests.workflows.flows import Payment, double, square
from tests.workflows.support import DAY, ONCE, started, suspended_at


async def test_a_retry_repeats_only_the_step_that_failed(autojump_clock):
    keys = []

    async def charge(name: str) -> Payment:
        keys.append(actors.current_job().idempotency_key(name))
        if name == "second" and len(keys) < 4:
            raise OSError
        return Payment(1, name)

    @actors.task
    async def flow() -> list[Payment]:
        return [await actors.current_job().step(x, charge, x) for x in ("first", "second")]

    assert await run_job(flow.bind()) == [Payment(1, "first"), Payment(1, "second")]
    assert keys[0] != keys[1] == keys[2] == keys[3]


async def test_the_first_run_gets_the_decoded_value_too(autojump_clock):
    seen, original = [], Payment(1, "r")

    def pay() -> Payment:
        return original

    @actors.task
    async def flow():
        job = actors.current_job()
        seen.append(await job.step("pay", pay))
        await job.sleep("s", 1)

    await run_job(flow.bind())
    assert seen == [original, original]
    assert seen[0] is not original


class Doubler:
    async def __call__(self, number: int) -> int:
        return 2 * number


@pytest.mark.parametrize(
    "function", [square, Doubler(), functools.partial(double), lambda n: double(n)]
)
async def test_a_step_may_be_any_callable(autojump_clock, function):
    @actors.task(retry=ONCE)
    async def flow():
        return await actors.current_job().step("s", function, 2)

    assert await run_job(flow.bind()) == 4


async def test_steps_and_waits_survive_a_change_of_code(autojump_clock, virtual):
    ran = []

    async def note(name: str) -> str:
        ran.append(name)
        return name

    def version(names, nap):
        @actors.task(name="flow")
        async def flow():
            job = actors.current_job()
            done = [await job.step(name, note, name) for name in names]
            await job.sleep(nap, 1)
            await job.receive("go")
            return done

        return flow

    async with started(virtual, version("abc", "old")) as job:
        await suspended_at(job, "go")
    async with actors.open_worker(virtual, [version("cda", "new")]):
        await job.signal("go")
        assert await result(job) == list("cda")
    assert ran == list("abcd")


async def test_a_result_that_no_longer_fits_leaves_the_job_replayable(autojump_clock, virtual):
    def version(kind):
        async def fetch() -> kind:
            return "text"

        @actors.task(name="flow")
        async def flow():
            value = await actors.current_job().step("fetch", fetch)
            await actors.current_job().receive("go")
            return value

        return flow

    async with started(virtual, version(str)) as job:
        await suspended_at(job, "go")
    async with actors.open_worker(virtual, [version(Payment)]):
        await job.signal("go")
        with pytest.raises(actors.JobFailed, match="step 'fetch'"):
            await result(job)
    async with actors.open_worker(virtual, [version(str)]):
        await job.replay()
        assert await result(job) == "text"


async def twice(job):
    for _ in range(2):
        await job.step("page", double, 1)


async def changed_kind(job):
    await job.step("page", double, 1)
    await job.sleep("page", 1)


async def unstorable(job):
    await job.step("page", object)


async def too_many(job):
    for n in range(6):
        await job.step(f"page-{n}", double, 1)


async def too_large(job):
    for n in range(3):
        await job.step(f"page-{n}", lambda: "x" * 400)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (twice, "'page' is used twice"),
        (changed_kind, "'page' is used twice"),
        (unstorable, "step 'page'"),
        (too_many, "'page-5'.* 5 steps at most"),
        (too_large, "'page-2'.* 1,000 bytes at most"),
    ],
)
async def test_misuse_is_fatal_at_once_even_if_caught(
    autojump_clock, virtual, monkeypatch, misuse, message
):
    for module in (journal, opening):
        monkeypatch.setattr(module, "MAX_STEPS", 5)
        monkeypatch.setattr(module, "MAX_STEPS_BYTES", 1000)

    @actors.task
    async def flow():
        try:
            await misuse(actors.current_job())
        except Exception:
            return "caught"

    async with started(virtual, flow) as job:
        with pytest.raises(actors.JobFailed, match=message):
            await result(job)
    assert len((await job.info()).errors) == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda job: job.step("s", double(1)), r"and not f\(x\)"),
        (lambda job: job.step("", double, 1), "name"),
        (lambda job: job.step("s", changed_kind, job), "step 's' cannot wait"),
        (lambda job: job.sleep("s", "soon"), "duration"),
        (lambda job: job.sleep("s", float("nan")), "duration"),
        (lambda job: job.receive("go", timedelta(days=1)), "timeout="),
        (lambda job: job.receive_any("go"), "give a list"),
        (lambda job: job.receive_any([]), "give a list"),
        (lambda job: job.call("c", square), "bind"),
        (lambda job: job.complete_on("jobs.db"), "not str"),
        (lambda job: actors.aio.current_job().sleep("s", 1), r"actors\.current_job\(\)\.sleep"),
    ],
)
async def test_bad_arguments_are_explained(autojump_clock, misuse, message):
    @actors.task(retry=ONCE)
    async def flow():
        await misuse(actors.current_job())

    with pytest.raises(actors.JobFailed, match=f"ConfigError.*{message}"):
        await run_job(flow.bind(), [square])


async def test_a_suspension_passes_except_and_runs_no_step_in_finally(autojump_clock):
    ran = []

    @actors.task
    async def flow():
        job = actors.current_job()
        try:
            await job.sleep("s", DAY)
            ran.append("woke")
        except Exception:
            ran.append("swallowed")
        finally:
            await job.step("release", ran.append, "released")

    await run_job(flow.bind())
    assert ran == ["woke", "released"]


async def test_a_swallowed_suspension_discards_the_value_and_the_spawns(autojump_clock, virtual):
    @actors.task
    async def flow():
        job = actors.current_job()
        try:
            return await job.receive("go")
        except BaseException:
            job.spawn_child(square.bind(1))
            return "swallowed"

    async with started(virtual, flow, square) as job:
        await suspended_at(job, "go")
        await job.signal("go", "sent")
        assert await result(job) == "sent"
    assert len(await virtual.find()) == 1


async def test_a_step_that_raised_may_be_tried_again(autojump_clock):
    @actors.task(retry=ONCE)
    async def flow():
        try:
            await actors.current_job().step("parse", int, "x")
        except ValueError:
            return await actors.current_job().step("parse", int, "7")

    assert await run_job(flow.bind()) == 7


async def test_finalize_has_steps_of_its_own(autojump_clock):
    async def gather(first: int, children: actors.Children[int]) -> list[int]:
        return [first, await actors.current_job().step("same", double, 2)]

    @actors.task(finalize=gather)
    async def flow() -> int:
        await actors.current_job().sleep("s", 1)
        return await actors.current_job().step("same", double, 1)

    assert await run_job(flow.bind()) == [2, 4]


@dataclass
class Share:
    part: Fraction


async def test_steps_signals_and_calls_use_the_clients_converter(autojump_clock):
    converter = cattrs.Converter()
    converter.register_unstructure_hook(Fraction, str)
    converter.register_structure_hook(Fraction, lambda text, _: Fraction(text))

    @actors.task
    async def halve(whole: Fraction) -> Fraction:
        return whole / 2

    @actors.task(retry=ONCE)
    async def flow() -> Fraction:
        job = actors.current_job()
        share = await job.receive("share", Share)
        return await job.call("again", halve.bind(await job.step("halve", halve, share.part)))

    async with open_test_client(converter=converter) as client, started(client, flow, halve) as job:
        await job.signal("share", Share(Fraction(1, 3)))
        assert await result(job) == Fraction(1, 12)


async def test_the_timeout_bounds_each_run_and_not_the_waits(autojump_clock, virtual):
    @actors.task(timeout=10, retry=ONCE)
    async def flow():
        job = actors.current_job()
        for n in range(3):
            await job.step(f"work-{n}", trio.sleep, 8)
            await job.sleep(f"rest-{n}", 60)
        await job.step("too long", trio.sleep, 11)

    async with started(virtual, flow) as job:
        with pytest.raises(actors.JobFailed, match="timed out"):
            await result(job, DAY)
    assert len((await job.info()).steps) == 6


async def test_a_shutdown_keeps_the_steps_and_costs_no_attempt(autojump_clock, virtual):
    ran, busy = [], trio.Event()

    async def work(name: str) -> None:
        ran.append(name)
        if ran == ["a", "b"]:
            busy.set()
            await trio.sleep_forever()

    @actors.task(retry=ONCE)
    async def flow():
        for name in "ab":
            await actors.current_job().step(name, work, name)

    async with started(virtual, flow) as job:
        await busy.wait()
    await reaches(job, "pending")
    async with actors.open_worker(virtual, [flow]):
        await result(job)
    assert ran == ["a", "b", "b"]
