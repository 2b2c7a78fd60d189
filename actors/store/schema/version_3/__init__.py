"""Version 3, with a module for each topic. No process of an older release runs beside it."""

from actors.store.schema.changes import Change
from actors.store.schema.version_3 import (
    claims,
    fence,
    history,
    inbox,
    limits,
    primary_keys,
    schedules,
    streams,
    survival,
    tags,
    unique_for,
    views,
    wakeups,
    workflows,
)

STATEMENTS: list[Change] = [
    *primary_keys.CHANGES,
    *fence.CHANGES,
    *limits.CHANGES,
    *schedules.CHANGES,
    *tags.CHANGES,
    *survival.CHANGES,
    *wakeups.CHANGES,
    *streams.CHANGES,
    *unique_for.CHANGES,
    *history.CHANGES,
    *workflows.CHANGES,
    *inbox.CHANGES,
    *claims.CHANGES,
    *views.CHANGES,  # These stay last.
]
