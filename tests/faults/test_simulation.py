import pytest

from tests.simulation import simulate
from tests.support.long import long


@pytest.mark.parametrize("first", [0, 6, *map(long, range(12, 42, 6))])
def test_everything_drains_after_a_storm_of_faults(first):
    attempts = [len(simulate(seed)) for seed in range(first, first + 6)]
    assert sum(attempts) > 60


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)
