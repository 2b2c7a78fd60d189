"""One transaction on PostgreSQL, cut into round trips. Nothing here does any I/O.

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
ROLLBACK: Statement = "ROLLBACK", ()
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
        try:
            self._step = self._operation.send(self._reply)
            queries = self._step if isinstance(self._step, list) else [self._step]
        except StopIteration as stop:
            self._result, self.is_last, queries = stop.value, True, []
        self._deferred = self.tx.take_deferred()
        self._has_written = self._has_written or any(
            _changes_rows(text) for text, _ in (*queries, *[each.query for each in self._deferred])
        )
        if self.is_last and self._has_written and not self._work.repeatable:
            self._add_receipt()
        group, self._opening = self._opening, []
        self._deferred_from = len(group)
        group += map(self.tx.dialect.translate, [each.query for each in self._deferred] + queries)
        return [*group, COMMIT] if self.is_last else group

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

    def _add_receipt(self) -> None:
        self.receipt = Receipt(*self._pipeline.name_commit())
        giving_ids = next((each for each in self._deferred if each.gives_ids), None)
        if giving_ids and (on_ids := giving_ids.on_rows):
            self._deferred.remove(giving_ids)
            _, parameters = giving_ids.query
            query = self.receipt.issue((giving_ids.gives_ids, parameters))
            self._deferred.append(Deferred(query, lambda rows: on_ids(receipts.ids_in(rows))))
        else:
            self._deferred.append(Deferred(self.receipt.issue(None)))
