"""What to look for, and the SQL that tests one job against it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from actors.model.validation import MAX_ID
from actors.store.search import errors
from actors.store.transaction import STATES

# `JobInfo` rounds its times to microseconds, and a job's own time must work as a bound.
_ROUNDING = 5e-7

# Columns are disguised, so that no planner prefers their indexes to the one that was chosen.
_CONDITIONS = {
    "task": "task || '' = :task",
    "queue": "queue || '' = :queue",
    "key": "key || '' = :key",
    "parent_id": "parent_id + 0 = :parent_id",
    "tag": "(SELECT 1 FROM actors_tags WHERE job_id = actors_jobs.id AND tag || '' = :tag) = 1",
    "unique_key": "unique_key || '' = :unique_key",
    "error": errors.MAY_MATCH,
    "error_group": "(SELECT cause FROM actors_deaths WHERE job_id = actors_jobs.id) = :error_group",
    "since": "created_at >= :since",
    "until": "created_at < :until",
    "as_of": "coalesce(finished_at, created_at) <= :as_of",
}


class Filter(NamedTuple):
    state: str | None = None
    task: str | None = None
    queue: str | None = None
    key: str | None = None
    parent_id: int | None = None
    tag: str | None = None
    unique_key: str | None = None
    error: str | None = None
    error_group: str | None = None
    since: float | None = None
    until: float | None = None
    undecided: bool = False  # Whether to leave out jobs whose end is decided.
    # These three keep an action to the jobs that a screen has counted.
    as_of: float | None = None  # Leaves out jobs that were enqueued, or have ended, since then.
    floor: int = 0  # The lowest id.
    ceiling: int = MAX_ID  # All ids are below it.

    def states(self, among: Collection[str]) -> list[str]:
        return [state for state in STATES if state in among and self.state in (None, state)]

    def condition(self, states: Collection[str]) -> str:
        """It lets through some jobs whose errors do not match: see `errors.py`."""
        parts = [text for name, text in _CONDITIONS.items() if getattr(self, name) is not None]
        if self.undecided:
            parts.append("verdict IS NULL")
        if len(states) < len(STATES):
            quoted = [f"'{state}'" for state in states]
            parts.append(f"state || '' IN ({', '.join(quoted)})")
        return " AND ".join(parts) or "true"

    def parameters(self) -> dict[str, Any]:
        values = self._asdict()
        for bound in ("since", "until"):
            if values[bound] is not None:
                values[bound] -= _ROUNDING
        if self.as_of is not None:
            values["as_of"] += _ROUNDING
        return values | {"error": self.error and errors.stored_part(self.error)}
