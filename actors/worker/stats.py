"""A worker's own statistics, which its heartbeats carry to the dashboard."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from actors.model.work import Ending, Outcome, one_for_each_job
from actors.store.history.recorder import HistoryRecorder

_RECENT = 1000
_SAMPLED_PER_BATCH = 50


class Stats:
    def __init__(self, recorder: HistoryRecorder) -> None:
        self._recorder = recorder
        self._succeeded = self._failed = 0
        self._waits: deque[float] = deque(maxlen=_RECENT)
        self._runs: deque[float] = deque(maxlen=_RECENT)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        outcomes = one_for_each_job(outcomes)
        self._recorder.add(outcomes)
        endings = [each.ending for each in outcomes]
        self._failed += endings.count(Ending.FAILED)
        self._succeeded += endings.count(Ending.COMPLETED) + endings.count(Ending.SPAWNED)
        for each in outcomes[:: len(outcomes) // _SAMPLED_PER_BATCH + 1]:
            self._waits.append(max(0.0, each.claim.origin.claimed_at - each.claim.run_at))
            self._runs.append(each.duration)

    def report(self) -> dict[str, Any]:
        return {
            "succeeded": self._succeeded,
            "failed": self._failed,
            "wait_times": _percentiles(self._waits),
            "run_times": _percentiles(self._runs),
        }


def _percentiles(sample: deque[float]) -> list[float]:
    ordered = sorted(sample)
    return [round(ordered[(len(ordered) * n - 1) // 100], 6) for n in range(1, 101) if ordered]
