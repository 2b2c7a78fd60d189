"""What `Guard` asks of a system's file locks. `locks_linux.py` has the full answer."""

import sqlite3
from collections.abc import Callable
from pathlib import Path


class Locks:
    """For where there are no descriptor locks: SQLite's own have to do.

    On Windows they are enough, since there a lock belongs to the handle that took it.
    """

    def __init__(self, log: Path) -> None:
        self._log_path = log

    def claimed_by_others(self, claim: int) -> bool:
        """Whether a client uses the database or the index as part of another set of files."""
        return False

    def hold(self, claim: int) -> bool:
        """Mark the files as open. `claim` stands for the set of them. False if they are busy."""
        return True

    def drop_claim(self) -> None:
        """Let new clients use whatever files are now at the path."""

    def begin_write(self, connection: sqlite3.Connection) -> bool:
        """Begin a transaction that excludes other writers until `end_write`. False if busy."""
        connection.execute("BEGIN IMMEDIATE")
        return True

    def end_write(self) -> None:
        """Call this after the commit or the rollback."""

    def watch_snapshot(self) -> Callable[[], bool]:
        """Call this before a read. The result tells, after it, whether what it saw was whole."""
        return lambda: True

    def was_overwritten(self, modified: int) -> bool:
        """Whether something other than SQLite has written to the database file, as `cp` does.

        `modified` is the file's modification time. True is certain, but False is not.
        """
        return False

    def log_size(self) -> int:
        return self._log_path.stat().st_size

    def log_has_its_name(self) -> bool:
        """Whether the log is known to be in place, without a `stat` of its path."""
        return False

    def wait_for_checkpoints(self) -> None:
        """Call this between a checkpoint and `end_write`."""

    def close(self, connection: sqlite3.Connection, *, tidy: bool) -> None:
        """Close the last connection. If `tidy`, SQLite may checkpoint and delete the log."""
        connection.close()
