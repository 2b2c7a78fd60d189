"""Waiting on a condition, so that no test has to guess how long something takes."""

import inspect

import trio

PATIENCE = 30


async def until(condition, patience=PATIENCE):
    """Poll `condition`, a plain or async function, and return its first true value."""
    with trio.move_on_after(patience):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await trio.sleep(0.01)
    code = getattr(condition, "__code__", None)
    where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
    raise AssertionError(f"the condition at {where} was still false after {patience} s")


async def reaches(job, state, patience=PATIENCE):
    """The job's info, once it is in `state`."""
    with trio.move_on_after(patience):
        while (info := await job.info()).state != state:
            await trio.sleep(0.01)
        return info
    raise AssertionError(f"not {state} after {patience} s: {await job.info()}")


async def result(job, patience=PATIENCE):
    """`job.result()`, failing with the job's details rather than hanging."""
    with trio.move_on_after(patience):
        return await job.result()
    raise AssertionError(f"no result after {patience} s: {await job.info()}")


async def idle(client, patience=PATIENCE):
    """`client.wait_idle()`, failing with the counts rather than hanging."""
    with trio.move_on_after(patience):
        return await client.wait_idle()
    raise AssertionError(f"not idle after {patience} s: {(await client.snapshot()).counts}")
