"""What a run has yet to store, and its requests to the store, which go one at a time.

A step's result is stored at once. All else that the handler is given, such as an error, a cancel
or a signal, matters only if the handler goes on from it, and is kept back until then.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from actors.model.errors import PayloadError
from actors.model.steps import MAX_STEPS, MAX_STEPS_BYTES, Changes, StepKey, StepRow
from actors.model.work import Claim, Pause
from actors.store.jobs.children import can_be_refused
from actors.store.workflows.requests import Begin, Request
from actors.worker.workflows.tickets import Ticket


@dataclass(slots=True)
class Records:
    rows: dict[StepKey, StepRow] = field(default_factory=dict)
    signals: list[int] = field(default_factory=list)
    forgotten: list[StepKey] = field(default_factory=list)
    is_progress: bool = False

    def add(self, other: "Records") -> None:
        self.rows |= other.rows
        self.signals += other.signals
        self.forgotten += other.forgotten
        self.is_progress |= other.is_progress

    def add_changes(self, changes: Changes | None) -> None:
        if changes:
            rows = {row.key: row for row in changes.rows}
            self.add(
                Records(rows, [*changes.signals_taken], [*changes.forgotten], changes.is_progress)
            )

    def as_changes(self) -> Changes:
        return Changes(list(self.rows.values()), self.signals, self.forgotten, self.is_progress)


@dataclass(slots=True)
class Commit:
    """One request, and the tickets that wait for it."""

    records: Records = field(default_factory=Records)
    results: list[Ticket] = field(default_factory=list)
    begins: list[tuple[Ticket, Begin]] = field(default_factory=list)
    starts: list[Ticket] = field(default_factory=list)
    """Steps that may run once it is stored."""
    holdups: dict[StepKey, bool] = field(default_factory=dict)
    pauses: list[Pause] = field(default_factory=list)
    has_decisions: bool = False
    loads: bool = False
    looks: bool = False
    asks_if_cancelled: bool = False
    may_be_refused: bool = False
    """Whether it is for one call alone, whose children the store may turn down."""


class Journal:
    def __init__(self, claim: Claim) -> None:
        self.stored: dict[StepKey, StepRow] = {}
        """What earlier runs stored, and what this one may be asked for twice."""
        self.last_stored = 0
        """The ordinal of the last of those."""
        self.kept_back = Records()
        self._claim = claim
        self._commits: list[Commit] = []
        self._is_sending = False
        self._entries = self._bytes = self._last_ordinal = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._commits)

    def take_in(self, rows: Collection[StepRow]) -> None:
        self.stored = {row.key: row for row in rows}
        self._entries, self._bytes = len(rows), sum(map(StepRow.size, rows))
        self._last_ordinal = self.last_stored = max((row.ordinal for row in rows), default=0)

    def skip(self, entries: int, size: int) -> None:
        """Count entries that this run has stored by other means."""
        self._entries = self._last_ordinal = entries
        self._bytes = size

    def next_ordinal(self, row: StepRow) -> int:
        if self._entries >= MAX_STEPS:
            raise PayloadError(
                f"{row.label}: a job can store {MAX_STEPS:,} steps at most; "
                "go on with actors.Restart"
            )
        self._entries += 1
        self._last_ordinal += 1
        return self._last_ordinal

    def count_bytes(self, row: StepRow) -> None:
        if self._bytes + row.size() > MAX_STEPS_BYTES:
            raise PayloadError(
                f"{row.label}: a job's steps can store {MAX_STEPS_BYTES:,} bytes at most; "
                "keep large data elsewhere and return a reference to it"
            )
        self._bytes += row.size()

    def next_commit(self) -> Commit:
        commits = self._commits
        if len(commits) <= self._is_sending or commits[-1].may_be_refused:
            commits.append(Commit())
        return commits[-1]

    def keep_back(self, row: StepRow) -> None:
        self.kept_back.rows[row.key] = row

    def store(self, ticket: Ticket, *, is_progress: bool) -> None:
        commit, ticket.is_stored = self.next_commit(), False
        commit.records.rows[ticket.key] = ticket.row
        commit.records.is_progress |= is_progress
        commit.results.append(ticket)

    def go_on(self) -> None:
        """The handler builds on all that it has been given."""
        if self.kept_back.rows:
            commit = self.next_commit()
            commit.records.add(self.kept_back)
            commit.has_decisions, self.kept_back = True, Records()

    def begin(self, ticket: Ticket) -> None:
        if can_be_refused(ticket.children):
            self._commits.append(Commit(may_be_refused=True))
        commit = self._commits[-1] if can_be_refused(ticket.children) else self.next_commit()
        commit.begins.append((ticket, Begin(ticket.row, ticket.seconds, ticket.children)))
        commit.looks = True

    def hold_start(self, ticket: Ticket) -> bool:
        """Have a step wait until what led to it is stored. False if all of that is."""
        for commit in reversed(self._commits):
            if commit.has_decisions:
                commit.starts.append(ticket)
                return True
        return False

    def take_request(self) -> Request | None:
        """The next, unless one is on its way."""
        if self._is_sending or not self._commits:
            return None
        self._is_sending, commit, claim = True, self._commits[0], self._claim
        changes = commit.records.as_changes()
        begins = [begin for _, begin in commit.begins] if commit.begins else ()
        return Request(
            claim.id,
            claim.origin.token,
            changes,
            begins,
            commit.loads,
            commit.looks,
            commit.holdups,
            commit.pauses,
        )

    def take_answered(self) -> Commit:
        self._is_sending = False
        return self._commits.pop(0)

    def unstored(self) -> Records:
        """With what is on its way, since the attempt's outcome may overtake that."""
        records = Records()
        for commit in self._commits:
            records.add(commit.records)
        return records
