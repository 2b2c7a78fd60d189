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
from actors.store.limits.stored import NOTHING, Stored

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
        old, new, self._last = self._last.rows, survey.rows, survey
        for scope in sorted(old.keys() | new.keys()):
            was, now = old.get(scope, NOTHING), new.get(scope, NOTHING)
            if was.policy != now.policy:
                _log_declared(Scope(*scope), was, now)
            if was.override != now.override:
                _log_override(Scope(*scope), was, now)


def _declared(scope: Scope, row: Stored) -> str:
    return str(row._replace(override=None).policy_in_force(scope))


def _log_declared(scope: Scope, was: Stored, now: Stored) -> None:
    before, after = _declared(scope, was), _declared(scope, now)
    but = f", but its override still holds: {now.read_override()}" if now.override else ""
    if before and before != after:
        after = after or "none"
        logger.warning("the limits of %s changed from %s to %s%s", scope, before, after, but)
    elif after and not before:
        logger.info("the limits of %s are now %s%s", scope, after, but)


def _log_override(scope: Scope, was: Stored, now: Stored) -> None:
    declared = _declared(scope, now)
    code = f"; the code declares {declared}" if declared else ""
    if now.override:
        logger.warning("%s is now overridden with %s%s", scope, now.read_override(), code)
    else:
        logger.warning("%s is no longer overridden with %s%s", scope, was.read_override(), code)
