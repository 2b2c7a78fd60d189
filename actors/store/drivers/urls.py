"""From a URL to an open driver."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from actors import overrides
from actors.model import validation
from actors.model.errors import ConfigError
from actors.store.drivers.bridge import open_bridge
from actors.store.drivers.driver import Driver

_FORMS = "give a path, sqlite:///path or postgresql://user@host/database"
_NOT_A_URL = f"that is not a database URL; {_FORMS}"
_NO_SCHEME = "the database URL lacks its scheme; begin it with postgresql://"
_UNSET = "the database looks like a variable that is not set, or was not expanded"

# With the name of a driver, as SQLAlchemy writes it.
_POSTGRES_URL = re.compile(r"postgres(?:ql)?(\+\w+)?://")
_KEYWORD_STRING = re.compile(
    r"\s*(host|hostaddr|port|dbname|user|password|passfile|service|sslmode|application_name) *="
)

# Taken for a path, a mistyped URL would give each machine a queue of its own, with no error.
_NEVER_A_PATH = [
    (
        r"^['\"`\u2018\u201c]",
        "the database begins with a quotation mark; remove the quotes, "
        "which an environment file may keep as part of the value",
    ),
    # postgresql:/host, jobs.db?mode=ro, a whole line of an environment file
    (r"://|%3A%2F|\b(password|dbname) *=|^(postgres(ql)?|sqlite|file):|\?\w+=", _NOT_A_URL),
    (r"^(//)?[^/]*:.*@", _NO_SCHEME),
    (r"^[\s\ufeff\u200b]|\s$|[\r\n]", "the database has a stray space or line break; remove it"),
    (r"^\$|\$[{(]|\{\{", _UNSET),
]
_PLAINLY_A_PATH = r"sqlite:///|/(?!/)|[.~]+[/\\]|[A-Za-z]:[/\\]|\\\\"
_UNLIKELY_A_PATH = [
    # None, %DATABASE_URL%, <your database>, {url}, DATABASE_URL
    (r"^(none|null|nil|undefined|%\w+%.*|<.*>|\{.*\}|\w+_(url|uri|dsn)|actors_db)$", _UNSET),
    # host=db port=5432, Server=db;Database=jobs, ACTORS_DB=jobs.db
    (r"^[\w -]+=", f"the database is given as name=value; {_FORMS}"),
    # db:5432/jobs, app@db/jobs, //db/jobs, 10.0.0.7/jobs, localhost
    (r"^[^/]*:\d+($|[/,])|^[^/]*@|^//|^(localhost|\d+(\.\d+){3})($|/)", _NO_SCHEME),
    # Any other scheme, or one with a slip in its punctuation; a command line
    (r"^[^/]*:|^(postgres(ql)?|sqlite3?)(\+\w+)?($|;|//)|^(psql|sqlite3) |^-", _NOT_A_URL),
]


def check_schema(schema: str | None) -> str | None:
    return None if schema is None else validation.name("schema", schema, 63)


def _for_libpq(url: str) -> str:
    if not (scheme := _POSTGRES_URL.match(url)):
        return url
    url = f"postgresql://{url[scheme.end() :]}"
    # That is asyncpg's name for the option.
    return re.sub(r"(?<=[?&])ssl=", "sslmode=", url) if scheme[1] == "+asyncpg" else url


def _keyword_location(text: str) -> str:
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    try:
        given = conninfo_to_dict(text)
    except Error:
        raise ConfigError(
            "the PostgreSQL connection string cannot be read; "
            "write it as host=db dbname=app, and quote any value that has a space"
        ) from None
    user = f"{given['user']}@" if "user" in given else ""
    port = f":{given['port']}" if "port" in given else ""
    host = given.get("host") or given.get("hostaddr") or ""
    return f"postgresql://{user}{host}{port}/{given.get('dbname', '')}"


def _postgres_location(url: str) -> str:
    """The URL without its password. No error here may quote the URL."""
    if not _POSTGRES_URL.match(url):
        return _keyword_location(url)
    try:
        parts = urlsplit(url)
        hosts = parts.netloc.rpartition("@")[2]
        valid = "@" not in parts.path + parts.fragment and parts.netloc.count("@") < 2
        valid = valid and all(urlsplit(f"//{host}").port != 0 for host in hosts.split(","))
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            "the PostgreSQL URL cannot be read; check its port, "
            "and percent-encode any of @ / ? # [ ] in its password"
        )
    user = f"{parts.username}@" if parts.username else ""
    return f"postgresql://{user}{hosts}{parts.path}"


def sqlite_path(url: str | os.PathLike[str]) -> str | None:
    """The file that `open_client(url)` would open, or None if `url` names a PostgreSQL database.

    Errors quote paths, so text that may be a mangled URL raises `ConfigError`, and is not quoted.
    """
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"the database is given as {type(url).__name__}; {_FORMS}")
    if _POSTGRES_URL.match(os.fspath(url)) or _KEYWORD_STRING.match(os.fspath(url)):
        return None
    path = os.fspath(url).removeprefix("sqlite:///")
    if path in ("", ":memory:"):
        raise ConfigError(f"{_FORMS}; for a store in memory, use actors.testing.open_test_client")
    if scheme := re.match(r"([\w+.-]+)://", path):
        raise ConfigError(f"a URL that begins {scheme[0]} is not supported; {_FORMS}")
    for pattern, complaint in _NEVER_A_PATH:
        if re.search(pattern, path, re.IGNORECASE):
            raise ConfigError(complaint)
    if not re.match(_PLAINLY_A_PATH, os.fspath(url)):
        for pattern, complaint in _UNLIKELY_A_PATH:
            if re.search(pattern, path, re.IGNORECASE):
                raise ConfigError(f"{complaint}. If it is a file, give its absolute path")
    return path


def location_of(url: str | os.PathLike[str], schema: str | None) -> str:
    """Where the database is, with no password. This checks the URL, and connects to nothing."""
    path, schema = sqlite_path(url), check_schema(schema)
    if path is not None:
        return path
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise ConfigError(
            'PostgreSQL needs psycopg: run pip install ".[postgres]" in a clone of '
            'trio-actors, or pip install "psycopg[binary]"'
        ) from None
    return _postgres_location(_for_libpq(os.fspath(url))) + (f", schema {schema}" if schema else "")


@asynccontextmanager
async def open_driver(
    url: str | os.PathLike[str], schema: str | None, *, create: bool
) -> AsyncIterator[Driver]:
    path = sqlite_path(url)
    schema = overrides.schema_for(os.fspath(url), schema)
    location = location_of(url, schema)
    if path is None:
        from actors.store.drivers.postgres.driver import open_postgres

        text = _for_libpq(os.fspath(url))
        async with open_postgres(text, location, schema) as server:
            yield server
    else:
        from actors.store.drivers.sqlite.driver import open_sqlite

        async with open_bridge() as bridge, open_sqlite(bridge, path, create=create) as file:
            yield file
