"""The log of who did what."""

import trio

import actors
from actors.client.filters import read_before
from actors.ops.actions import Action
from actors.store.history import actions
from actors.store.history.actions import LoggedAction as LoggedAction

_SECONDS_TO_LOG_AN_END = 5.0


async def perform(client: actors.Client, action: Action, user: str) -> int:
    """Run the action, and return the id of its entry."""
    entry = await client._store.write(actions.begin, user, action.title)
    outcome = "It was interrupted, and may be partly done."
    try:
        outcome = await action.run()
    except actors.ActorsError as error:
        outcome = f"It failed with {type(error).__name__}."  # The message may quote a payload.
        raise
    finally:
        with trio.move_on_after(_SECONDS_TO_LOG_AN_END, shield=True):
            await client._store.write(actions.end, entry, outcome)
    return entry


async def read(client: actors.Client, limit: int, before: int | None) -> list[LoggedAction]:
    return await client._store.read(actions.read, limit, read_before(before))
