"""One workflow that uses every member, written for each place where a handler can run."""

import itertools
import time
from dataclasses import dataclass

import actors


@dataclass
class Payment:
    cents: int
    receipt: str


def charge(path: str, cents: int, key: str) -> Payment:
    with open(path, "a") as charges:
        charges.write(f"{key}\n")
    return Payment(cents, key)


async def double(number: int) -> int:
    return 2 * number


@actors.task
async def square(number: int) -> int:
    return number * number


async def _awaiting(job, path):
    payment = await job.step("charge", charge, path, 250, key=job.idempotency_key("charge"))
    approved = await job.receive("approval", bool)
    await job.sleep("pause", 0.01)
    squares = await job.call_many("squares", [square.bind(n) for n in (3, 1, 2)])
    doubled = await job.step("double", double, await job.call("square", square.bind(4)))
    assert payment == Payment(250, job.idempotency_key("charge"))
    return [int(approved), *squares, doubled]


def _blocking(job, path):
    payment = job.step("charge", charge, path, 250, key=job.idempotency_key("charge"))
    approved = job.receive("approval", bool)
    job.sleep("pause", 0.01)
    squares = job.call_many("squares", [square.bind(n) for n in (3, 1, 2)])
    doubled = job.step("double", double, job.call("square", square.bind(4)))
    assert payment == Payment(250, job.idempotency_key("charge"))
    return [int(approved), *squares, doubled]


@actors.task
async def on_trio(path: str) -> list[int]:
    return await _awaiting(actors.current_job(), path)


@actors.task(runs_in="asyncio")
async def on_asyncio(path: str) -> list[int]:
    return await _awaiting(actors.aio.current_job(), path)


@actors.task
def in_thread(path: str) -> list[int]:
    return _blocking(actors.blocking.current_job(), path)


@actors.task(runs_in="process")
def in_process(path: str) -> list[int]:
    return _blocking(actors.blocking.current_job(), path)


EVERY_PLACE = [on_trio, on_asyncio, in_thread, in_process]


def _pause(seconds: float) -> None:
    time.sleep(seconds)


async def _endless(job):
    for n in itertools.count():
        await job.step(f"step-{n}", _pause, 0.01)


def _endless_blocking():
    for n in itertools.count():
        actors.blocking.current_job().step(f"step-{n}", _pause, 0.01)


@actors.task(retry=actors.Retry(attempts=1))
async def endless_on_trio():
    await _endless(actors.current_job())


@actors.task(retry=actors.Retry(attempts=1), runs_in="asyncio")
async def endless_on_asyncio():
    await _endless(actors.aio.current_job())


@actors.task(retry=actors.Retry(attempts=1))
def endless_in_thread():
    _endless_blocking()


@actors.task(retry=actors.Retry(attempts=1), runs_in="process")
def endless_in_process():
    _endless_blocking()


ENDLESS = [endless_on_trio, endless_on_asyncio, endless_in_thread, endless_in_process]
