"""One transaction on PostgreSQL, cut into round trips. Nothing here waits.

`BEGIN` travels with the first queries and `COMMIT` with the last. So an operation that only
defers its queries takes one trip:

    BEGIN, the time, its queries, the counts, the receipt, COMMIT
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

from actors.store.drivers.driver import Committed, Work
from actors.store.drivers.postgres import receipts
from actors.store.drivers.postgres.pipeline import Pipeline, Statement, StatementFailed
from actors.store.drivers.postgres.receipts import Receipt
from actors.store.drivers.postgres.sessions import SETTINGS_FOR_TRANSACTION
from actors.store.sql.dialects import Postgres
from actors.store.sql.operation import Query
from actors.store.transaction import UNEXPECTED, Deferred, Transaction

COMMIT: Statement = "COMMIT", ()
_BEGIN_WRITE: Statement = "BEGIN ISOLATION LEVEL READ COMMITTED", ()
_BEGIN_READ: Statement = "BEGIN ISOLATION LEVEL REPEATABLE READ", ()
_TIME = "SELECT {now}"


@functools.lru_cache(maxsize=1024)
def _changes_rows(statement: str) -> bool:
    return bool(re.search(r"\b(INSERT INTO|DELETE FROM|UPDATE) actors_", statement))


class Trips:
    def __init__(
        self,
        pipeline: Pipeline,
        dialect: Postgres,
        work: Work,
        *,
        write: bool,
    ) -> None:
        self.tx = Transaction(dialect, None)
        self.tx.defer(_TIME, {"now": None}, self.tx.set_clock)
        # Behind a pooler, our settings end with the transaction.
        self.tx.can_read_past_commit = not pipeline.pooled
        self.group_size = 0
        """The statements in the latest group, with those that were sent ahead."""
        self.is_last = False
        """Whether the latest group ends with the commit."""
        self.receipt: Receipt | None = None
        self._pipeline = pipeline
        self._work = work
        self._operation = work(self.tx)
        self._opening = [_BEGIN_WRITE if write else _BEGIN_READ]
        if pipeline.pooled:
            self._opening.append(SETTINGS_FOR_TRANSACTION)
        self._has_written = False
        self._result: Any = None
        # The latest group is made of opening statements, deferred queries and the yielded step.
        self._deferred_from = 0
        self._deferred: list[Deferred] = []
        self._step: Query | list[Query] | None = None
        self._reply: Any = None

    def next_group(self) -> list[Statement]:
        """All of it that has not been sent ahead."""
        self._deferred, self._deferred_from = [], len(self._opening)
        self.tx.on_send_ahead = self._send_ahead
        try:
            self._step = self._operation.send(self._reply)
            queries = self._step if isinstance(self._step, list) else [self._step]
        except StopIteration as stop:
            self._result, self.is_last, queries = stop.value, True, []
        finally:
            self.tx.on_send_ahead = None  # A cycle would keep payloads until the next collection.
        unsent = self.tx.take_deferred()
        self._has_written = self._has_written or any(
            _changes_rows(text) for text, _ in (*queries, *[each.query for each in unsent])
        )
        if self.is_last and self._has_written and not self._work.repeatable:
            self._add_receipt(unsent)
        step = [COMMIT] if self.is_last else list(map(self.tx.dialect.translate, queries))
        group = self._open_with(unsent) + step
        self.group_size = self._deferred_from + len(self._deferred) + len(step)
        return group

    def _send_ahead(self) -> None:
        if not any(each.gives_ids for each in self.tx.deferred):  # A receipt may have to run it.
            deferred = self.tx.take_deferred()
            self._has_written |= any(_changes_rows(each.query[0]) for each in deferred)
            self._pipeline.send_ahead(self._open_with(deferred))

    def _open_with(self, deferred: list[Deferred]) -> list[Statement]:
        opening, self._opening = self._opening, []
        self._deferred += deferred
        return opening + [self.tx.dialect.translate(each.query) for each in deferred]

    def reads_past_commit(self) -> list[Statement]:
        queries = self.tx.past_commit[0] if self.tx.past_commit else []
        return list(map(self.tx.dialect.translate, queries))

    @property
    def can_skip_last_reply(self) -> bool:
        """Whether the commit only ends a transaction that has changed nothing."""
        has_rows = self._deferred or self.tx.past_commit
        return self.is_last and not (self._has_written or has_rows or self._work.repeatable)

    def take_replies(self, replies: list[Sequence[Any]]) -> None:
        step_from = self._deferred_from + len(self._deferred)
        for each, rows in zip(self._deferred, replies[self._deferred_from :], strict=False):
            if each.on_rows:
                each.on_rows(rows)
        if not self.is_last:
            self._reply = replies[step_from:] if isinstance(self._step, list) else replies[-1]
        elif self.tx.past_commit:
            (queries, then), late = self.tx.past_commit, replies[step_from + 1 :]
            if len(late) >= len(queries):
                then(late[: len(queries)])

    def take_receipt(self, rows: Sequence[Any]) -> None:
        """In place of the last replies, which were lost although the commit happened."""
        self.tx.now = self.tx.now_if_known or rows[0][1]
        if self._deferred[-1].on_rows:
            self._deferred[-1].on_rows(rows)

    def assumption_behind(self, failure: StatementFailed) -> str | None:
        """The statement that gave other rows than were expected, if that is what failed."""
        place = len(failure.replies) - self._deferred_from
        if UNEXPECTED in str(failure) and 0 <= place < len(self._deferred):
            return self._deferred[place].assumes
        return None

    def committed(self) -> Committed:
        return Committed(self._result, self.tx.effects())

    def _add_receipt(self, unsent: list[Deferred]) -> None:
        self.receipt = Receipt(*self._pipeline.name_commit())
        giving_ids = next((each for each in unsent if each.gives_ids), None)
        if giving_ids and (on_ids := giving_ids.on_rows):
            unsent.remove(giving_ids)
            _, parameters = giving_ids.query
            query = self.receipt.issue((giving_ids.gives_ids, parameters))
            unsent.append(Deferred(query, lambda rows: on_ids(receipts.ids_in(rows))))
        else:
            unsent.append(Deferred(self.receipt.issue(None)))
