"""Workflows with branches, which release 0.2.0 can run too. As a program, it leaves them waiting.

usage: branching_flows.py URL NOTES
"""

import asyncio
import logging
import sys
from pathlib import Path

import trio

import actors


def note(path: str, text: str) -> str:
    with open(path, "a") as notes:
        notes.write(f"{text}\n")
    return text


def decline(path: str) -> str:
    raise PermissionError(note(path, "declined"))


@actors.task(name="part", queue="parts")
async def part(number: int) -> int:
    return -number


@actors.task(name="nursery")
async def in_a_nursery(path: str) -> list:
    job, results = actors.current_job(), {}

    async def branch(n):
        await job.step(f"before-{n}", note, path, f"before {n}")
        results[n] = await (job.call("part", part.bind(7)) if n else job.receive("go"))
        await job.step(f"after-{n}", note, path, f"after {n}")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(branch, 0)
        nursery.start_soon(branch, 1)
    return [results[0], results[1]]


@actors.task(name="races", runs_in="asyncio")
async def races(path: str) -> list:
    job, winners = actors.aio.current_job(), []
    for round in range(3):
        waits = {asyncio.create_task(job.receive(name)): name for name in ("yes", "no")}
        done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
        winner = done.pop()
        winner.result()
        winners.append(await job.step(f"round-{round}", note, path, f"{round} {waits[winner]}"))
    return winners


@actors.task(name="fallback")
async def fallback(path: str) -> str:
    job = actors.current_job()
    try:
        paid = await job.step("charge", decline, path)
    except PermissionError:
        paid = await job.step("invoice", note, path, "invoiced")
    await job.receive("go")
    await job.sleep("pause", 0.01)
    return paid


FLOWS = [in_a_nursery, races, fallback]


async def leave_waiting(url, path):
    async def wait_for(lines):
        while (await client.snapshot()).counts["waiting"] < 3 or count_notes() < lines:
            await trio.sleep(0.01)

    def count_notes():
        return len(Path(path).read_text().splitlines())

    async with actors.open_client(url) as client:
        _, racing, _ = await client.enqueue_many(flow.bind(path) for flow in FLOWS)
        async with actors.open_worker(client, FLOWS):
            await wait_for(4)
            for lines, signal in enumerate(["no", "yes"], 5):
                await racing.signal(signal)
                await wait_for(lines)


if __name__ == "__main__":
    logging.disable()
    trio.run(leave_waiting, *sys.argv[1:])
