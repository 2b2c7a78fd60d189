"""The state of the whole cluster at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from actors.model.limiter import HoldReason
from actors.model.records import Progress
from actors.model.states import State

Counts = Mapping[State, int]


@dataclass(frozen=True)
class LaneCounts:
    """The jobs of one task in one queue."""

    queue: str
    task: str
    counts: Counts
    oldest_pending: datetime | None


@dataclass(frozen=True)
class Hold:
    """Why jobs do not start. A part that is None matches anything."""

    queue: str | None
    task: str | None
    key: str | None
    reason: HoldReason
    until: datetime | None
    detail: str
    limit: str | None = None
    """The name of the `Limit`, if it is one that holds them."""
    job_id: int | None = None
    """For an ordered key, the job whose turn it is."""
    job_state: State | None = None


@dataclass(frozen=True)
class LimitValues:
    rate: str | None
    max_concurrent: int | None


@dataclass(frozen=True)
class LimitInfo:
    """The rate and cap of a named limit, a queue or a task: as a whole, per key, or for one key."""

    limit: str | None
    queue: str | None
    task: str | None
    key: str | None
    per_key: bool
    rate: str | None
    """This and `max_concurrent` are what is in force."""
    max_concurrent: int | None
    declared: LimitValues
    override: LimitValues | None
    in_use: int
    """What the running jobs cost together."""
    rate_used: int | None
    """For a named limit, the costs that started in its latest period."""
    pending: int | None
    """The ready jobs that come under it. They are not counted for one key."""
    hold: Hold | None
    rate_count: float | None = None
    """The rate in force, in numbers: this many in any `rate_period` seconds."""
    rate_period: float | None = None
    tasks: tuple[str, ...] = ()
    """For a named limit, the tasks that share it."""


@dataclass(frozen=True)
class ActorInfo:
    """How full an actor's incoming channel is, and how much it last took at once."""

    fill: int
    capacity: int
    batch: int


@dataclass(frozen=True)
class WorkerInfo:
    """A worker as of its last heartbeat. `succeeded` and `failed` count attempts since it began."""

    id: int
    name: str
    started_at: datetime
    heartbeat_at: datetime
    lease: float
    alive: bool
    concurrency: int
    running: int
    tasks: tuple[str, ...]
    queues: tuple[str, ...] | None
    succeeded: int
    failed: int
    actors: Mapping[str, ActorInfo]
    pressure: Mapping[str, float]
    min_priority: int | None
    draining: bool = False


@dataclass(frozen=True)
class ActiveJob:
    """A running job, or a waiting ancestor of one."""

    id: int
    task: str
    queue: str
    key: str | None
    state: State
    parent_id: int | None
    worker_id: int | None
    attempt: int
    started_at: datetime | None
    progress: Progress | None
    children: int
    children_left: int


@dataclass(frozen=True)
class Percentiles:
    """Seconds, over the latest attempts of the workers that are alive."""

    p50: float
    p99: float


@dataclass(frozen=True)
class OldTransaction:
    """A PostgreSQL session that has long kept vacuum from removing dead rows."""

    pid: int
    application: str | None
    since: datetime | None
    """None if our role may not see that."""
    transactions: int
    """How many have begun since."""


@dataclass(frozen=True)
class Snapshot:
    """Every state is a key of each `Counts`. `running` and `holds` are cut to a readable length."""

    at: datetime
    counts: Counts
    queues: Mapping[str, Counts]
    tasks: Mapping[str, Counts]
    lanes: tuple[LaneCounts, ...]
    holds: tuple[Hold, ...]
    workers: tuple[WorkerInfo, ...]
    running: tuple[ActiveJob, ...]
    waiting: tuple[ActiveJob, ...]
    wait_time: Percentiles | None
    run_time: Percentiles | None
    dead_bytes: int = 0
    """Roughly the space that the dead jobs take, judged from a few of them."""
    old_transaction: OldTransaction | None = None

    @property
    def oldest_pending(self) -> datetime | None:
        """When the longest-waiting job became ready. A scheduled job counts once it is due."""
        return min(
            (each.oldest_pending for each in self.lanes if each.oldest_pending), default=None
        )
