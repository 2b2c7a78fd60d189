"""The arithmetic of costs, by properties."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.model.limiter import NAMED, Limiter, Scope, Usage
from actors.model.policy import Limits
from actors.model.rates import Rate
from actors.store.schema.stored_json import read_usage, write_usage

EPOCH = 1.9e9
SCOPE = Scope.of_limit("tokens")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
rates = st.builds(
    lambda count, period, burst: Rate(f"{count}/{period}s", burst),
    st.integers(1, 10**6),
    st.sampled_from([1, 60, 86400]),
    st.sampled_from([0, 0, 5, 1000]),
)
# A gap as a share of the period, or None to wait until it fits; and costs as shares of the most.
claims = st.lists(
    st.tuples(st.none() | st.floats(0, 0.5), st.lists(st.floats(0, 1), min_size=1, max_size=5)),
    min_size=10,
    max_size=40,
)


def stored_and_read(usage):
    return read_usage(write_usage(usage))


@seeded
@given(rates, claims)
def test_no_window_costs_more_than_the_rate_and_a_hold_ends_when_it_says(rate, steps):
    usage, now, starts = Usage(), EPOCH, []
    for gap, shares in steps:
        costs = [int(share**3 * rate.most_in_window) for share in shares]
        now += (gap or 0) * rate.period
        for _ in range(2 if gap is None else 0):  # The pace may hold it first, and then the window.
            limiter = Limiter(SCOPE, Limits(rate), usage, now)
            if not limiter.count_fitting(costs, 0):
                now = limiter.refusal(costs[0]).until + 1e-6
        limiter = Limiter(SCOPE, Limits(rate), usage, now)
        count = limiter.count_fitting(costs, 0)
        assert count or gap is not None
        if count:
            limiter.admit(list(range(count)), sum(costs[:count]))
            starts.append((now, sum(costs[:count])))
        usage = stored_and_read(usage)
        assert len(usage.window) <= 101
    for first, _ in starts:
        within = [cost for at, cost in starts if first <= at < first + rate.period]
        assert sum(within) <= rate.most_in_window


@seeded
@given(st.integers(1, 2**53), st.floats(0, 1.5), st.lists(st.floats(0, 1), max_size=9))
def test_a_cap_admits_the_longest_run_of_jobs_that_fits(cap, in_use, shares):
    running, costs = int(in_use * cap), [max(1, int(share * cap)) for share in shares]
    count = Limiter(SCOPE, Limits(cap=cap), Usage(), EPOCH, False, running).count_fitting(costs, 0)
    assert not count or running + sum(costs[:count]) <= cap
    assert count == len(costs) or running + sum(costs[: count + 1]) > cap


@seeded
@given(rates, st.floats(0.01, 1), st.floats(0, 1))
def test_a_refund_leaves_the_room_that_the_true_cost_would_have(rate, estimate, share):
    estimated = max(1, int(estimate * rate.most_in_window))
    usage, true_cost = Usage(), int(share * estimated)
    Limiter(SCOPE, Limits(rate), usage, EPOCH).admit([1], estimated)
    later = EPOCH + rate.period / 2
    Limiter(SCOPE, Limits(rate), usage, later).correct(EPOCH, true_cost - estimated)
    assert Limiter(SCOPE, Limits(rate), usage, later).room == rate.most_in_window - true_cost


@pytest.mark.parametrize("scope", [("", "task", ""), (NAMED, "tokens", "")])
def test_a_rate_loses_a_period_at_most_when_the_clock_steps_back(scope):
    limits, usage, now = Limits(Rate("10/s")), Usage(), 10_000.0
    Limiter(scope, limits, usage, now).admit([1])
    limiter = Limiter(scope, limits, usage, now - 3600)
    assert (limiter.capacity, limiter.changed) == (0, True)
    assert Limiter(scope, limits, usage, now - 3599).capacity
