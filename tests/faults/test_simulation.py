import pytest

from tests.simulation import simulate


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_everything_drains_after_a_storm_of_faults(first):
    attempts = [len(simulate(seed)) for seed in range(first, first + 10)]
    assert sum(attempts) > 100


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)
