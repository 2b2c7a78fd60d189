"""Which descendants run again along with a replayed job."""

import json
from collections.abc import Collection
from enum import Enum, auto

from actors.model.errors import ConfigError
from actors.model.states import FAILED, Phase
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation

# A call that has ended has given its outcome to the handler, and must give the same on every run.
_UNSETTLED_CALLS = """
    SELECT child_ids FROM actors_steps INDEXED BY actors_steps_calls
    WHERE job_id IN :ids AND last_child IS NOT NULL
        AND (state = 'open' OR state = 'awaited' OR blame = 1)"""
_CHILDREN = """
    SELECT id, state FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :parent AND {place} >= :first"""


class Replay(Enum):
    PLAIN = auto()
    FROM_START = auto()  # Drops the stored steps.
    ONLY_FAILED = auto()  # Keeps the children that completed.


class ReplayScope:
    def __init__(self, transitions: Transitions, how: Replay) -> None:
        self._transitions = transitions
        self._how = how
        self.descendants: list[JobRow] = []
        self.top_of: dict[int, int] = {}
        """For each of them, the job whose replay brings it along."""
        self.rejoining: set[int] = set()
        """The parents that keep their spawned children, and wait for some of them again."""
        self.refusals: dict[int, ConfigError] = {}

    def extend_down_from(self, tops: Collection[JobRow]) -> Operation[None]:
        level, asked_for = list(tops), {job.id for job in tops}
        while level and self._how is not Replay.FROM_START:
            workflows = [job.id for job in level if job.phase == Phase.RUN]
            calls = yield _UNSETTLED_CALLS, {"ids": workflows}
            ids = {child for (child_ids,) in calls for child in json.loads(child_ids)}
            for job in level if self._how is Replay.ONLY_FAILED else ():
                ids.update((yield from self._failed_spawn(job, asked_for=job.id in asked_for)))
            children = yield from self._transitions.load(sorted(ids), roots_locked=True)
            level = [job for job in children if job.state in FAILED and job.id not in self.top_of]
            for job in level:
                assert job.parent_id
                self.top_of[job.id] = self.top_of.get(job.parent_id, job.parent_id)
            self.descendants += level

    def _failed_spawn(self, job: JobRow, *, asked_for: bool) -> Operation[list[int]]:
        """A descendant that cannot keep its children starts from its first phase."""
        if job.phase == Phase.RUN or job.first_child is None:
            return []
        children = yield _CHILDREN, {"parent": job.id, "first": job.first_child}
        if job.phase == Phase.ABORT:
            problem = "its abort function has undone their work"
        elif len(children) < (job.children or 0):
            problem = "some of them have been purged"
        else:
            if failed := [child for child, state in children if state in FAILED]:
                self.rejoining.add(job.id)
            return failed
        if asked_for:
            self.refusals[job.id] = ConfigError(
                f"job {job.id} cannot keep the children that completed, since {problem}; "
                "replay it without only_failed"
            )
        return []
