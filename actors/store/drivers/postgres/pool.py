"""Connecting to PostgreSQL, and keeping idle connections for the next transaction."""

import os
import time

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from actors.model.errors import ConfigError, StoreError
from actors.store.drivers.postgres.errors import explain
from actors.store.drivers.postgres.pipeline import Pipeline, Statement, StatementFailed
from actors.store.sql.dialects import TABLES_SCHEMA, Postgres, channel_of
from actors.support.forking import keep_from_children

ERRORS = (StatementFailed, psycopg.Error, OSError)

_CONNECT_SECONDS = 10
_MOST_IDLE = 10
_FRESH_SECONDS = 0.05  # A connection that was used this lately is not checked first.

_SETTINGS = {
    # A queue's statistics are always stale, and every statement here is written for one index.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_material": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",
    # Under the server's deadlock_timeout, so this is also how a deadlock ends.
    "lock_timeout": "400",
    # Never reached by sending rows to a slow link: statements are bounded in bytes.
    "statement_timeout": "60000",
    # A worker that is frozen inside a transaction must not keep its locks.
    "idle_in_transaction_session_timeout": "10000",
}
# No timeout of the server's covers the wait for the rest of a pipeline. Without these, a machine
# that vanished in the middle of sending one would keep its locks for over two hours.
_KEEPALIVES = {
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "3",
    "tcp_keepalives_count": "4",
}


def _set_all(settings: dict[str, str], only_for_transaction: str) -> str:
    return ", ".join(
        f"set_config('{name}', '{value}', {only_for_transaction})"
        for name, value in settings.items()
    )


SETTINGS_FOR_TRANSACTION: Statement = f"SELECT {_set_all(_SETTINGS, 'true')}", ()
# A pooler makes up the process id that it reports. Its sessions are others' too, so set nothing.
_POOLED = "pg_backend_pid() <> :pid"
_GREET = f"""
    SELECT {_POOLED}, CAST({TABLES_SCHEMA} AS text), {_set_all(_SETTINGS | _KEEPALIVES, _POOLED)}"""


class Pool:
    def __init__(self, conninfo: str, location: str, dialect: Postgres) -> None:
        try:
            given = conninfo_to_dict(conninfo).get("connect_timeout")
            seconds = int(float(given or os.environ.get("PGCONNECT_TIMEOUT") or 0))
        except (ValueError, OverflowError):
            raise ConfigError(f"{location}: connect_timeout must be a number of seconds") from None
        self.channel = ""
        """Where wakeups are announced. Known once any connection has been made."""
        self._conninfo = conninfo
        self._connect_seconds = seconds if seconds > 0 else _CONNECT_SECONDS
        self._location = location
        self._dialect = dialect
        self._idle: list[Pipeline] = []
        self._closed = False
        # Handlers may be using all of trio's default threads.
        self._threads = trio.CapacityLimiter(100)

    def connect_blocking(self) -> Pipeline:
        try:
            connection = psycopg.connect(
                self._conninfo,
                autocommit=True,
                client_encoding="utf8",
                connect_timeout=max(2, round(self._connect_seconds)),
            )
        except psycopg.errors.ConnectionTimeout:
            raise explain(TimeoutError(), self._location) from None
        except (psycopg.Error, OSError, UnicodeError) as error:
            raise explain(error, self._location) from None
        keep_from_children(connection)
        pipeline = Pipeline(connection)
        greeting = _GREET, {"pid": pipeline.backend_pid, "schema": self._dialect.schema}
        try:
            pipeline.send([self._dialect.translate(greeting)])
            [[(pipeline.pooled, schema, *_)]] = pipeline.receive_blocking(self._connect_seconds)
        except ERRORS as error:
            pipeline.close()
            raise explain(error, self._location) from None
        self.channel = channel_of(schema)
        return pipeline

    async def connect(self, timeout: float) -> Pipeline:
        """In a thread, since libpq blocks while it looks a host up."""
        wanted, token = True, trio.lowlevel.current_trio_token()

        def connect() -> Pipeline | StoreError:
            try:
                pipeline = self.connect_blocking()
            except StoreError as error:
                return error
            if not wanted:
                # Getting past a silent host to the next can take longer than any one caller waits.
                try:
                    token.run_sync_soon(self.give_back, pipeline)
                except trio.RunFinishedError:
                    pipeline.close()
            return pipeline

        try:
            with trio.move_on_after(timeout):
                made = await trio.to_thread.run_sync(
                    connect, abandon_on_cancel=True, limiter=self._threads
                )
                if isinstance(made, StoreError):
                    raise made
                return made
        finally:
            wanted = False
        raise explain(TimeoutError(), self._location)

    async def take(self, timeout: float) -> Pipeline:
        while self._idle:
            pipeline = self._idle.pop()
            if time.monotonic() - pipeline.used_at < _FRESH_SECONDS or pipeline.is_alive():
                return pipeline
            pipeline.close()
        return await self.connect(timeout)

    def give_back(self, pipeline: Pipeline) -> None:
        if pipeline.is_reusable and len(self._idle) < _MOST_IDLE and not self._closed:
            self._idle.append(pipeline)
        else:
            pipeline.close()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self.close_idle()
