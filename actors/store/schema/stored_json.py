"""The JSON that is stored beside jobs, spelt out so that no rename can change it.

Readers ignore what they do not know.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from actors.model.limiter import Usage, Waiter
from actors.model.policy import Batching, Breaker, Limits, Override, SharedPolicy
from actors.model.rates import Rate
from actors.model.records import Progress
from actors.model.work import NewJob, Placement

_BREAKER_KEYS = "failures", "window", "cooldown", "probes", "per_key"


@lru_cache(maxsize=4096)
def read_policy_in_force(
    text: str | None, override: str | None, has_key_overrides: bool, is_named: bool
) -> SharedPolicy:
    policy = replace(_read_policy(text), has_key_overrides=has_key_overrides)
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
    if policy == SharedPolicy():
        return None
    limits, per_key = _write_limits(policy.limits), _write_limits(policy.per_key)
    always = {"limits": limits, "per_key": per_key, "lifo": policy.lifo, "weight": policy.weight}
    if_given = {
        "named": policy.named,
        "aliases": policy.aliases,
        "ordered": policy.ordered,
        "batching": policy.batching and [policy.batching.size, policy.batching.max_wait],
        "ageing": policy.ageing,
    }
    return json.dumps(always | {key: value for key, value in if_given.items() if value})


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


def _read_policy(text: str | None) -> SharedPolicy:
    if not text:
        return SharedPolicy()
    data = json.loads(text)
    return SharedPolicy(
        limits=_read_limits(data["limits"]),
        per_key=_read_limits(data["per_key"]),
        lifo=data["lifo"],
        weight=data["weight"],
        named=tuple(data.get("named", ())),
        aliases=tuple(data.get("aliases", ())),
        ordered=data.get("ordered"),
        batching=Batching(*data["batching"]) if "batching" in data else None,
        ageing=data.get("ageing"),
    )


def _read_limits(data: dict[str, Any]) -> Limits:
    breaker = data["breaker"] and Breaker(**{key: data["breaker"][key] for key in _BREAKER_KEYS})
    return Limits(_read_rate(data["rate"]), data["cap"], _read_rate(data["budget"]), breaker)


def _read_rate(data: dict[str, Any] | None) -> Rate | None:
    return None if data is None else Rate(data["text"], data["burst"])


def write_usage(usage: Usage) -> str:
    """A list, whose last three items are there only if it has a window or a line."""
    times = [usage.held_until, usage.rate_full_at, usage.last_start, usage.budget_full_at]
    items = [*times, usage.failures, usage.open_until, usage.probes]
    if usage.window or usage.line:
        items += [usage.window, usage.interval, list(usage.line.values())]
    return json.dumps(items)


def may_have_probes(usage: str) -> bool:
    """False spares reading the usage, as a rule whenever its breaker is closed."""
    return not usage.endswith("0.0, []]")


def read_usage(text: str | None) -> Usage:
    if not text:
        return Usage()
    items = json.loads(text)
    usage = Usage(*items[:7])
    if items[9:]:
        usage.window, usage.interval, line = items[7:10]
        # Format 2 had nine fields, of which the first seven and the last mean the same.
        places = [Waiter._make((*each[:7], each[-1])) for each in line]
        usage.line = {place.lane: place for place in places}
    return usage


def write_job(job: NewJob) -> dict[str, Any]:
    """A call that is to be enqueued later. Options that are not in use are left out."""
    unset = Placement("", "")._asdict()
    options = {x: value for x, value in job.placement._asdict().items() if value != unset[x]}
    return {"options": options, "arguments": job.arguments}


def read_job(data: dict[str, Any]) -> NewJob:
    return NewJob(Placement(**data["options"]), data["arguments"])


def write_progress(progress: Progress) -> str:
    return json.dumps([progress.done, progress.total, progress.message])


def read_progress(text: str | None) -> Progress | None:
    if not text:
        return None
    done, total, message, *_ = json.loads(text)
    return Progress(done, total, message)
