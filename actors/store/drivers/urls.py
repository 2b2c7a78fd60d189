"""From a URL to an open driver."""

import itertools
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

from actors.model import overrides, validation
from actors.model.errors import ConfigError
from actors.store.drivers.address import Address
from actors.store.drivers.bridge import open_bridge
from actors.store.drivers.driver import Driver
from actors.store.drivers.forking import notice_fork
from actors.store.drivers.libpq import POSTGRES_URL, for_libpq

_FORMS = "give a path, sqlite:///path or postgresql://user@host/database"
_NOT_A_URL = f"that is not a database URL; {_FORMS}"
_NO_SCHEME = "the database URL lacks its scheme; begin it with postgresql://"
_BAD_URL = (
    "the PostgreSQL URL cannot be read; check its port and options, "
    "and percent-encode any of @ / % in its password"
)
_BAD_KEYWORDS = (
    "the PostgreSQL connection string cannot be read; "
    "write it as host=db dbname=app, and quote any value that has a space"
)
_UNSET = "the database looks like a variable that is not set, or was not expanded"

_KEYWORD_STRING = re.compile(
    r"\s*(\w+ *=.*\s)?"
    r"(host|hostaddr|port|dbname|user|password|passfile|service|sslmode|application_name) *=",
    re.DOTALL,  # A quoted value may have several lines.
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


def _read_as_libpq(text: str) -> dict[str, str]:
    """No error here may quote the text, or libpq's complaint: any piece may be of the password."""
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    is_url = POSTGRES_URL.match(text)
    complaint = _BAD_URL if is_url else _BAD_KEYWORDS
    authority, _, rest = text.partition("://")[2].partition("/") if is_url else ("", "", "")
    # A bare @ or / in a password makes libpq take the rest of it for the host or the database.
    if authority.count("@") > 1 or "@" in rest.partition("?")[0]:
        raise ConfigError(complaint)
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (Error, UnicodeError) as error:
        unknown = re.match(r'invalid URI query parameter: ("\w+")', str(error))
        if unknown and "@" not in rest and "password=" not in text:
            complaint = f"the PostgreSQL URL has an unknown option {unknown[1]}"
        raise ConfigError(complaint) from None
    if not re.fullmatch(r"[\d, ]*", given.get("port", "")):
        raise ConfigError(complaint)
    return given


def _postgres_location(text: str) -> str:
    """A URL that names the database, without the password."""
    given = _read_as_libpq(text)
    hosts = (given.get("host") or given.get("hostaddr") or "").split(",")
    ports = given.get("port", "").split(",")
    servers = [
        (f"[{host}]" if ":" in host else quote(host, safe="")) + (f":{port}" if port else "")
        for host, port in zip(hosts, itertools.cycle(ports))
    ]
    user = f"{given['user']}@" if "user" in given else ""
    return f"postgresql://{user}{','.join(servers)}/{given.get('dbname', '')}"


def sqlite_path(url: str | os.PathLike[str]) -> str | None:
    """The file that `open_client(url)` would open, or None if `url` names a PostgreSQL database.

    Errors quote paths, so text that may be a mangled URL raises `ConfigError`, and is not quoted.
    """
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"the database is given as {type(url).__name__}; {_FORMS}")
    if POSTGRES_URL.match(os.fspath(url)) or _KEYWORD_STRING.match(os.fspath(url)):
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
    path = sqlite_path(url)
    schema = check_schema(schema) or Address.of(os.fspath(url)).schema
    if path is not None:
        return path
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise ConfigError(
            'PostgreSQL needs psycopg: run pip install ".[postgres]" in a clone of '
            'trio-actors, or pip install "psycopg[binary]"'
        ) from None
    return _postgres_location(for_libpq(os.fspath(url))) + (f", schema {schema}" if schema else "")


@asynccontextmanager
async def open_driver(
    url: str | os.PathLike[str], schema: str | None, *, create: bool
) -> AsyncIterator[Driver]:
    notice_fork()  # Later, that would take this driver's connections for the parent's.
    path = sqlite_path(url)
    address = Address.of(os.fspath(url))
    schema = check_schema(overrides.schema_for(address, schema)) or address.schema
    location = location_of(url, schema)
    if path is None:
        from actors.store.drivers.postgres.driver import open_postgres

        async with open_postgres(for_libpq(address), address.keywords, location, schema) as server:
            yield server
    else:
        from actors.store.drivers.sqlite.driver import open_sqlite

        async with open_bridge() as bridge, open_sqlite(bridge, path, create=create) as file:
            yield file
