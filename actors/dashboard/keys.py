"""Which change each key makes to the selected row, and which keys the footer offers for it."""

from collections.abc import Iterable

import actors
from actors import HoldReason, State
from actors.dashboard import actions, controls
from actors.dashboard.actions import Action
from actors.dashboard.feed import DeadGroup
from actors.dashboard.prompt import Prompt
from actors.dashboard.targets import JobRef, LimitTarget, ScheduleRef, Scope, WorkerRef


def plan(
    key: str, client: actors.Client, target: object, holds: Iterable[actors.Hold]
) -> Action | Prompt[Action] | str | None:
    """A string is a hint that the key is for another kind of row. None is for an unused key."""
    match key, target:
        case "p", ScheduleRef() as schedule:
            return controls.pause_schedule(client, schedule)
        case "u", ScheduleRef() as schedule:
            return controls.resume_schedule(client, schedule)
        case "x", ScheduleRef() as schedule:
            return controls.run_schedule(client, schedule)
        case "u", LimitTarget() as limit:
            return controls.reset(client, limit)
        case "u", _:
            return actions.resume(client, target, holds)
    others = {"c": actions.cancel, "r": actions.replay, "p": actions.pause, "x": actions.run_now}
    if key in others:
        return others[key](client, target)
    if key == "d":
        return controls.drain(client, target)
    return controls.override(client, target) if key == "o" else None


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
