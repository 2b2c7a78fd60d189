"""What a handler sees of its job."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from json import loads
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import trio

from actors.model import validation
from actors.model.errors import ActorsError, ConfigError
from actors.model.records import Progress, moment
from actors.model.states import Phase
from actors.model.work import Claim
from actors.store.store import Store
from actors.store.wakeups import Wakeup
from actors.tasks.call import Call, list_calls
from actors.tasks.codec import Codec

if TYPE_CHECKING:
    from actors.client import Client

T = TypeVar("T")

current: ContextVar["JobContext"] = ContextVar("actors.current_job")


@dataclass
class WorkerContext:
    """What all the attempts of one worker share."""

    client: "Client"
    store: Store
    codec: Codec
    headers: Callable[[], Mapping[str, str]] | None
    state: Sequence[object]
    token: trio.lowlevel.TrioToken
    reporting: set["JobContext"] = field(default_factory=set)  # With progress not yet stored.
    reported: Wakeup = field(default_factory=Wakeup)


class _SpawnCall(NamedTuple):
    calls: list[Call[Any]]
    optional: bool
    headers: Mapping[str, str]


class JobContext:
    """One attempt of a job. Nothing here blocks, and all of it works in a thread."""

    _progress: Progress | None = None
    _children: Sequence[_SpawnCall] = ()
    _returned = False

    def __init__(self, claim: Claim, surroundings: WorkerContext) -> None:
        self._claim = claim
        self._surroundings = surroundings

    def __repr__(self) -> str:
        return f"<JobContext {self.id} {self.task} attempt {self.attempt}>"

    @property
    def id(self) -> int:
        return self._claim.id

    @property
    def task(self) -> str:
        return self._claim.origin.task

    @property
    def queue(self) -> str:
        return self._claim.origin.queue

    @property
    def key(self) -> str | None:
        return self._claim.origin.key or None

    @property
    def parent_id(self) -> int | None:
        return self._claim.parent_id

    @property
    def attempt(self) -> int:
        """From 1. Each phase counts its own."""
        return self._claim.failures + 1

    @property
    def phase(self) -> str:
        """One of "run", "finalize" and "abort"."""
        return Phase(self._claim.phase).name.lower()

    @property
    def scheduled_for(self) -> datetime:
        """When the job was first due: its schedule's tick, its `run_at`, or its enqueue."""
        return moment(self._claim.scheduled_for)

    @property
    def headers(self) -> dict[str, str]:
        return dict(loads(self._claim.headers or "{}"))

    @property
    def client(self) -> "Client":
        return self._surroundings.client

    def state(self, kind: type[T]) -> T:
        """The one object in the worker's `state` that is an instance of `kind`."""
        found = [each for each in self._surroundings.state if isinstance(each, kind)]
        if len(found) != 1:
            raise ConfigError(
                f"the worker's state holds {len(found)} instances of {kind.__name__}; "
                "pass exactly one in open_worker(..., state=[...])"
            )
        return found[0]

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Call this as often as you like: only the latest is stored, a few times a second."""
        for name, number in (("done", done), ("total", 0 if total is None else total)):
            if not isinstance(number, int | float) or not math.isfinite(number):
                validation.refuse(name, number, "it must be a finite number")
        self._progress = Progress(done, total, validation.storable(str(message), 500))
        around = self._surroundings
        if self not in around.reporting:
            around.reporting.add(self)
            around.token.run_sync_soon(around.reported.ring, idempotent=True)

    def spawn_child(self, call: Call[Any], optional: bool = False) -> None:
        self.spawn_children([call], optional)

    def spawn_children(self, calls: Iterable[Call[Any]], optional: bool = False) -> None:
        """Add children. They are stored when this attempt returns, and not if it fails."""
        if self._claim.phase != Phase.RUN or self._returned:
            raise ConfigError("only the first phase of a job can spawn children, while it runs")
        headers = self._surroundings.headers
        spawned = _SpawnCall(list_calls(calls), optional, headers() if headers else {})
        vars(self).setdefault("_children", []).append(spawned)


def current_job() -> JobContext:
    """The job that the calling code runs for."""
    try:
        return current.get()
    except LookupError:
        raise ActorsError(
            "current_job() works only inside a job; to run one in a test, "
            "use actors.testing.run_job(task.bind(...))"
        ) from None
