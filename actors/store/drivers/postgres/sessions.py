"""The settings that our statements need, and whether a connection has a session to keep them in.

Behind a pooler such as PgBouncer, each transaction may meet another session, which others use too.
Other proxies, such as Neon's, give each connection a session of its own.
"""

import secrets
import time

from actors.store.drivers.postgres.pipeline import Pipeline, Statement, StatementFailed
from actors.store.sql.dialects import TABLES_SCHEMA

_PROOF_SECONDS = 2.0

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
GREET = f"""
    SELECT pg_backend_pid(), CAST({TABLES_SCHEMA} AS text),
        {_set_all(_SETTINGS | _KEEPALIVES, "pg_backend_pid() <> :pid")}"""
"""Gives the session's process id and the tables' schema. If the id is `pid`, the settings stay."""


def has_its_own(pipeline: Pipeline, pid: int, other: Pipeline) -> bool:
    """Whether it keeps the session of `pid` between transactions. `other` has the same proxy.

    Nearly every pooler shows itself by the process ids. The proof is a notification that arrives
    between two transactions, when a pooler would have taken the session away.
    """

    def ask(connection: Pipeline, statement: str) -> object:
        connection.send([(statement, ())])
        [rows] = connection.receive_blocking(_PROOF_SECONDS)
        return rows[0][0] if rows else None

    channel, own_pid = f"actors_{secrets.token_hex(8)}", "SELECT pg_backend_pid()"
    try:
        if ask(other, own_pid) == pid or ask(pipeline, own_pid) != pid:
            return False
        ask(pipeline, f"LISTEN {channel}")
        ask(other, f"SELECT CAST(pg_notify('{channel}', '') AS text)")
        is_heard = _hears(pipeline)
        # Some poolers subscribe on a connection's behalf, in a session of their own.
        is_own = ask(pipeline, f"SELECT '{channel}' IN (SELECT pg_listening_channels())")
        ask(pipeline, f"UNLISTEN {channel}")
    except (StatementFailed, TimeoutError):
        return False
    return is_heard and bool(is_own)


def _hears(pipeline: Pipeline) -> bool:
    deadline = time.monotonic() + _PROOF_SECONDS
    while not list(pipeline.take_notifications()):
        if not pipeline.wait_for_notifications_blocking(max(deadline - time.monotonic(), 0)):
            return False
    return True
