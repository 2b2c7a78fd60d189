"""Which change each key makes to the selected row, and which keys the footer offers for it."""

import re
from collections.abc import Iterable

import actors
from actors import HoldReason, State
from actors.dashboard.prompt import Prompt
from actors.ops import actions, controls, parsing
from actors.ops.actions import Action
from actors.ops.bulk import Selection, act_on_all
from actors.ops.limits import LimitRef
from actors.ops.targets import DeadGroup, JobRef, LimitTarget, ScheduleRef, Scope, WorkerRef

_OVERRIDE_HELP = "As in rate=100/m cap=5. Add key=acme for one key. The value none lifts one."
_FOR_OTHER_ROWS = {
    "c": "Select a job, a queue or a task to cancel.",
    "r": "Select a job, an error, a queue or a task to replay.",
    "x": "Select a scheduled job, or a schedule, to run now.",
    "p": "Select a queue or a task to pause.",
    "u": "Select a queue, a task or a pause to resume.",
    "o": "Select a limit, a queue or a task to override. L lists the limits.",
    "d": "Select a worker to drain.",
}


def plan(
    key: str, client: actors.Client, target: object, holds: Iterable[actors.Hold]
) -> Action | Prompt[Action] | str | None:
    """A string is a hint that the key is for another kind of row. None is for an unused key."""
    match key, target:
        case "c", JobRef() as job:
            return actions.cancel(client, job)
        case "r", JobRef() as job:
            return actions.replay(client, job)
        case "x", JobRef() as job:
            return actions.run_now(client, job)
        case "r", DeadGroup(group=group):
            return act_on_all(client, "replay", Selection.of_group(group))
        case "c", Scope() as scope if scope.filters:
            return act_on_all(client, "cancel", Selection(scope.filters))
        case "r", Scope() as scope if scope.filters:
            return act_on_all(client, "replay", Selection({"state": "dead", **scope.filters}))
        case "p", Scope() as scope if scope.filters:
            return controls.pause(client, scope)
        case "u", Scope() as scope:
            return controls.resume(client, scope, holds)
        case "o", Scope() as scope if scope.task or scope.queue:
            return _ask_for_override(client, scope.own_limit)
        case "o", LimitTarget(ref=ref):
            return _ask_for_override(client, ref)
        case "u", LimitTarget(ref=ref):
            return controls.reset(client, ref)
        case "p", ScheduleRef() as schedule:
            return controls.pause_schedule(client, schedule)
        case "u", ScheduleRef() as schedule:
            return controls.resume_schedule(client, schedule)
        case "x", ScheduleRef() as schedule:
            return controls.run_schedule(client, schedule)
        case "d", WorkerRef() as worker:
            return controls.drain(client, worker)
    return _FOR_OTHER_ROWS.get(key)


def _ask_for_override(client: actors.Client, ref: LimitRef) -> Prompt[Action]:
    def accept(text: str) -> Action:
        if re.fullmatch(r"[^\s=]+", text) and text[0].isdigit():
            text = f"rate={text}" if "/" in text else f"cap={text}"
        given = parsing.settings(text, ("rate", "cap", "key"))
        target = ref._replace(key=given.get("key", ref.key))
        return controls.override(client, target, given.get("rate"), given.get("cap"))

    return Prompt(f"Override {ref}", _OVERRIDE_HELP, accept)


def hints(target: object) -> str:
    match target:
        case Scope(reason=HoldReason.PAUSE):
            return "u resume|c cancel"
        case Scope(reason=HoldReason.RATE | HoldReason.CAP):
            return "o override|p pause|c cancel"
        case Scope():
            return "p pause|u resume|o override|c cancel|r replay"
        case JobRef(state=State.SCHEDULED):
            return "x run now|c cancel"
        case JobRef(state=State.DEAD | State.CANCELLED) | DeadGroup():
            return "r replay"
        case JobRef() if target.state is not State.COMPLETED:
            return "c cancel"
        case LimitTarget():
            return "o override|u reset"
        case ScheduleRef():
            return "x run now|p pause|u resume"
        case WorkerRef():
            return "d drain"
    return ""
