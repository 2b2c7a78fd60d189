"""What the end of a run means for its attempt, beyond what the handler returned or raised."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import trio

from actors.model.errors import ActorsError, Suspended
from actors.model.steps import Blame, Changes, StepKey, StepRow, StepState
from actors.tasks.steering import Restart
from actors.worker.attempts import failures
from actors.worker.workflows.journal import Journal
from actors.worker.workflows.names import Names
from actors.worker.workflows.setbacks import Setbacks


class Conclusion(NamedTuple):
    """It may have to come back from a child process."""

    names: Names | None = None
    changes: Changes | None = None
    waits: Sequence[StepKey] = ()
    """What the job is suspended on."""
    fault: ActorsError | None = None
    """A misuse, which ends the job even if the handler has caught it."""
    trouble: Exception | None = None
    """A failure of the store, which fails the attempt even if the handler has caught it."""
    was_cut_short: bool = False
    """Whether an entry was refused because the attempt is to stop."""
    blamed: Mapping[StepKey, Blame] = {}
    fatal: Sequence[StepRow] = ()
    """The entries that the handler's error came from, if a retry would only meet them again."""

    @property
    def overrules(self) -> bool:
        """Whether nothing that the handler returns or raises counts."""
        return bool(self.waits or self.fault or self.trouble or self.was_cut_short)


def conclude(
    ending: Conclusion, journal: Journal, setbacks: Setbacks, error: BaseException | None
) -> Conclusion:
    records, kept_back = journal.unstored(), journal.kept_back
    failure = ending.fault or (error and failures.without(error, Restart))
    if ending.waits or not failure:
        if not ending.was_cut_short:
            records.add(kept_back)
    elif not ending.overrules or ending.fault:
        failure = failures.without(failure, trio.Cancelled, Suspended) or failure
        forgotten, fatal, blamed = setbacks.judge(failure)
        records.forgotten += forgotten
        # Nobody has gone on from these, if only because the handler's own error caused them.
        kept_back.rows = {
            key: row
            for key, row in kept_back.rows.items()
            if key not in forgotten and (row.state != StepState.CANCELLED or row.acted)
        }
        records.add(kept_back)
        ending = ending._replace(fatal=fatal, blamed=blamed)
    has_changes = records.rows or records.forgotten
    return ending._replace(changes=records.as_changes() if has_changes else None)
