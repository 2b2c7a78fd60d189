"""Rates, budgets and breakers keep their promises whenever claims and outcomes arrive."""

import math
from bisect import bisect_left
from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st

from actors.model.limiter import HoldReason, Limiter, Scope, Usage
from actors.model.policy import Breaker, Limits
from actors.model.rates import Rate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

EPOCH = 1_800_000_000.0  # Floats are as coarse here as on a real clock.

rates = st.builds(
    lambda count, period, burst: Rate(f"{count}/{period}", burst),
    st.integers(1, 60),
    st.sampled_from(["0.1s", "s", "5s", "m", "h", "d"]),
    st.sampled_from([0, 0, 1, 20]),
)
breakers = st.builds(
    Breaker, st.integers(1, 4), st.integers(1, 20), st.integers(1, 20), st.integers(1, 3)
)
# A gap as a share of the period, or None for "as soon as the limiter opens"; and the jobs ready.
claims = st.lists(
    st.tuples(st.none() | st.floats(0, 0.1) | st.floats(0, 3), st.integers(0, 100)),
    min_size=20,
    max_size=80,
)


def limiter(limits, usage, now, **conditions):
    return Limiter(Scope(task="t"), limits, usage, now, **conditions)


def claim(limits, usage, now, ready):
    current = limiter(limits, usage, now)
    taken = min(ready, current.capacity)
    if taken:
        current.admit(list(range(taken)))
    return taken


def fullest_window(instants, period):
    return max((bisect_left(instants, at + period) - n for n, at in enumerate(instants)), default=0)


@seeded
@given(rates, claims)
def test_no_window_holds_more_than_the_rate(rate, steps):
    limits, usage, now, starts = Limits(rate), Usage(), EPOCH, []
    for gap, ready in steps:
        current = limiter(limits, usage, now)
        if gap is not None:
            now += gap * rate.period
        elif not current.capacity:
            now = current.until + 1e-6
        starts += [now] * claim(limits, usage, now, ready)
    assert fullest_window(starts, rate.period) <= rate.count + rate.burst


@seeded
@given(rates, st.randoms(use_true_random=True))
def test_a_backlog_reaches_nine_tenths_of_the_rate_though_wakes_are_late(rate, random):
    limits, usage, now, started = Limits(rate), Usage(), EPOCH, 0
    while now < EPOCH + 5 * rate.period:
        taken = claim(limits, usage, now, 1000)
        assert taken, "the limiter was shut at the time it said it would open"
        started += taken
        shut = limiter(limits, usage, now)
        assert (shut.capacity, shut.reason) == (0, HoldReason.RATE)
        now = shut.until + random.uniform(1e-6, min(0.02 * rate.period, 0.1))
    assert started >= math.floor(0.9 * 5 * rate.count)


@seeded
@given(rates, claims)
def test_forgetting_an_idle_limiter_changes_nothing(rate, steps):
    limits, usage, now = Limits(rate, budget=rate), Usage(), EPOCH
    for gap, ready in steps:
        now += (gap or 0) * rate.period
        claim(limits, usage, now, ready)
    later = max(now, limiter(limits, usage, now).idle_at())
    assert later <= now + 2 * rate.period * (1 + rate.burst)
    assert limiter(limits, usage, later).capacity == limiter(limits, Usage(), later).capacity


def test_a_fractional_rate_is_one_start_per_longer_period():
    limits, usage = Limits(Rate("0.5/s")), Usage()
    starts = [n / 100 for n in range(10_000) if claim(limits, usage, EPOCH + n / 100, 5)]
    assert fullest_window(starts, 2) == 1
    assert len(starts) >= 45


def test_a_raised_rate_does_not_pay_the_debts_of_the_old_one():
    usage = Usage()
    assert claim(Limits(Rate("1/d")), usage, EPOCH, 5) == 1
    assert claim(Limits(Rate("10/s")), usage, EPOCH + 1, 5) >= 1


@seeded
@given(rates, claims)
def test_a_budget_starts_full_and_refills_at_its_rate(rate, steps):
    limits, usage = Limits(budget=rate), Usage()

    def spend(now, wanted):
        current, spent = limiter(limits, usage, now), 0
        while spent < wanted and current.can_retry():
            current.spend_retry()
            spent += 1
        return spent

    full = rate.count + rate.burst
    assert spend(EPOCH, 1000) == full
    now, spent = EPOCH, 0
    for gap, wanted in steps:
        now += (gap or 0) * rate.period
        spent += spend(now, wanted)
        assert spent <= (now - EPOCH) / rate.period * rate.count * 1.001 + 0.01
    assert spend(now + 100 * rate.period, 1000) == full


@seeded
@given(rates, st.integers(0, 5), st.integers(0, 8), st.booleans(), st.integers(-5, 5))
def test_the_tightest_limit_wins(rate, cap, running, paused, held_for):
    usage = Usage(held_until=EPOCH + held_for)
    capacity = limiter(Limits(rate, cap), usage, EPOCH, running=running, paused=paused).capacity
    by_rate = limiter(Limits(rate), Usage(), EPOCH).capacity
    by_cap = max(0, cap - running) if cap else math.inf
    assert capacity == (0 if paused or held_for > 0 else min(by_rate, by_cap))


@seeded
@given(
    breakers,
    st.lists(
        st.tuples(
            st.sampled_from([0, 0, 1, 3, 10]),
            st.integers(0, 4),
            st.integers(0, 50),
            st.sampled_from([False, False, True, None]),
        ),
        min_size=30,
        max_size=80,
    ),
)
def test_a_breaker_follows_the_textbook(breaker, steps):
    """Each step waits, starts some jobs, and ends any one of those that are running."""
    limits, usage, now = Limits(breaker=breaker), Usage(), EPOCH
    opened_at, failures, probes, running, last_id = None, [], set(), [], 0
    for gap, ready, pick, healthy in steps:
        now += gap
        current = limiter(limits, usage, now)
        if opened_at is None:
            assert current.capacity > 1000
        elif now < opened_at + breaker.cooldown:
            assert (current.capacity, current.until) == (0, opened_at + breaker.cooldown)
        else:
            assert current.capacity == breaker.probes - len(probes)

        started = list(range(last_id + 1, last_id + 1 + min(ready, current.capacity)))
        last_id += len(started)
        current.admit(started)
        running += started
        probes |= set(started) if opened_at else set()
        if not running:
            continue

        ended = running.pop(pick % len(running))
        before, current = deepcopy(usage), limiter(limits, usage, now)
        current.judge(ended, healthy=healthy)
        assert current.changed or usage == before, "a change would not be stored"
        if ended in probes and healthy is None:
            probes.remove(ended)
        elif ended in probes:
            opened_at, probes = None if healthy else now, set()
        elif opened_at is None and healthy is False:
            failures.append(now)
            if sum(now - at < breaker.window for at in failures) >= breaker.failures:
                opened_at, failures = now, []
