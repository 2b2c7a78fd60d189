"""A live cluster with a job in every state, and hostile text in every field that takes text.

It runs in a thread of its own, since Playwright keeps an event loop in the test's thread.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import trio

import actors
from tests.support.stage import ONCE
from tests.support.waiting import reaches, until

HOSTILE = """</pre></textarea>"'><img src=x onerror=alert(1)><script>alert(1)</script>"""
HOSTILE += "{{7*7}}/..?&#% 9999-99-99 99:99:99 UTC"
SECRET = "hunter2"
PAYLOAD = f"{SECRET} {HOSTILE} \x1b[2J \u202e"
QUEUE, KEY, TAG, SIGNAL, STEP = (f"{each} {HOSTILE}" for each in "qktsp")
LIMIT = actors.Limit(f"l {HOSTILE}", max_concurrent=1)


@actors.task(name=f"echo {HOSTILE}", queue=QUEUE)
async def echo(text: str) -> str:
    return text


@actors.task(name="fail", retry=ONCE)
async def fail(text: str) -> None:
    raise type("Bad<b>Error", (Exception,), {})(text + "hunter2")


@actors.task(name="busy", limits=[LIMIT])
async def busy(text: str) -> None:
    job = actors.current_job()
    job.progress(1, 4, text)
    job.logger.warning("%s", text)
    job.emit(text)
    job.emit({(1, 2): timedelta(1)})
    await trio.sleep_forever()


async def give(text):
    return text


@actors.task(name="flow", retry=ONCE)
async def flow(text: str) -> object:
    job = actors.current_job()
    await job.step(STEP, give, text)
    return await job.receive(SIGNAL)


@actors.task(name="broken flow", retry=ONCE)
async def broken_flow(text: str) -> None:
    job = actors.current_job()
    await job.step("first", give, "fine")
    await job.step("second", give, text)
    try:
        await job.step("third", fail.function, text)
    finally:  # The error is acted on, so it is stored, and a plain replay is refused.
        await job.step("fourth", give, "tidied")


@actors.task(name="parent", retry=ONCE)
async def parent() -> None:
    actors.current_job().spawn_children([echo.bind(PAYLOAD), fail.bind(PAYLOAD)])


TASKS = [echo, fail, busy, flow, broken_flow, parent]
SCHEDULE = actors.Schedule(f"s {HOSTILE}", timedelta(days=400), echo.bind(PAYLOAD))


class Scene:
    """Each job of `_fill` is an attribute."""

    def __init__(self, client):
        self.client = client
        self._token = trio.lowlevel.current_trio_token()

    def run(self, function, *args, **kwargs):
        bound = functools.partial(function, *args, **kwargs)
        return trio.from_thread.run(bound, trio_token=self._token)

    def wait_for(self, job, state):
        return self.run(reaches, job, state)

    def count(self, **filters):
        return len(self.run(self.client.find, limit=10_000, **filters))

    def bury(self, count):
        async def enqueue_and_wait():
            for job in await self.client.enqueue_many([fail.bind("more")] * count):
                await reaches(job, "dead")

        self.run(enqueue_and_wait)

    async def _fill(self):
        options = {"key": KEY, "tags": [TAG], "headers": {"token": SECRET + HOSTILE}}
        calls = {
            "completed": (echo.bind(PAYLOAD).options(unique_key=KEY, **options), "completed"),
            "dead": (fail.bind(PAYLOAD).options(**options), "dead"),
            "running": (busy.bind(PAYLOAD), "running"),
            "held": (busy.bind(PAYLOAD), "pending"),
            "scheduled": (echo.bind(PAYLOAD).options(delay=3600), "scheduled"),
            "flow": (flow.bind(PAYLOAD), "waiting"),
            "broken_flow": (broken_flow.bind(PAYLOAD), "dead"),
            "parent": (parent.bind(), "dead"),
        }
        for name, (call, state) in calls.items():
            setattr(self, name, job := await self.client.enqueue(call))
            await reaches(job, state)
        self.blocked = await self.client.enqueue(echo.bind(PAYLOAD).options(depends_on=[self.flow]))
        await self.flow.signal("unread", PAYLOAD)
        await until(self.running.logs)
        await until(self.running.emitted)


@contextmanager
def open_scene(url):
    opened = Future()

    async def main():
        async with (
            actors.open_client(url) as client,
            actors.open_worker(client, TASKS, grace=0, schedules=[SCHEDULE]),
        ):
            await (scene := Scene(client))._fill()
            scene.over = trio.Event()
            opened.set_result(scene)
            await scene.over.wait()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(trio.run, main)
        running.add_done_callback(
            lambda _: opened.done() or opened.set_exception(running.exception())
        )
        scene = opened.result()
        try:
            yield scene
        finally:
            scene._token.run_sync_soon(scene.over.set)
        running.result()
