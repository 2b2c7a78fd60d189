"""The project's `ACTORS` setting, and the database that it names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import cattrs
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.module_loading import import_string

import actors

# What each key of the setting must be, and an example of it.
_KEYS: dict[str, tuple[Any, str]] = {
    "DATABASE": (str, '"default"'),
    "SCHEMA": (str | None, '"jobs"'),
    "CONVERTER": (str | None, '"shop.types.converter"'),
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
    worker_options: Mapping[str, Any]
    task_options: Mapping[str, Mapping[str, Any]]

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.alias]

    @property
    def converter(self) -> cattrs.Converter | None:
        try:
            return import_string(self.converter_path) if self.converter_path else None
        except ImportError as error:
            raise actors.ConfigError(f'ACTORS["CONVERTER"] cannot be imported: {error}') from error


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
        given.get("WORKER", {}),
        given.get("TASK_OPTIONS", {}),
    )


def database_url() -> str:
    """What `open_client` takes for the project's database. In a test, that is the test database."""
    connection = read_config().connection
    if connection.vendor == "postgresql":
        return _postgres_keywords(connection)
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


def _postgres_keywords(connection: BaseDatabaseWrapper) -> str:
    """Keywords rather than a URL, since they can say all that Django's settings can."""
    given = {
        name: value
        for name, value in connection.get_connection_params().items()
        if isinstance(value, str | int | os.PathLike) and name not in _NOT_FOR_LIBPQ
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        options = given.get("options") or os.environ.get("PGOPTIONS", "")
        given["options"] = f"{options} -c role=" + role.replace("\\", "\\\\").replace(" ", "\\ ")
    quoted = (str(value).replace("\\", "\\\\").replace("'", "\\'") for value in given.values())
    return " ".join(f"{name}='{value}'" for name, value in zip(given, quoted, strict=True))
