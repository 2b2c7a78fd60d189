"""Making a connection to PostgreSQL: logging in, and setting its session up."""

import functools
import os
import re
import time
from collections.abc import Callable, Mapping

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from actors.model.errors import ConfigError, StoreAway, StoreError, StoreLost
from actors.store.drivers.address import Keywords
from actors.store.drivers.forking import keep_from_children
from actors.store.drivers.postgres import sessions
from actors.store.drivers.postgres.errors import explain
from actors.store.drivers.postgres.pipeline import ERRORS, Pipeline
from actors.store.sql.dialects import Postgres, channel_of

_CONNECT_SECONDS = 10
_FIRST_LIBPQ_WITH_PIPELINES = 14
# While a password is being changed, the server and its source may disagree for a moment.
_REFUSED_FOR_GOOD_SECONDS = 10.0
# libpq gives no SQLSTATE for a connection that was never made.
_REFUSED = re.compile("authentication failed|no password supplied")


class Connector:
    """Any thread may use it."""

    def __init__(self, conninfo: str, keywords: Keywords, location: str, dialect: Postgres) -> None:
        if (version := psycopg.pq.version() // 10000) < _FIRST_LIBPQ_WITH_PIPELINES:
            raise ConfigError(
                f"{location}: psycopg has loaded libpq {version}, which has no pipeline mode; "
                f'install libpq {_FIRST_LIBPQ_WITH_PIPELINES} or later, or "psycopg[binary]"'
            )
        try:
            given = conninfo_to_dict(conninfo).get("connect_timeout")
            seconds = int(float(given or os.environ.get("PGCONNECT_TIMEOUT") or 0))
        except (ValueError, OverflowError):
            raise ConfigError(f"{location}: connect_timeout must be a number of seconds") from None
        self.location = location
        self.dialect = dialect
        self.channel = ""
        """Where wakeups are announced. Known once any connection has been made."""
        self._conninfo = conninfo
        self._keywords = keywords
        self._latest_keywords: Mapping[str, str] = {}
        self._seconds = seconds if seconds > 0 else _CONNECT_SECONDS
        self._proxy_is_pooler: bool | None = None
        self._refused_since: float | None = None

    def for_another_process(self, *, afresh: bool) -> Callable[[], "Connector"]:
        """It can be pickled, so in place of a function it has the latest password, or a new one."""
        keywords = dict(self._ask_for_keywords() if afresh else self._latest_keywords).copy
        return functools.partial(
            _make, str(self._conninfo), keywords, self.location, self.dialect.schema
        )

    def connect(self) -> Pipeline:
        """This blocks."""
        pipeline = self._log_in()
        try:
            # Only a proxy reports another process id at login than the server has.
            if (pid := self._greet(pipeline, pipeline.backend_pid)) == pipeline.backend_pid:
                pipeline.pooled = False
            elif not self._is_behind_pooler(pipeline, pid):
                self._greet(pipeline, pid)
                pipeline.pooled = False
        except ERRORS as error:
            pipeline.close()
            raise explain(error, self.location) from None
        return pipeline

    def _greet(self, pipeline: Pipeline, expected_pid: int) -> int:
        parameters = {"pid": expected_pid, "schema": self.dialect.schema}
        pipeline.send([self.dialect.translate((sessions.GREET, parameters))])
        [[(pid, schema, *_)]] = pipeline.receive_blocking(self._seconds)
        self.channel = channel_of(schema)
        return int(pid)

    def _is_behind_pooler(self, pipeline: Pipeline, pid: int) -> bool:
        if self._proxy_is_pooler is None:
            try:
                other = self._log_in()
            except StoreError:
                return True  # That is safe either way, and the next connection asks again.
            try:
                self._proxy_is_pooler = not sessions.has_its_own(pipeline, pid, other)
            finally:
                other.close()
        return self._proxy_is_pooler

    def _log_in(self) -> Pipeline:
        keywords = self._latest_keywords = self._ask_for_keywords()
        try:
            connection = psycopg.connect(
                make_conninfo(self._conninfo, **keywords),
                autocommit=True,
                client_encoding="utf8",
                connect_timeout=max(2, round(self._seconds)),
            )
        except psycopg.errors.ConnectionTimeout:
            raise explain(TimeoutError(), self.location) from None
        except (psycopg.Error, OSError, UnicodeError) as error:
            raise self._explain_failure(error) from None
        self._refused_since = None
        keep_from_children(connection)
        return Pipeline(connection)

    def _ask_for_keywords(self) -> Mapping[str, str]:
        try:
            keywords = self._keywords()
        except Exception as error:  # A service that gives out tokens has outages too.
            raise StoreAway(
                f"{self.location}: getting the password raised {type(error).__name__}: {error}"
            ) from error
        if not isinstance(password := keywords.get("password", ""), str):
            raise StoreError(
                f"{self.location}: the password function must return a str, "
                f"not {type(password).__name__}"
            )
        return keywords

    def _explain_failure(self, error: Exception) -> StoreError:
        """A refused password is no outage. In the end it stops a worker, which needs a new one."""
        explained = explain(error, self.location)
        if not _REFUSED.search(str(explained)):
            return explained
        since = self._refused_since = self._refused_since or time.monotonic()
        is_for_good = time.monotonic() - since >= _REFUSED_FOR_GOOD_SECONDS
        return (StoreLost if is_for_good else StoreError)(str(explained))


def _make(conninfo: str, keywords: Keywords, location: str, schema: str | None) -> Connector:
    return Connector(conninfo, keywords, location, Postgres(schema))
