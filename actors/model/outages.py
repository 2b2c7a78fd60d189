"""What a worker's own heartbeats say about how long the store has been within reach."""

import math

# With a beat and a retry on top, an outage that lasts this share of a lease could use it up.
_BREAK = 0.4
# A busy worker is often this late, and must still get to rescue one whose lease is tiny.
_LATE_BEATS = 2


class OutageTracker:
    def __init__(self, beat: float) -> None:
        self._beat = beat
        self._last = -math.inf
        # When each gap ended, and how late that was. Each is shorter than those before it.
        self._gaps: list[tuple[float, float]] = []

    def beat(self, now: float) -> None:
        late = now - self._last - self._beat
        while self._gaps and self._gaps[-1][1] <= late:
            self._gaps.pop()
        self._gaps.append((now, late))
        self._last = now

    def unbroken_for(self, lease: float, now: float) -> float:
        """The time since the last gap that could have silenced a live worker with this lease."""
        longest = max(_BREAK * lease, _LATE_BEATS * self._beat)
        gaps = [*self._gaps, (now, now - self._last - self._beat)]
        return now - max(ended for ended, late in gaps if late > longest)
