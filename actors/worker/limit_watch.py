"""Keeping the stored limits in line with the live workers' code, and logging each change."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.limiter import Scope
from actors.store.clock import Clock
from actors.store.limits import declarations
from actors.store.limits.declarations import Survey

logger = logging.getLogger("actors")

_POLL_SECONDS = 1.0

_Call = Callable[..., Awaitable[Any]]


class LimitWatch:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last = Survey({}, {})

    def begin(self, before: Survey, after: Survey) -> None:
        """With the limits as they were before and after this worker registered."""
        self._last = before
        self.note(after)

    @enable_ki_protection
    async def run(self, read: _Call, write: _Call) -> None:
        """A worker that is killed cannot take its declarations back, so the others do."""
        while True:
            await trio.sleep(self._clock.poll_interval(_POLL_SECONDS))
            self.note(await read(declarations.survey, self._last.declarations))
            if self._last.out_of_line():
                self.note(await write(declarations.bring_in_line))

    def note(self, survey: Survey) -> None:
        old, new = _in_words(self._last, survey), _in_words(survey, self._last)
        self._last = survey
        for scope in sorted(old.keys() | new.keys()):
            was, is_now = old.get(scope, ""), new.get(scope) or "none"
            if was and was != is_now:
                logger.warning("the limits of %s changed from %s to %s", scope, was, is_now)
            elif not was and is_now != "none":
                logger.info("the limits of %s are now %s", scope, is_now)


def _in_words(survey: Survey, other: Survey) -> dict[Scope, str]:
    """The limits of the scopes whose policies are not the same in the other survey."""
    words = {}
    for scope, row in survey.rows.items():
        twin = other.rows.get(scope)
        if twin and (twin.declared, twin.override) == (row.declared, row.override):
            continue
        declared = row._replace(override=None).policy_in_force(scope)
        parts = [str(declared), row.override and f"overridden with {row.read_override()}"]
        words[Scope(*scope)] = ", ".join(filter(None, parts))
    return words
