"""Calls from JSON text: one object of arguments, or a JSON Lines file."""

import io
import json
from collections.abc import Mapping
from datetime import datetime
from types import ModuleType
from typing import Any

import cattrs

import actors
from actors.cli.exits import Failure, note
from actors.cli.modules import AnyTask, tasks_in
from actors.ops.parsing import duration, parse_json
from actors.spelling import suggest

_MOST_ERRORS_SHOWN = 20
# Options that JSON has no type for, and so may hold as text.
_FROM_TEXT = {
    "delay": duration,
    "max_delay": duration,
    "unique_for": duration,
    "timeout": duration,
    "expires_in": duration,
    "run_at": datetime.fromisoformat,
}
_NEVER_NULL = {
    "queue",
    "priority",
    "fail_fast",
    "on_duplicate",
    "depends_on",
    "tags",
    "headers",
    "cost",
}


class CallReader:
    """Reads arguments for the task `name`, or with no name, entries that each name a task."""

    def __init__(
        self,
        module: ModuleType,
        name: str,
        defaults: Mapping[str, Any],
        converter: cattrs.Converter | None,
    ) -> None:
        self._converter = converter
        by_attribute = tasks_in(module)
        self._tasks = {task.name: task for task in by_attribute.values()} | by_attribute
        self._defaults = defaults
        self._names = list(by_attribute)
        self._only = self._find(name) if name else None

    def read(self, text: str) -> actors.Call[Any]:
        """Raises ValueError, which the package's own errors about input also are."""
        data = parse_json(text)
        if self._only:
            return self._bind(self._only, data, {})
        if not isinstance(data, dict) or not isinstance(name := data.pop("task", None), str):
            raise ValueError('expected {"task": "name", "arguments": {...}}; or give MODULE:TASK')
        return self._bind(self._find(name), data.pop("arguments", {}), data)

    def read_lines(self, content: bytes, source: str) -> dict[int, actors.Call[Any]]:
        """The calls by line number. Every bad line is counted before any call is used."""
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError as error:
            number = error.object.count(b"\n", 0, error.start) + 1
            raise Failure(f"{source}, line {number}: not UTF-8; save the file as UTF-8") from None
        if text.lstrip().startswith("["):
            raise Failure(f"{source} is a JSON array; put one object on each line: jq -c '.[]'")
        calls, bad = {}, 0
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if not line.isspace():
                try:
                    calls[number] = self.read(line.rstrip("\n"))
                except ValueError as error:
                    bad += 1
                    if bad <= _MOST_ERRORS_SHOWN:
                        note(f"{source}, line {number}: {error}")
        if bad:
            raise Failure(f"bad lines: {bad:,} of {bad + len(calls):,}; nothing was enqueued")
        return calls

    def _find(self, name: str) -> AnyTask:
        if name not in self._tasks:
            raise actors.ConfigError(f"no task {name[:255]!r}{suggest(name[:255], self._names)}")
        return self._tasks[name]

    def _bind(self, task: AnyTask, arguments: Any, own: dict[str, Any]) -> actors.Call[Any]:
        options = dict(self._defaults)
        # A table's empty cells are written as null. Only some options have a meaning for that.
        own = {x: value for x, value in own.items() if value is not None or x not in _NEVER_NULL}
        if "delay" in own or "run_at" in own:  # A line's start time replaces either flag.
            options |= {"delay": None, "run_at": None}
        for option, value in own.items():
            textual = isinstance(value, str) and option in _FROM_TEXT
            try:
                options[option] = _FROM_TEXT[option](value) if textual else _whole(value)
            except ValueError as error:
                raise ValueError(f"{option}: {error}") from None
        # The client checks these as well, but cannot name the line.
        if task.needs_key and not options.get("key"):
            raise ValueError(f'task {task.name!r} has limits per key; give --key, or a "key"')
        if options.get("on_duplicate") == "replace" and options.get("unique_key") is None:
            raise ValueError("replacing a duplicate needs a unique key")
        if options.get("unique_for") is not None and options.get("unique_key") is None:
            raise ValueError("staying unique for a time needs a unique key")
        if options.get("max_delay") is not None and options.get("on_duplicate") != "replace":
            raise ValueError(
                "a max delay is for replacing a duplicate; give --on-duplicate replace"
            )
        call = task.bind_json(arguments, self._converter)
        return call.options(**options) if options else call


def _whole(option: Any) -> Any:
    """pandas writes 5 as 5.0, in a column that has gaps."""
    if isinstance(option, list):
        return list(map(_whole_number, option))
    if isinstance(option, dict):
        return {name: _whole_number(each) for name, each in option.items()}
    return _whole_number(option)


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
