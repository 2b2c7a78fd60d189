"""The JSON that is stored beside jobs, spelt out so that no rename can change it.

Readers ignore what they do not know. But 0.1.0 reads policies and usage strictly, so nothing may
be added to those two.
"""

import json
from functools import lru_cache
from typing import Any

from actors.model.limiter import Usage
from actors.model.policy import Breaker, Limits, SharedPolicy
from actors.model.rates import Rate
from actors.model.records import Progress

_BREAKER_KEYS = "failures", "window", "cooldown", "probes", "per_key"


def write_policy(policy: SharedPolicy) -> str | None:
    if policy == SharedPolicy():
        return None
    limits, per_key = _write_limits(policy.limits), _write_limits(policy.per_key)
    return json.dumps(
        {"limits": limits, "per_key": per_key, "lifo": policy.lifo, "weight": policy.weight}
    )


def _write_limits(limits: Limits) -> dict[str, Any]:
    breaker = limits.breaker
    return {
        "rate": _write_rate(limits.rate),
        "cap": limits.cap,
        "budget": _write_rate(limits.budget),
        "breaker": breaker and {key: getattr(breaker, key) for key in _BREAKER_KEYS},
    }


def _write_rate(rate: Rate | None) -> dict[str, Any] | None:
    if rate is None:
        return None
    return {"text": rate.text, "burst": rate.burst, "count": rate.count, "period": rate.period}


@lru_cache(maxsize=4096)
def read_policy(text: str) -> SharedPolicy:
    data = json.loads(text)
    limits, per_key = _read_limits(data["limits"]), _read_limits(data["per_key"])
    return SharedPolicy(limits, per_key, data["lifo"], data["weight"])


def _read_limits(data: dict[str, Any]) -> Limits:
    breaker = data["breaker"] and Breaker(**{key: data["breaker"][key] for key in _BREAKER_KEYS})
    return Limits(_read_rate(data["rate"]), data["cap"], _read_rate(data["budget"]), breaker)


def _read_rate(data: dict[str, Any] | None) -> Rate | None:
    return None if data is None else Rate(data["text"], data["burst"])


def write_usage(usage: Usage) -> str:
    times = [usage.held_until, usage.rate_full_at, usage.last_start, usage.budget_full_at]
    return json.dumps([*times, usage.failures, usage.open_until, usage.probes])


def read_usage(text: str) -> Usage:
    held_until, rate_full_at, last_start, budget_full_at, failures, open_until, probes, *_ = (
        json.loads(text)
    )
    return Usage(held_until, rate_full_at, last_start, budget_full_at, failures, open_until, probes)


def write_progress(progress: Progress) -> str:
    return json.dumps([progress.done, progress.total, progress.message])


def read_progress(text: str | None) -> Progress | None:
    if not text:
        return None
    done, total, message, *_ = json.loads(text)
    return Progress(done, total, message)
