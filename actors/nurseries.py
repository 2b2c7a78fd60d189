"""A nursery for context managers that run tasks beside their user's block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def unwrapped_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which a lone exception comes as itself, and not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        errors = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        # A second Ctrl-C while the first one unwinds is not news.
        if len(errors) > 1 and not all(isinstance(each, KeyboardInterrupt) for each in errors):
            raise
        lone = (errors or group.exceptions)[0]
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context
