"""A client leaves asyncio as the program had it. Each case needs a fresh interpreter."""

import subprocess
import sys

import pytest

from tests.support.long import long_on

PRELUDE = """
import asyncio, sys, warnings
from concurrent.futures import ThreadPoolExecutor
import trio, uvloop
from asgiref.sync import async_to_sync, sync_to_async
import actors

url = sys.argv[1]
warnings.filterwarnings("ignore", ".*(policy|Policy)", DeprecationWarning)

async def ordinary():
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(1) as pool:
        assert await loop.run_in_executor(pool, int, "1") == 1
    assert await sync_to_async(int)("2") == 2
    child = await asyncio.create_subprocess_shell("exit 3")
    assert await child.wait() == 3
    return type(loop).__module__

def look():
    "Which loops asyncio code gets here, and from which policy."
    policy = asyncio.get_event_loop_policy()
    return [asyncio.run(ordinary()), async_to_sync(ordinary)(), id(policy)]

@actors.task(retry=actors.Retry(attempts=1))
def look_in_a_job() -> list:
    return look()

async def work():
    async with actors.open_client(url) as client, actors.open_worker(client, [look_in_a_job]):
        return await (await client.enqueue(look_in_a_job.bind())).result()
"""

needs_older_python = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="a plain import of trio_asyncio fails on 3.14"
)


def run(program, url):
    command = [sys.executable, "-c", PRELUDE + program, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("policy", ["None", "uvloop.EventLoopPolicy()"])
def test_asyncio_is_the_same_before_during_and_after_a_client(url, policy):
    program = f"""
def names():
    return [dict(vars(module)) for module in (asyncio, asyncio.events, asyncio.tasks)]

asyncio.set_event_loop_policy({policy})
before, names_before = look(), names()
assert trio.run(work) == before
assert look() == before
assert names() == names_before
assert "trio_asyncio" not in sys.modules
"""
    run(program, url)


def test_a_policy_can_be_set_while_a_client_is_open_and_holds_in_every_thread(sqlite_url):
    program = """
async def main():
    async with actors.open_client(url):
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        return await work()

assert trio.run(main) == look()
assert look()[0] == "uvloop"
"""
    run(program, sqlite_url)


def test_the_loop_that_a_thread_has_set_stays_its_loop(sqlite_url):
    program = """
own = asyncio.new_event_loop()
asyncio.set_event_loop(own)

async def main():
    async with actors.open_client(url) as client:
        await client.snapshot()
        assert asyncio._get_running_loop() is None
        assert asyncio.get_event_loop() is own

trio.run(main)
assert asyncio.get_event_loop() is own
own.close()
"""
    run(program, sqlite_url)


@pytest.mark.parametrize(
    "start",
    ["trio.run(work)", "await asyncio.to_thread(trio.run, work)", "await as_guest(work)"],
    ids=["blocking", "thread", "guest"],
)
def test_a_client_runs_inside_an_asyncio_program(url, start):
    program = f"""
async def as_guest(function):
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    trio.lowlevel.start_guest_run(
        function, run_sync_soon_threadsafe=loop.call_soon_threadsafe, done_callback=done.set_result
    )
    return (await done).unwrap()

async def main():
    own = asyncio.get_running_loop(), asyncio.current_task()
    seen = {start}
    assert (asyncio.get_running_loop(), asyncio.current_task()) == own
    await ordinary()
    return seen

assert asyncio.run(main()) == look()
"""
    run(program, url)


@long_on("postgres")
@pytest.mark.parametrize("load", ["", "from actors import trio_asyncio"])
def test_a_child_forked_from_trio_runs_loops_of_its_own(url, load):
    program = f"""
import multiprocessing
{load}
warnings.filterwarnings("ignore", ".*fork")

def child():
    trio.run(trio.sleep, 0)
    asyncio.run(ordinary())

async def main():
    async with actors.open_client(url):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        await trio.to_thread.run_sync(process.join)
        assert process.exitcode == 0

trio.run(main)
"""
    run(program, url)


OWN_LOOP = """
async def use_own_loop(client, trio_asyncio):
    async def count():
        yield await asyncio.sleep(0.001, 1)

    async with trio_asyncio.open_loop() as loop:
        assert asyncio.get_event_loop() is loop
        assert [each async for each in trio_asyncio.aio_as_trio(count())] == [1]
        await client.enqueue(look_in_a_job.bind())
    assert len(await client.find()) == 1
"""


@long_on("postgres")
@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize(
    "load",
    [
        "from actors import trio_asyncio",
        pytest.param("import trio_asyncio", marks=needs_older_python),
    ],
)
def test_a_program_may_load_trio_asyncio_at_any_time(url, load, when):
    program = f"""
{load if when == "before" else ""}

async def main():
    async with actors.open_client(url) as client:
        {load}
        await use_own_loop(client, trio_asyncio)

trio.run(main)
"""
    run(OWN_LOOP + program, url)


@pytest.mark.parametrize("policy", ["None", "uvloop.EventLoopPolicy()"])
def test_trio_asyncio_loaded_through_us_leaves_other_loops_alone(sqlite_url, policy):
    program = f"""
asyncio.set_event_loop_policy({policy})
before = look()
from actors import trio_asyncio
assert trio_asyncio.run(work) == before
assert look() == before
"""
    run(program, sqlite_url)
