"""How the flags of `actors worker` reach the client and worker that a set-up function opens.

The function is the user's and takes only a URL, so the flags travel in a context variable.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Process(NamedTuple):
    """Ties a worker's drain to its process's stop. Any thread may call these."""

    on_drain: Callable[[], None] = lambda: None
    is_stopping: Callable[[], bool] = lambda: False
    replace: Callable[[str, bool], bool] = lambda reason, waits_for_jobs: False


@dataclass
class Overrides:
    url: str = ""
    schema: str | None = None
    """For clients of `url`."""
    schema_was_used: bool = False
    project_client: dict[str, Any] = field(default_factory=dict)
    project_options: dict[str, Any] = field(default_factory=dict)
    project_schedules: Sequence[Any] = ()
    """These three are from a framework's settings. The function's own options win over them."""
    worker_options: dict[str, Any] = field(default_factory=dict)
    retention_bounds: dict[str, Any] = field(default_factory=dict)
    recycle_bounds: dict[str, Any] = field(default_factory=dict)
    """For the worker's own process, and for its children."""
    process: Process = field(default_factory=Process)

    def end_set_up(self) -> None:
        """Jobs inherit the context, and a worker that one of them opens is its own affair."""
        self.worker_options, self.retention_bounds, self.recycle_bounds = {}, {}, {}
        self.project_client, self.project_options, self.project_schedules = {}, {}, ()
        self.process = Process()


current: ContextVar[Overrides | None] = ContextVar("actors.overrides", default=None)


def schema_for(url: str, given: str | None) -> str | None:
    overrides = current.get()
    if overrides is None or overrides.schema is None or url != overrides.url:
        return given
    overrides.schema_was_used = True
    return overrides.schema


def client_options_for(url: object) -> dict[str, Any]:
    overrides = current.get()
    return overrides.project_client if overrides and url == overrides.url else {}
