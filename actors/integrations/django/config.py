"""The project's `ACTORS` setting, and the database that it names."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import cattrs
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.module_loading import import_string

import actors
from actors.client.on_connection import Address
from actors.client.options import Headers

# What each key of the setting must be, and an example of it.
_KEYS: dict[str, tuple[Any, str]] = {
    "DATABASE": (str, '"default"'),
    "SCHEMA": (str | None, '"jobs"'),
    "CONVERTER": (str | None, '"shop.types.converter"'),
    "HEADERS": (str | Callable | None, '"shop.tracing.headers"'),
    "SCHEDULES": (str | list | tuple, '"shop.schedules.SCHEDULES"'),
    "WORKER": (Mapping, '{"concurrency": 10}'),
    "TASK_OPTIONS": (Mapping, '{"shop.tasks.send": {"timeout": 60}}'),
}
# Django gives these to psycopg, but they are not for libpq.
_NOT_FOR_LIBPQ = ("prepare_threshold", "autocommit", "client_encoding")


@dataclass(frozen=True)
class Config:
    alias: str
    schema: str | None
    converter_path: str | None
    given_headers: str | Headers | None
    given_schedules: str | Sequence[actors.Schedule]
    worker_options: Mapping[str, Any]
    task_options: Mapping[str, Mapping[str, Any]]

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.alias]

    @property
    def converter(self) -> cattrs.Converter | None:
        converter: cattrs.Converter | None = _imported("CONVERTER", self.converter_path or None)
        return converter

    @property
    def headers(self) -> Headers | None:
        headers: Headers | None = _imported("HEADERS", self.given_headers)
        return headers

    @property
    def schedules(self) -> list[actors.Schedule]:
        given = _imported("SCHEDULES", self.given_schedules)
        if not isinstance(given, list | tuple) or not all(
            isinstance(each, actors.Schedule) for each in given
        ):
            raise actors.ConfigError(
                'ACTORS["SCHEDULES"] must be the dotted path of a list of actors.Schedule(...), '
                f"as in {_KEYS['SCHEDULES'][1]}"
            )
        return [each._defaulting_to(time_zone()) for each in given]


def time_zone() -> str:
    return settings.TIME_ZONE or "UTC"


def _imported(key: str, given: Any) -> Any:
    """The settings cannot import what needs the project's models, and so name it."""
    try:
        return import_string(given) if isinstance(given, str) else given
    except ImportError as error:
        raise actors.ConfigError(f'ACTORS["{key}"] cannot be imported: {error}') from error


def read_config() -> Config:
    """Read at each use, since tests change settings."""
    given = getattr(settings, "ACTORS", {})
    if not isinstance(given, Mapping):
        raise actors.ConfigError('ACTORS must be a dict, as in ACTORS = {"DATABASE": "default"}')
    for key, value in given.items():
        if key not in _KEYS:
            raise actors.ConfigError(f"ACTORS has no key {key!r}; it takes {', '.join(_KEYS)}")
        kind, example = _KEYS[key]
        if not isinstance(value, kind):
            raise actors.ConfigError(f'ACTORS["{key}"] is not valid; write it as {example}')
    if not all(isinstance(each, Mapping) for each in given.get("TASK_OPTIONS", {}).values()):
        example = _KEYS["TASK_OPTIONS"][1]
        raise actors.ConfigError(f'ACTORS["TASK_OPTIONS"] is not valid; write it as {example}')
    if (alias := given.get("DATABASE", DEFAULT_DB_ALIAS)) not in connections:
        raise actors.ConfigError(
            f'ACTORS["DATABASE"] must be a key of DATABASES: one of {", ".join(connections)}'
        )
    return Config(
        alias,
        given.get("SCHEMA"),
        given.get("CONVERTER"),
        given.get("HEADERS"),
        given.get("SCHEDULES", ()),
        given.get("WORKER", {}),
        given.get("TASK_OPTIONS", {}),
    )


def database_url() -> str:
    """What `open_client` takes for the project's database. In a test, that is the test database.

    It also tells a client the settings' schema, and where to get each new password.
    """
    connection = read_config().connection
    if connection.vendor == "postgresql":
        return _postgres_address(connection, read_config().schema)
    if connection.vendor != "sqlite":
        raise actors.ConfigError(
            f"jobs are kept in SQLite or PostgreSQL, not {connection.display_name}; "
            'add such a database to DATABASES, and name it in ACTORS["DATABASE"]'
        )
    if connection.is_in_memory_db():  # type: ignore[attr-defined]
        raise actors.ConfigError(
            "the database is in memory, where no client or worker can reach it; "
            'for tests, add "TEST": {"NAME": "test.db"} to its entry in DATABASES'
        )
    name = os.fspath(connection.settings_dict["NAME"])
    return os.path.abspath(unquote(urlsplit(name).path) if name.startswith("file:") else name)


def _postgres_address(connection: BaseDatabaseWrapper, schema: str | None) -> Address:
    """Keywords rather than a URL, since they can say all that Django's settings can."""
    given = {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        if isinstance(value, str | int | os.PathLike) and name not in _NOT_FOR_LIBPQ
    }
    options = given.get("options") or os.environ.get("PGOPTIONS", "")
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        given["options"] = options = _with_setting(options, "role", role)
    if schema:  # For another program, which gets only the text. A pooler would refuse it.
        given["options"] = _with_setting(options, "search_path", _quoted(schema))
    escaped = (value.replace("\\", "\\\\").replace("'", "\\'") for value in given.values())
    text = " ".join(f"{name}='{value}'" for name, value in zip(given, escaped, strict=True))
    fixed = {"options": options} if schema else {}
    return Address(text, schema, functools.partial(_current_login, connection.alias, fixed))


def _current_login(alias: str, fixed: dict[str, str]) -> dict[str, str]:
    """A backend for IAM or a vault makes a new password each time that it is asked."""
    given = connections[alias].get_connection_params()
    return fixed | {name: str(given[name]) for name in ("user", "password") if given.get(name)}


def _with_setting(options: str, name: str, value: str) -> str:
    return f"{options} -c {name}=" + value.replace("\\", "\\\\").replace(" ", "\\ ")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
