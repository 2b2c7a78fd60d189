"""The scheduler's part in the trials of suspects. `store/jobs/crashes.py` has the rules."""

import math
from collections.abc import Collection

from actors.model.work import Claim
from actors.store.claim.request import Claimed, Trials


class Watch:
    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._watched: dict[int, tuple[int, float]] = {}  # By job: its company, and until when.
        self._gives_up_at = math.inf  # On being alone with a suspect.

    def __bool__(self) -> bool:
        """Whether the end of any job may let another start."""
        return bool(self._watched) or self._gives_up_at < math.inf

    def trials(self, running: Collection[Claim], now: float) -> Trials:
        if not self:
            return Trials()
        ids = {claim.id for claim in running}
        self._watched = {n: x for n, x in self._watched.items() if n in ids and x[1] > now}
        return Trials([company for company, _ in self._watched.values()], now >= self._gives_up_at)

    def note(self, claimed: Claimed, now: float) -> float:
        """Returns when to claim again, if nothing else happens."""
        for job, (company, seconds) in claimed.on_trial.items():
            self._watched[job] = company, now + seconds
        wait_ends_at = min(self._gives_up_at, now + self._longest_wait)
        self._gives_up_at = wait_ends_at if claimed.is_waiting_to_be_alone else math.inf
        return min([self._gives_up_at, *[until for _, until in self._watched.values()]])
