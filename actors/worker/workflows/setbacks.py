"""Which errors and cancels the handler has acted on. Nothing here waits or does I/O.

    try: await job.step("collect", ...)     # Raises.
    finally: await job.step("stop", ...)    # Begun by a branch that has seen that error.

The error is now part of the history, and a retry would only meet it again. With no `stop`, nobody
has acted on it: it is forgotten when the attempt fails, and the retry runs `collect` again.

What branches tell each other cannot be seen. So if one that may have been told begins an entry, the
error is kept, unless the attempt then fails of that very error. The cancels that it led to go too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from actors.model.steps import Acted, Blame, StepKey, StepRow, StepState
from actors.worker.attempts.failures import leaves


@dataclass(eq=False, slots=True)
class Setback:
    """An entry's error or cancel, which the handler has been given."""

    row: StepRow

    @property
    def may_be_forgotten(self) -> bool:
        return not self.row.is_final_failure and self.row.acted != Acted.YES

    def is_cancel_after(self, place: float) -> bool:
        """Whether an error at that place may have cancelled it, as no later run then would."""
        row = self.row
        return row.state == StepState.CANCELLED and not row.timeouts and (row.place or 0) > place


class _Below(NamedTuple):
    setback: Setback
    child: "Lineage"  # The one on the way down to it.
    joins: int  # How often the ancestor had then waited for other branches.


class Lineage:
    """A branch of the handler, and the setbacks that it knows of or may come to."""

    def __init__(self, parent: "Lineage | None") -> None:
        self.parent = parent
        self.joins = 0
        """How often it has gone on after waiting for other branches."""
        self._seen: list[Setback] = []
        self._below: list[_Below] = []
        self.woken_by: list[Setback] = []
        """Those that came just before it went on from waiting for other branches."""

    def has_told_parent(self) -> bool | None:
        """True once its parent has its ending, False while an error is unread, otherwise None."""
        return None

    def inherit_from(self, spawner: "Lineage") -> None:
        spawner._look_below()
        spawner._seen = [each for each in spawner._seen if each.row.acted != Acted.YES]
        self._seen += spawner._seen
        self.woken_by += spawner.woken_by

    def see(self, setback: Setback) -> None:
        self._seen.append(setback)
        child = self
        while ancestor := child.parent:
            ancestor._below.append(_Below(setback, child, ancestor.joins))
            child = ancestor

    def act(self) -> Iterator[tuple[Setback, Acted]]:
        """What it acts on by beginning an entry now."""
        self._look_below()
        seen, woken_by, self._seen, self.woken_by = self._seen, self.woken_by, [], []
        yield from ((each, Acted.YES) for each in seen)
        yield from ((each, Acted.MAYBE) for each in woken_by)
        for setback, child, _ in self._below:
            if child.has_told_parent() is None:
                yield setback, Acted.MAYBE

    def _look_below(self) -> None:
        unseen = []
        for each in self._below:
            told = each.child.has_told_parent()
            if told or (told is None and self.joins > each.joins):
                self._seen.append(each.setback)
            else:
                unseen.append(each)
        self._below = unseen


class Judgement(NamedTuple):
    forgotten: set[StepKey]
    fatal: list[StepRow]
    """Those that the handler's error came from, if a retry would meet them all again."""
    blamed: dict[StepKey, Blame]
    """Should the job die: those, and the other failures that no branch has gone on from."""


class Setbacks:
    def __init__(self) -> None:
        self._all: list[Setback] = []
        self._latest: list[StepRow] = []  # No run has begun an entry since these.
        self._unclaimed: dict[StepKey, str] = {}
        self._by_error: dict[int, tuple[BaseException, Setback]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def add(self, row: StepRow, branch: Lineage, *, is_built_on: bool) -> Setback:
        if not is_built_on:
            self._latest.append(row)
        self._all.append(setback := Setback(row))
        branch.see(setback)
        if row.state == StepState.CANCELLED and row.value:
            self._unclaimed[row.key] = row.value
        return setback

    def result_of_cancelled(self, key: StepKey) -> str | None:
        """Of the try before this one, if that had returned by the time it was cancelled."""
        return self._unclaimed.get(key._replace(turn=key.turn - 1)) if key.turn else None

    def note_raised(self, setback: Setback, error: BaseException) -> None:
        for each in leaves(error):
            self._by_error[id(each)] = each, setback

    def act(
        self, branch: Lineage, handling: BaseException | None, *, is_cancel: bool
    ) -> Iterator[StepRow]:
        """A branch begins an entry, perhaps in an `except` or `finally`. Gives the changed rows."""
        self._latest.clear()
        acts = list(branch.act())
        if handling:
            acts += [(each, Acted.YES) for each in self._causes_of(handling)]
        if is_cancel:  # A cancel does not say which error it is for.
            acts += [(x, Acted.YES) for x in self._all if x.row.state == StepState.FAILED]
        for setback, how in acts:
            if how > setback.row.acted:
                setback.row = setback.row._replace(acted=how.value)
                yield setback.row

    def judge(self, error: BaseException) -> Judgement:
        """For a run that has ended with this error."""
        causes = self._causes_of(error)

        retried = [each for each in causes if each.may_be_forgotten]
        failed_at = min((each.row.place or 0 for each in retried), default=math.inf)

        def runs_again(each: Setback) -> bool:
            if not each.may_be_forgotten:
                return False
            return each.row.acted == Acted.NO or each in causes or each.is_cancel_after(failed_at)

        fatal = [] if retried else [each.row for each in causes]
        blamed = {
            row.key: Blame.ACTED_ON if row.acted == Acted.YES else Blame.FINAL
            for row in (*(x for x in self._latest if x.is_final_failure and not x.acted), *fatal)
        }
        return Judgement({each.row.key for each in self._all if runs_again(each)}, fatal, blamed)

    def _causes_of(self, error: BaseException) -> list[Setback]:
        """For each error of a group, the nearest setback that it is or was raised from."""
        causes: list[Setback] = []
        visited, to_visit = set(), leaves(error)
        while to_visit:
            if id(each := to_visit.pop()) in visited:
                continue
            visited.add(id(each))
            if known := self._by_error.get(id(each)):
                causes.append(known[1])
            elif earlier := each.__cause__ or each.__context__:
                to_visit += leaves(earlier)
        return causes
