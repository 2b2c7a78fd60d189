"""The screens that a user moves between. Only the one in front reads from the database."""

from actors.dashboard.views.base import View
from actors.dashboard.views.help import Help
from actors.dashboard.views.job import JobPage
from actors.dashboard.views.job_lists import JobList, Matches
from actors.dashboard.views.limits import Limits
from actors.dashboard.views.overview import Overview
from actors.dashboard.views.schedules import Schedules
from actors.dashboard.views.worker import WorkerPage
from actors.ops.targets import DeadGroup, JobRef, LimitTarget, ScheduleRef, Scope, WorkerRef

__all__ = ["Help", "Limits", "Overview", "Schedules", "View", "view_of"]


def view_of(target: object) -> View | None:
    """What Enter opens."""
    match target:
        case Scope():
            return JobList(target.filters | ({"state": "pending"} if target.reason else {}))
        case LimitTarget(tasks=tasks) if target.ref.limit:
            waiting = {"state": "pending"} | ({"key": target.ref.key} if target.ref.key else {})
            searches = [waiting | {"task": task} for task in tasks]
            return Matches(searches, f"No job is pending under {target.ref}.")
        case LimitTarget():
            return JobList(target.ref.arguments | {"state": "pending"})
        case DeadGroup():
            return JobList({"state": "dead", "error_group": target.id})
        case JobRef():
            return JobPage(target)
        case ScheduleRef(last_job=JobRef() as job):
            return JobPage(job)
        case WorkerRef():
            return WorkerPage(target)
    return None
