"""A producer is deployed before the workers, and passes what they do not know yet."""

import dataclasses
import enum
from typing import Literal

import pydantic
import pytest

import actors
from tests.support.stage import ONCE
from tests.support.waiting import result, until


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Order:
    number: int


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    number: int


def version(kind, **policy):
    def send(value: kind) -> None: ...

    return actors.task(send, name="send", retry=ONCE, **policy)


async def waits_for_a_newer_worker(job):
    async def why():
        return sentence if "newer worker" in (sentence := await job.why()) else None

    return await until(why)


async def test_it_keeps_its_turn_until_a_newer_worker_takes_it(client):
    @actors.task(name="send", retry=ONCE, ordered="strict")
    async def new(value: int, urgent: bool = False) -> None:
        sent.append(value)

    sent, old = [], version(int, ordered="strict")
    calls = [new.bind(1, urgent=True), new.bind(2)]
    first, second = await client.enqueue_many([call.options(key="k") for call in calls])
    async with actors.open_worker(client, [old]):
        assert "takes no argument 'urgent'" in await waits_for_a_newer_worker(first)
    await first.run_now()
    async with actors.open_worker(client, [new]):
        await result(second)
    info = await first.info()
    assert (sent, info.attempts, info.errors) == ([1, 2], 1, [])


@pytest.mark.parametrize(
    ("kind", "value", "waits"),
    [
        (Colour, "green", True),
        (list[Colour], ["red", "green"], True),
        (Literal["a"], "b", True),
        (Order, {"number": 1, "note": "new"}, True),
        (Order | int, {"code": "x"}, True),
        (Model, {"number": 1, "note": "new"}, True),
        (int, "text", False),
        (Order, {"number": "text"}, False),
        (Model, {"number": "text"}, False),
    ],
    ids=str,
)
async def test_it_is_dead_after_ten_minutes_or_at_once_if_it_is_simply_wrong(
    autojump_clock, virtual, kind, value, waits
):
    @actors.task(name="send")
    def new(value): ...

    async def old(value: kind) -> None: ...

    job = await virtual.enqueue(new.bind(value))
    async with actors.open_worker(virtual, [actors.task(old, name="send")]):
        for _ in range(2):  # A replay waits afresh.
            began = (await virtual.snapshot()).at
            with pytest.raises(actors.JobFailed, match="PayloadError"):
                await job.result()
            waited = ((await job.info()).finished_at - began).total_seconds()
            assert waited == pytest.approx(605 if waits else 0, abs=6)
            await job.replay()


async def test_in_a_batch_only_that_row_waits(autojump_clock, virtual):
    @actors.task(name="paint")
    def new(colour: str): ...

    @actors.batch_task(name="paint", size=2, max_wait=0)
    async def old(colours: list[Colour]) -> None: ...

    green, red = await virtual.enqueue_many([new.bind("green"), new.bind("red")])
    async with actors.open_worker(virtual, [old]):
        await red.result()
        await waits_for_a_newer_worker(green)
        assert await green.cancel()


async def test_it_still_expires(autojump_clock, virtual):
    @actors.task(name="send")
    def new(value: int, urgent: bool): ...

    job = await virtual.enqueue(new.bind(1, True).options(expires_in=60))
    async with actors.open_worker(virtual, [version(int)]):
        with pytest.raises(actors.JobCancelled, match="Expired"):
            await job.result()
