"""How long a worker has had the store without a break."""

from actors.model.outages import OutageTracker


def test_a_gap_is_judged_by_the_lease_of_the_silent_worker():
    tracker = OutageTracker(beat=1)
    for now in [*range(100), *range(116, 120)]:
        tracker.beat(now)
    assert [tracker.unbroken_for(lease, 120) for lease in (15, 60)] == [4, 120]
    assert [tracker.unbroken_for(lease, 130) for lease in (15, 60)] == [0, 130]
    assert tracker.unbroken_for(0.5, 121) == 5
