"""The rate limiter by itself: holds go in, and allowances come out."""

import pytest
import trio

import actors
from actors.model.limiter import Scope
from actors.store.clock import Clock
from actors.worker.messages import Allowance, Holds
from actors.worker.rate_limiter import RateLimiter
from actors.worker.settings import read_settings

MAIL, SMS, TENANT = Scope(task="mail"), Scope(task="sms"), Scope(task="mail", key="acme")
OPEN = Allowance(widened=True)


async def allowances(seconds=None, *, since=0, sources=()):
    """What it sends in ten seconds, and when."""
    send_holds, holds = trio.open_memory_channel(1)
    send_allowances, sent = trio.open_memory_channel(0)

    async def close_later():
        with send_holds:
            if seconds:
                await send_holds.send(Holds(seconds, since))
            await trio.sleep(10)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(RateLimiter(sources, Clock()).run, holds, send_allowances)
        nursery.start_soon(close_later)
        return [(round(trio.current_time(), 6), each) async for each in sent]


async def test_each_hold_ends_at_its_own_time(autojump_clock):
    assert await allowances({MAIL: 1.5, SMS: 0.5}) == [
        (0, Allowance(frozenset([MAIL, SMS]))),
        (0.5, Allowance(frozenset([MAIL]), widened=True)),
        (1.5, OPEN),
    ]


async def test_a_held_key_does_not_hold_its_task(autojump_clock):
    assert await allowances({TENANT: 1}) == [(1, OPEN)]


@pytest.mark.parametrize(("asked", "held"), [(0, 0.004), (3600, 2)])
async def test_a_hold_is_neither_a_spin_nor_for_ever(autojump_clock, asked, held):
    assert (await allowances({MAIL: asked}))[-1] == (held, OPEN)


@pytest.mark.parametrize(("trip", "opens"), [(0.25, 0.75), (5, 0)])
async def test_a_hold_counts_from_when_its_claim_was_sent(autojump_clock, trip, opens):
    assert (await allowances({MAIL: 1}, since=-trip))[-1] == (opens, OPEN)


async def test_the_highest_pressure_sets_the_lowest_priority(autojump_clock):
    sources = [
        actors.PressureSource("memory", lambda: 0.75 if 1 <= trio.current_time() < 4 else 0),
        actors.PressureSource("disk", lambda: 7 if 2 <= trio.current_time() < 3 else 0),
    ]
    sent = await allowances(sources=sources)
    assert [(at, each.min_priority) for at, each in sent] == [(1, 0), (2, 10), (3, 0), (4, None)]
    assert sent[-1][1].widened


async def test_a_broken_source_counts_as_idle_and_is_logged_once(autojump_clock, caplog):
    assert await allowances(sources=[actors.PressureSource("disk", lambda: 1 / 0)]) == []
    assert caplog.messages == ["the pressure source 'disk' failed, and counts as 0"]


@pytest.mark.parametrize("source", [lambda: 0.5, actors.PressureSource("disk", 0.5)])
def test_a_source_needs_a_name_and_a_function(source):
    with pytest.raises(actors.ConfigError, match="PressureSource"):
        read_settings({"pressure": [source]})
