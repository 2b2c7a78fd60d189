"""The errors that the package raises."""

from actors.model.records import ErrorInfo


class ActorsError(Exception):
    """The base of every error that this package raises."""


class ConfigError(ActorsError, ValueError):
    """A policy, an option or a dependency is not valid. Nothing was written."""


class PayloadError(ActorsError, ValueError):
    """An argument or a result would not come out of the store as it went in."""


class JobNotFound(ActorsError, LookupError):
    """No job has this id: it never existed, or it was pruned or purged."""


class JobLost(ActorsError):
    """The job is no longer this attempt's: it has been handed to another, or has ended."""


class StreamTruncated(ActorsError):
    """Items that a reader asked for have been dropped. The stream now begins at `first`."""

    def __init__(self, job_id: int, missed: int, first: int) -> None:
        super().__init__(job_id, missed, first)
        self.job_id = job_id
        self.missed = missed
        self.first = first

    def __str__(self) -> str:
        return (
            f"items {self.missed} to {self.first - 1} of job {self.job_id} are gone, since a "
            f"stream keeps only its end; read on with stream(after={self.first - 1})"
        )


class DuplicateJob(ActorsError):
    """The job's unique key is held by another job."""


class QueueFull(ActorsError):
    """The enqueue would take a queue past `max_pending`. Nothing was stored."""


class CopyRefused(ActorsError):
    """One of a copy's two databases is in use, or is part of another copy."""


class _JobEnded(ActorsError):
    verb: str

    def __init__(self, job_id: int, task: str, error: ErrorInfo | None) -> None:
        super().__init__(job_id, task, error)
        self.job_id = job_id
        self.task = task
        self.error = error

    def __str__(self) -> str:
        cause = f": {self.error}" if self.error else ""
        return f"job {self.job_id} ({self.task}) {self.verb}{cause}"


class JobFailed(_JobEnded):
    """The job is dead. `error` is what ended it."""

    verb = "is dead"


class JobCancelled(_JobEnded):
    """The job was cancelled. `error` gives the reason."""

    verb = "was cancelled"


class StoreError(ActorsError):
    """The database could not do what was asked. Unless `in_doubt`, nothing was written."""

    in_doubt = False


class StoreAway(StoreError):
    """The database is unreachable or locked as a whole. The same call may work later."""


class StoreLost(StoreError):
    """No retry will work: the client is closed, or its database was replaced, upgraded or moved."""


class Contended(StoreError):
    """Another transaction holds rows that this one needs. The same call may work later."""


class UpgradeBlocked(StoreError):
    """The tables need an upgrade, which has to wait until no worker of an older release is left."""


class Rejected(StoreError):
    """The database refused the data itself, so the same call will not work later."""


class Suspended(BaseException):
    """Unwinds a workflow that has to wait. Let it pass: the handler runs again afterwards."""
