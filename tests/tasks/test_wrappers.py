"""A job of a wrapped function runs as the direct call would, or `bind` names the wrapper."""

import functools
from datetime import date

import cattrs
import pytest

import actors
from actors.tasks.codec import DEFAULT_CODEC
from actors.testing import open_test_client, run_job
from tests.support.waiting import result


def with_session(function):
    @functools.wraps(function)
    def supply(*args, **kwargs):
        return function("session", *args, **kwargs)

    return supply


def spy(function):
    @functools.wraps(function)
    def report(*args, **kwargs):
        return repr((args, kwargs))

    return report


@actors.task(retry=actors.Retry(attempts=1))
@with_session
def ship(session, order: int = 0) -> str:
    return f"{session} {order}"


@actors.task
@spy
def named(a: int, b: int = 2, *, on: date | None = None) -> str: ...


@actors.task
@spy
def varied(a: int, b: int = 2, /, c: int = 3, *rest: date, **more: int) -> str: ...


CALLS = [
    (ship, (7,), {}),
    (named, (1,), {}),
    (named, (1, 5), {}),
    (named, (1,), {"b": 5}),
    (named, (), {"a": 1, "b": 5}),
    (named, (1,), {"on": date.min}),
    (varied, (1,), {"c": 4, "a": 5}),
    (varied, (1, 2, 3, date.min, date.max), {}),
]


async def check_calls(client):
    async with actors.open_worker(client, [ship, named, varied]):
        for task, args, kwargs in CALLS * 2:  # The second call of a shape takes a shorter path.
            job = await client.enqueue(task.bind(*args, **kwargs))
            assert await result(job) == task(*args, **kwargs)


async def test_a_wrapper_is_called_as_bind_was(client):
    await check_calls(client)


async def test_a_wrapper_is_called_as_bind_was_under_a_converter():
    async with open_test_client(converter=cattrs.Converter()) as client:
        await check_calls(client)


def test_arguments_stored_without_their_positions_go_by_name():
    assert named.parameters.read('{"a":1,"b":5}', DEFAULT_CODEC) == ((), {"a": 1, "b": 5})


def test_a_parameter_added_since_does_not_take_another_s_argument():
    @actors.task
    @spy
    def later(a: int, added: int = 0, b: int = 2): ...

    stored, _ = named.parameters.bind((1, 5), {})
    assert later.parameters.read(stored, DEFAULT_CODEC) == ((1,), {"b": 5})


@pytest.mark.parametrize("args", [(7,), (7, 8)])
def test_arguments_that_do_not_suit_the_function_name_the_wrapper(args):
    @actors.task
    @with_session
    def refund(session: str, order: int, amount: int = 0): ...

    with pytest.raises(actors.PayloadError, match=r"wrapper, with_session.*supply.*plain function"):
        refund.bind(*args)


def test_arguments_that_do_not_suit_the_wrapper_name_it():
    def refund(session, order): ...

    @functools.wraps(refund)
    def narrow(order):
        return refund("session", order)

    with pytest.raises(actors.PayloadError, match=r"too many.*narrow"):
        actors.task(narrow).bind("session", 7)


async def test_a_wrapper_may_take_only_positional_arguments():
    async def add(a: int, b: int = 2) -> int:
        return a + b

    @functools.wraps(add)
    async def wrapper(*args):
        return await add(*args)

    assert await run_job(actors.task(wrapper, retry=actors.Retry(attempts=1)).bind(1)) == 3
