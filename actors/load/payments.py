"""A table of payments beside the jobs. It has no unique key, so that a second payment shows."""

import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

_POSTGRES_CONNECTIONS = 4


class Payments:
    """`schema` is None on SQLite. Any thread may use this."""

    def __init__(self, url: str, schema: str | None) -> None:
        self._url = url
        self._schema = schema
        self._table = f"{schema}.payments" if schema else "payments"
        self._turns = threading.Semaphore(_POSTGRES_CONNECTIONS if schema else 1)
        self._idle: list[Any] = []
        self._idle_lock = threading.Lock()

    def create(self) -> None:
        with closing(self._connect()) as connection:
            connection.execute(f"CREATE TABLE {self._table} (job_id bigint NOT NULL)")
            connection.commit()

    def count_by_job(self) -> Counter[int]:
        with closing(self._connect()) as connection:
            return Counter(job for (job,) in connection.execute(f"SELECT * FROM {self._table}"))

    @contextmanager
    def paying(self, job_id: int) -> Iterator[Any]:
        """A connection whose transaction holds the payment. It commits unless the block raises."""
        with self._turns:
            with self._idle_lock:
                connection = self._idle.pop() if self._idle else None
            connection = connection or self._connect()
            try:
                connection.execute(f"INSERT INTO {self._table} VALUES ({job_id:d})")
                yield connection
                connection.commit()
            except BaseException:
                connection.close()  # It may be broken, and closing rolls back too.
                raise
            self._idle.append(connection)

    def _connect(self) -> Any:
        if self._schema is None:
            return sqlite3.connect(self._url, timeout=60, check_same_thread=False)
        import psycopg  # An optional dependency, which opening the client has proved present.

        return psycopg.connect(self._url, connect_timeout=10)
