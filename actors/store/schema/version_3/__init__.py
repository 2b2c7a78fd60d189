"""Version 3, with a module for each topic. No process of an older release runs beside it."""

from actors.store.schema.changes import Change
from actors.store.schema.version_3 import (
    fence,
    limits,
    primary_keys,
    schedules,
    survival,
    tags,
    wakeups,
)

STATEMENTS: list[Change] = [
    *primary_keys.CHANGES,
    *fence.CHANGES,
    *limits.CHANGES,
    *schedules.CHANGES,
    *tags.CHANGES,
    *survival.CHANGES,
    *wakeups.CHANGES,
]
