"""Which of a workflow's steps to show, of up to 10,000."""

from collections.abc import Sequence

from actors.model.records import StepInfo


def latest_and_open(steps: Sequence[StepInfo], count: int) -> list[StepInfo]:
    """At most `count`, in their order. Open waits come before the rest, however old they are."""
    by_interest = sorted(range(len(steps)), key=lambda n: (steps[n].ended_at is None, n))
    return [steps[n] for n in sorted(by_interest[-count:])]
