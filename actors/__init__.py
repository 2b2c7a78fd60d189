"""A durable job runtime for trio, on SQLite or PostgreSQL."""

import importlib
from typing import TYPE_CHECKING

from actors import backoff
from actors.client import Client, Events, Job, enqueue_on, open_client
from actors.model.causes import ErrorGroup
from actors.model.errors import (
    ActorsError,
    ConfigError,
    CopyRefused,
    DuplicateJob,
    JobCancelled,
    JobFailed,
    JobLost,
    JobNotFound,
    PayloadError,
    QueueFull,
    StoreError,
    StreamTruncated,
    Suspended,
    UpgradeBlocked,
)
from actors.model.limit import Limit
from actors.model.limiter import HoldReason
from actors.model.logs import LogLine
from actors.model.periods import Period
from actors.model.policy import Breaker, QueuePolicy, Retention, Retry, TaskPolicy
from actors.model.pressure import PressureSource
from actors.model.rates import Rate
from actors.model.records import (
    ErrorInfo,
    Event,
    EventKind,
    JobInfo,
    Progress,
    SignalInfo,
    StepDetails,
    StepInfo,
)
from actors.model.recycle import Recycle
from actors.model.schedules import ScheduleInfo
from actors.model.snapshot import (
    ActiveJob,
    ActorInfo,
    Hold,
    LaneCounts,
    LimitInfo,
    LimitValues,
    OldTransaction,
    Percentiles,
    Snapshot,
    WorkerInfo,
)
from actors.model.states import State
from actors.model.step_policy import Step
from actors.model.steps import StepKind
from actors.model.streams import StreamItem
from actors.model.validation import MAX_PAYLOAD_BYTES, printable
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.urls import sqlite_path
from actors.tasks.batch_task import BatchTask, batch_task
from actors.tasks.decorator import task
from actors.tasks.schedule import Schedule
from actors.tasks.steering import GiveUp, Restart, RetryAfter, Snooze
from actors.tasks.task import Call, Task
from actors.worker.handlers.children import Child, Children
from actors.worker.handlers.context import BatchedJob, JobContext, Middleware, current_job
from actors.worker.handlers.logs import JobLogFilter
from actors.worker.settings import WorkerOptions

__all__ = [
    "MAX_PAYLOAD_BYTES",
    "ActiveJob",
    "ActorInfo",
    "ActorsError",
    "BatchTask",
    "BatchedJob",
    "Batcher",
    "Breaker",
    "Call",
    "Child",
    "Children",
    "Client",
    "ConfigError",
    "CopyRefused",
    "DuplicateJob",
    "ErrorGroup",
    "ErrorInfo",
    "Event",
    "EventKind",
    "Events",
    "GiveUp",
    "Hold",
    "HoldReason",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobFailed",
    "JobInfo",
    "JobLogFilter",
    "JobLost",
    "JobNotFound",
    "LaneCounts",
    "Limit",
    "LimitInfo",
    "LimitValues",
    "LogLine",
    "Middleware",
    "OldTransaction",
    "PayloadError",
    "Percentiles",
    "Period",
    "PressureSource",
    "Progress",
    "QueueFull",
    "QueuePolicy",
    "Rate",
    "Recycle",
    "Restart",
    "Retention",
    "Retry",
    "RetryAfter",
    "Schedule",
    "ScheduleInfo",
    "SignalInfo",
    "Snapshot",
    "Snooze",
    "State",
    "Step",
    "StepDetails",
    "StepInfo",
    "StepKind",
    "StoreError",
    "StreamItem",
    "StreamTruncated",
    "Suspended",
    "Task",
    "TaskPolicy",
    "UpgradeBlocked",
    "Worker",
    "WorkerInfo",
    "WorkerOptions",
    "backoff",
    "batch_task",
    "copy_database",
    "current_job",
    "enqueue_on",
    "open_batcher",
    "open_client",
    "open_worker",
    "printable",
    "serve_worker",
    "sqlite_path",
    "task",
    "undo_copy",
    "unwrapped_nursery",
]

if TYPE_CHECKING:
    # Not in __all__, since loading it patches asyncio.
    import trio_asyncio as trio_asyncio

    from actors import aio as aio
    from actors import blocking as blocking
    from actors.client.copying import copy_database, undo_copy
    from actors.integrations.batcher import Batcher, open_batcher

    # Not in __all__, since it needs an extra.
    from actors.integrations.export import export_events as export_events
    from actors.worker.worker import Worker, open_worker, serve_worker
else:
    # Not every program needs these. One that only enqueues starts sooner without them.
    _LAZY = {
        **dict.fromkeys(["Worker", "open_worker", "serve_worker"], "actors.worker.worker"),
        **dict.fromkeys(["copy_database", "undo_copy"], "actors.client.copying"),
        "Batcher": "actors.integrations.batcher",
        "open_batcher": "actors.integrations.batcher",
        "export_events": "actors.integrations.export",
    }

    def __getattr__(name):
        if name in ("aio", "blocking", "dashboard", "load", "testing", "web"):
            return importlib.import_module(f"actors.{name}")
        if name == "trio_asyncio":
            from actors.store.drivers.asyncio_loop import import_trio_asyncio

            return import_trio_asyncio()
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name]), name)
        raise AttributeError(f"module 'actors' has no attribute {name!r}")
