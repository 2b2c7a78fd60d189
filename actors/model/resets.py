"""What has been set back for a job: its idempotency keys, and its count of failures.

It is one column, which comes with a claim and is null for nearly every job.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self


class Resets(NamedTuple):
    restarts: int = 0
    """How often it has begun again with an empty history. Each time renews all of its keys."""
    renewals: Mapping[str, int] = {}
    """Since then, how often a replay from a step has renewed the key of each name."""
    forgiven: int = 0
    """The failures that came before it last made progress, which its `Retry` does not count."""
    forgiven_in: int = 0
    """The phase that those were in. Each phase counts its own."""

    @classmethod
    def read(cls, text: str | None) -> Self:
        return cls(**json.loads(text)) if text else cls()

    def failures_that_count(self, phase: int, failures: int) -> int:
        return failures - self.forgiven if phase == self.forgiven_in else failures

    def write(self) -> str | None:
        given = {name: value for name, value in self._asdict().items() if value}
        return json.dumps(given) if given else None
