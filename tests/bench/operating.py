"""How long an operator's calls take, through each interface, beside a backlog."""

import asyncio
import inspect
import statistics
import subprocess
import sys

import trio

import actors
from tests.bench import tasks
from tests.bench.probe import LABEL, Stopwatch, batches

# For each: the call on a client, and the same on the command line.
CALLS = {
    "why": (lambda client: client.job(1).why(), "show 1"),
    "logs": (lambda client: client.job(1).logs(), "logs 1"),
    "find": (lambda client: client.find(tag="tag_7"), "jobs --tag tag_7"),
    "limits": (lambda client: client.limits(), "limits"),
    "set_limit": (
        lambda client: client.set_limit(task="keyed", key="7", rate="5/s"),
        "limits set --task keyed --key 7 --rate 5/s",
    ),
    "schedules": (lambda client: client.schedules(), "schedules"),
    "snapshot": (lambda client: client.snapshot(), "stats"),
}


async def _fill(url, jobs):
    async with actors.open_client(url) as client:
        async with actors.open_worker(client, [tasks.keyed, tasks.weighted]):
            pass
        for batch in batches(jobs):
            await client.enqueue_many(
                tasks.keyed.bind(n, LABEL).options(key=str(n % 1000), tags=[f"tag_{n % 1000}"])
                for n in batch
            )


async def _time(client):
    times = {}
    for name, (call, _) in CALLS.items():
        samples = []
        for _ in range(5):
            with Stopwatch() as watch:
                if inspect.isawaitable(answer := call(client)):
                    await answer
            samples.append(1000 * watch.seconds)
        times[name] = statistics.median(samples)
    return times


async def _time_in(style, url):
    async with style.open_client(url) as client:
        return await _time(client)


def _time_blocking(url):
    with actors.blocking.open_client(url) as client:
        try:
            _time(client).send(None)  # Nothing in it is awaited, so it needs no event loop.
        except StopIteration as stop:
            return stop.value


def _time_commands(url):
    times = {}
    for name, (_, words) in CALLS.items():
        with Stopwatch() as watch:
            command = [sys.executable, "-m", "actors", *words.split(), "--db", url]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times[name] = 1000 * watch.seconds
    return times


def calls(url, jobs):
    """Each call's milliseconds in trio, asyncio, blocking code and the command line."""
    trio.run(_fill, url, jobs)
    by_style = [
        trio.run(_time_in, actors, url),
        asyncio.run(_time_in(actors.aio, url)),
        _time_blocking(url),
        _time_commands(url),
    ]
    figures = {name: [times[name] for times in by_style] for name in CALLS}
    return figures | {"value": sum(by_style[0].values())}
