"""The JSON that is stored beside jobs, spelt out so that no rename can change it.

Readers ignore what they do not know. But 0.1.0 reads policies and usage strictly, so nothing may
be added to those two. What is newer goes in a second text beside each.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from actors.model.limiter import Usage
from actors.model.line import Waiter
from actors.model.policy import Batching, Breaker, Limits, Override, SharedPolicy
from actors.model.rates import Rate
from actors.model.records import Progress

_BREAKER_KEYS = "failures", "window", "cooldown", "probes", "per_key"


class PolicyTexts(NamedTuple):
    basics: str | None
    more: str | None


def write_policy_texts(policy: SharedPolicy) -> PolicyTexts:
    more = {
        "limits": policy.named,
        "aliases": policy.aliases,
        "ordered": policy.ordered,
        "batching": policy.batching and [policy.batching.size, policy.batching.max_wait],
        "ageing": policy.ageing,
    }
    given = {key: value for key, value in more.items() if value}
    return PolicyTexts(write_policy(policy), json.dumps(given) if given else None)


@lru_cache(maxsize=4096)
def read_policy_in_force(
    texts: PolicyTexts, override: str | None, has_key_overrides: bool, is_named: bool
) -> SharedPolicy:
    policy = read_policy(texts.basics) if texts.basics else SharedPolicy()
    more = json.loads(texts.more or "{}")
    policy = replace(
        policy,
        named=tuple(more.get("limits", ())),
        aliases=tuple(more.get("aliases", ())),
        ordered=more.get("ordered"),
        batching=Batching(*more["batching"][:2]) if "batching" in more else None,
        ageing=more.get("ageing"),
        has_key_overrides=has_key_overrides,
    )
    if is_named and policy.per_key:
        return replace(policy, per_key=read_override(override).apply_to(policy.per_key))
    return replace(policy, limits=read_override(override).apply_to(policy.limits))


def write_override(override: Override) -> str | None:
    rate = _write_rate(override.rate) if isinstance(override.rate, Rate) else override.rate
    return None if override == Override() else json.dumps({"rate": rate, "cap": override.cap})


@lru_cache(maxsize=4096)
def read_override(text: str | None) -> Override:
    data = json.loads(text or "{}")
    rate = data.get("rate")
    return Override(rate if rate == "none" else _read_rate(rate), data.get("cap"))


def write_policy(policy: SharedPolicy) -> str | None:
    if SharedPolicy(policy.limits, policy.per_key, policy.lifo, policy.weight) == SharedPolicy():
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


def write_more_usage(usage: Usage) -> str | None:
    if not (usage.window or usage.line):
        return None
    line = [
        [x.since, x.queue, x.task, x.rank, x.key, x.cost, x.reserves_until, x.gives_up_at, x.served]
        for x in usage.line
    ]
    return json.dumps({"window": usage.window, "interval": usage.interval, "line": line})


def read_usage(text: str | None, more_text: str | None = None) -> Usage:
    usage = Usage()
    if text:
        held_until, rate_full_at, last_start, budget_full_at, failures, open_until, probes, *_ = (
            json.loads(text)
        )
        times = held_until, rate_full_at, last_start, budget_full_at
        usage = Usage(*times, failures, open_until, probes)
    if more_text:
        more = json.loads(more_text)
        usage.window, usage.interval = more["window"], more["interval"]
        usage.line = tuple(Waiter(*each[:9]) for each in more["line"])
    return usage


def write_progress(progress: Progress) -> str:
    return json.dumps([progress.done, progress.total, progress.message])


def read_progress(text: str | None) -> Progress | None:
    if not text:
        return None
    done, total, message, *_ = json.loads(text)
    return Progress(done, total, message)
