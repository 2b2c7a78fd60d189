"""What a row of `actors_inbox` asks for, under the same checks as a call in Python."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from actors.model import validation
from actors.model.errors import ConfigError, PayloadError
from actors.model.history import MAX_MESSAGE, Failure
from actors.model.strict_json import parse_json
from actors.model.tags import write_tags
from actors.model.validation import MAX_KEY_BYTES, MAX_NAME_BYTES, MAX_PAYLOAD_BYTES, storable
from actors.model.work import NewJob, Placement
from actors.store.inbox import Order, Row, Text
from actors.store.workflows.signals import Signal
from actors.tasks.codec import Codec
from actors.tasks.plain import check_size
from actors.tasks.prepare import prepare
from actors.tasks.task import AnyTask

NO_TASK = "actors_inbox"
"""Stands for the task of a bad row that names none."""

_OPTIONS = ("key", "unique_key", "queue", "priority", "run_at", "tags")
_MOST_UNREADABLE = 100_000  # Characters of such arguments that a dead job keeps.


class RowReader:
    def __init__(self, tasks: Mapping[str, AnyTask], codec: Codec) -> None:
        self.task_names = list(tasks)
        self._tasks = tasks
        self._codec = codec

    def read(self, row: Row) -> Order:
        try:
            if row.signal or row.job_id not in (None, b""):
                return self._signal(row)
            return Order(row.id, self._job(row))
        except Exception as error:  # A converter's hooks are the user's, and may raise anything.
            return self.refuse(row, error)

    def refuse(self, row: Row, error: Exception) -> Order:
        """A dead job, with as much of the row as makes sense."""
        message = storable(f"row {row.id} of actors_inbox: {error}", MAX_MESSAGE)
        task = self._tasks.get(_lenient(row.task))
        usual = Placement("default", _name_or(row.task, NO_TASK))
        if task:  # Without its order, since a dead job would hold up the others of its key.
            usual = task._placement._replace(ordered=None)
        placement = usual._replace(
            queue=_name_or(row.queue, usual.queue),
            key=_name_or(row.key, "", MAX_KEY_BYTES),
            unique_key=_name_or(row.unique_key, "", MAX_KEY_BYTES) or None,
        )
        with suppress(ValueError):
            placement = placement._replace(tags=write_tags("tags", _read_option("tags", row.tags)))
        job = NewJob(placement, self._arguments_to_keep(row, task))
        return Order(row.id, job, Failure(type(error).__name__, message))

    def _job(self, row: Row) -> NewJob:
        if not row.task:
            raise ConfigError("it has no task; give one, or else a job_id and a signal")
        task = self._tasks[validation.name("task", _text("task", row.task))]
        arguments = _json("arguments", row.arguments) if row.arguments else {}
        if task.bind_foreign:
            call = task.bind_foreign(arguments)
        else:
            args, kwargs = task.parameters.convert(arguments, self._codec.for_foreign_json)
            call = task.bind(*args, **kwargs)
        given = row.key, row.unique_key, row.queue, row.priority, row.run_at, row.tags
        if given.count(None) < len(given):
            pairs = zip(_OPTIONS, given, strict=True)
            call = call.options(**{x: _read_option(x, y) for x, y in pairs if y or y == 0})
        return prepare([call], self._codec)[0]

    def _signal(self, row: Row) -> Order:
        job_id = validation.integer("job_id", row.job_id, 1, validation.MAX_ID)
        name = validation.name("signal", _text("signal", row.signal))
        unique_key = None
        if row.unique_key:
            text = _text("unique_key", row.unique_key)
            unique_key = validation.name("unique_key", text, MAX_KEY_BYTES)
        data = _json("arguments", row.arguments) if row.arguments else None
        value = self._codec.write_untyped(self._codec.read(data, Any, "its value"), "its value")
        if_no_job = self.refuse(row, LookupError(f"there is no job {job_id} to signal {name!r}"))
        return if_no_job._replace(signal=Signal(job_id, name, unique_key, value))

    def _arguments_to_keep(self, row: Row, task: AnyTask | None) -> str:
        """As they were given, if a replay could make sense of them. Else such that none runs."""
        with suppress(ValueError, RecursionError):
            arguments = _json("arguments", row.arguments) if row.arguments else {}
            if task and not (task.bind_foreign or row.signal) and isinstance(arguments, dict):
                check_size(text := json.dumps(arguments), "arguments")
                return text
        text = storable(_lenient(row.arguments), _MOST_UNREADABLE)
        return json.dumps({"inbox row": row.id, "text": text})


def _text(column: str, value: Text) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else value or ""
    except UnicodeDecodeError:
        raise ConfigError(f"{column} is not UTF-8") from None


def _lenient(value: Text) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _name_or(value: Text, default: str, limit: int = MAX_NAME_BYTES) -> str:
    with suppress(ConfigError):
        return validation.name("name", _lenient(value), limit)
    return default


def _json(column: str, value: str | bytes) -> Any:
    if len(value) > MAX_PAYLOAD_BYTES:
        raise PayloadError(f"{column} is past the limit of {MAX_PAYLOAD_BYTES:,} bytes")
    text = _text(column, value)
    try:
        return parse_json(text)
    except ValueError as error:
        raise PayloadError(f"{column}: {error}") from None


def _read_option(column: str, value: Any) -> Any:
    if column == "tags":
        return _json(column, value) if value else []
    if not isinstance(value, str | bytes):
        return value
    return _instant(_text(column, value)) if column == "run_at" else _text(column, value)


def _instant(text: str) -> datetime:
    """A time with no zone is UTC, as SQLite's own functions write it."""
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"[0-9]{9,}(\.[0-9]*)?", text):  # With fewer, 20300131 would be in 1970.
            return datetime.fromtimestamp(float(text), UTC)
        instant = datetime.fromisoformat(text)
        return instant if instant.tzinfo else instant.replace(tzinfo=UTC)
    validation.refuse("run_at", text, "write it as 2030-01-31T09:00:00Z, or in seconds since 1970")
