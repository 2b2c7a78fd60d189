"""What a `Restart` may ask for."""

from actors.model.errors import ConfigError
from actors.model.states import Phase
from actors.tasks.prepare import prepare
from actors.tasks.task import Call
from actors.worker.attempts.state import AttemptState

_KEPT = {"queue": "queue", "key": "key", "rank": "priority", "timeout": "timeout"}


def read_restart(call: Call[object], attempt: AttemptState) -> tuple[str, float | None]:
    """The job's new arguments, and its delay. Raises `ConfigError` or `PayloadError`."""
    claim, context = attempt.claim, attempt.context
    if call.task.name != attempt.task.name or claim.phase != Phase.RUN:
        raise ConfigError(
            f"Restart is for a handler, and takes a call of its own task, {attempt.task.name!r}"
        )
    own = claim.origin._asdict() | {"timeout": claim.timeout}
    for field, option in _KEPT.items():
        usual = getattr(call.task._placement, field)
        if getattr(call._placement, field) not in (own[field], usual):
            raise ConfigError(f"Restart cannot change a job's {option}; enqueue a new job")
    [job] = prepare([call.options(key=claim.origin.key or None)], context.codec)
    if job.placement.run_at is None:
        return job.arguments, job.placement.delay
    return job.arguments, max(job.placement.run_at - context.store.clock.date(), 0.0)
