"""Every change is made in two requests: one shows what it will touch, and a post then makes it."""

import functools
import json
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from werkzeug.exceptions import BadRequest, NotFound

import actors
from actors.ops import actions, bulk, controls, jobs, log, parsing
from actors.ops.actions import Action
from actors.ops.limits import LimitRef, in_force
from actors.ops.targets import JobRef, ScheduleRef, Scope, WorkerRef
from actors.web.visit import Answer, Page, Redirect, Visit, address

_MOST_EDITED = 100_000
_ONE_OF_OUR_PAGES = re.compile(r"(\./|[a-z]+(/[0-9]+)?)(\?[\w=&%+.~-]*)?", re.ASCII)


class Field(NamedTuple):
    name: str
    label: str
    hint: str
    value: str = ""
    is_json: bool = False


@dataclass
class Dialog:
    title: str
    caveat: str
    button: str
    make_action: Callable[[Mapping[str, str]], Action]
    """From the form. It raises `ValueError` for what the user should correct."""
    back: str
    fields: Sequence[Field] = ()
    after: str | None = None
    """Where to go once it is done, if not back."""
    selection: bulk.Selection | None = None
    query: dict[str, object] = field(default_factory=dict)
    """What the post adds to the address."""

    @classmethod
    def of(cls, action: Action, button: str, back: str, **more: Any) -> "Dialog":
        return cls(f"{action.title}?", action.caveat, button, lambda _: action, back, **more)


async def page(visit: Visit, name: str) -> Answer:
    if name not in _DIALOGS:
        raise NotFound
    if empty := [each for each, text in visit.query.items() if not text]:
        raise BadRequest(f"The parameter {empty[0][:80]!r} is empty, and would match every job.")
    dialog = await _DIALOGS[name](visit)
    if not _ONE_OF_OUR_PAGES.fullmatch(back := visit.query.get("back", dialog.back)):
        raise BadRequest("The parameter 'back' is not the address of one of these pages.")
    complaint = ""
    if visit.form is not None:
        try:
            action = dialog.make_action(visit.form)
            done = await log.perform(visit.client, action, str(visit.access.user))
            return Redirect(address(dialog.after or back, done=done))
        except (ValueError, actors.DuplicateJob, actors.QueueFull) as error:
            complaint = str(error)
    values = {
        "dialog": dialog,
        "name": name,
        "back": back,
        "query": dict[str, object](visit.query.items()) | dialog.query,
        "typed": visit.form,
        "complaint": complaint,
    }
    return Page("dialog.html", values, 400 if complaint else 200)


# One job


async def _job(visit: Visit, *more: str) -> JobRef:
    visit.given("job", "back", *more)
    job_id = visit.required_number("job")
    for job in await jobs.summarize(visit.client, job_id):
        return JobRef(job.id, job.task, job.state)
    raise NotFound(f"There is no job {job_id}. It may have been pruned or purged.")


async def _cancel(visit: Visit) -> Dialog:
    job = await _job(visit)
    return Dialog.of(actions.cancel(visit.client, job), "Cancel the job", f"jobs/{job.id}")


async def _replay(visit: Visit) -> Dialog:
    job = await _job(visit, "from_step", "from_start", "only_failed")
    how: dict[str, object] = {x: True for x in ("from_start", "only_failed") if visit.number(x)}
    if step := visit.query.get("from_step"):
        how["from_step"] = step
    if len(how) > 1:
        raise BadRequest(f"Give only one of {' and '.join(how)}.")
    return Dialog.of(actions.replay(visit.client, job, **how), "Replay", f"jobs/{job.id}")


async def _run_now(visit: Visit) -> Dialog:
    job = await _job(visit)
    return Dialog.of(actions.run_now(visit.client, job), "Run now", f"jobs/{job.id}")


async def _purge(visit: Visit) -> Dialog:
    job = await _job(visit)
    return Dialog.of(actions.purge(visit.client, job), "Purge", f"jobs/{job.id}", after="jobs")


async def _signal(visit: Visit) -> Dialog:
    job = await _job(visit, "name")

    def make_action(form: Mapping[str, str]) -> Action:
        if not (name := form.get("name", "")):
            raise ValueError("Give the signal's name.")
        value = parsing.parse_json(form.get("value", "").strip() or "null")
        return actions.signal(visit.client, job, name, value)

    fields = [
        Field("name", "Name", "As the workflow's receive has it.", visit.query.get("name", "")),
        Field("value", "Value", 'JSON, such as true, 42 or "some text".', is_json=True),
    ]
    return Dialog(f"Send a signal to {job}", "", "Send", make_action, f"jobs/{job.id}", fields)


async def _enqueue_again(visit: Visit) -> Dialog:
    visit.need_payloads("edit arguments")
    job = await _job(visit)
    arguments = (await visit.client.job(job.id).info()).arguments
    if len(json.dumps(arguments, ensure_ascii=False)) > _MOST_EDITED:
        raise BadRequest(
            f"These arguments are over {_MOST_EDITED:,} characters, too many to edit here. "
            "Use `actors enqueue`."
        )

    def make_action(form: Mapping[str, str]) -> Action:
        edited = parsing.parse_json(form.get("arguments", ""))
        return actions.enqueue_again(visit.client, job, edited)

    text = json.dumps(arguments, ensure_ascii=False, indent=2)
    fields = [Field("arguments", "Arguments", "JSON. The worker checks their types.", text, True)]
    caveat = "The new job has the same queue, keys, priority and tags. This one stays as it is."
    return Dialog(f"Enqueue {job} again", caveat, "Enqueue", make_action, f"jobs/{job.id}", fields)


# All that match


async def _for_all(verb: str, button: str, visit: Visit) -> Dialog:
    given = visit.given(*jobs.FILTERS, "before", "back", "as_of", "floor", "jobs")
    filters, before = visit.filters(given), visit.number("before")
    if visit.form is None:
        selection = await bulk.select(visit.client, verb, filters, before)
    else:
        counted, floor = visit.required_number("jobs"), visit.number("floor") or 0
        selection = bulk.Selection(filters, counted, _instant(visit, "as_of"), floor, before)
    # An age such as 2h would mean other jobs by the time of the post.
    query: dict[str, object] = {
        x: filters[x].isoformat() for x in ("since", "until") if x in filters
    }
    query |= {"jobs": selection.jobs, "as_of": selection.as_of, "floor": selection.floor}
    back = address("jobs", **{name: given[name] for name in filters})
    action = bulk.act_on_all(visit.client, verb, selection)
    return Dialog.of(action, button, back, selection=selection, query=query)


def _instant(visit: Visit, name: str) -> float:
    seconds = visit.query.get(name, math.nan, type=float)
    if not math.isfinite(seconds):
        raise BadRequest(f"The parameter {name!r} must be a time, in seconds since 1970.")
    return seconds


# Pauses, limits, schedules and workers


def _names(visit: Visit, *names: str) -> list[str | None]:
    given = visit.given(*names, "back")
    if not any(parts := [given.get(name) for name in names]):
        raise BadRequest(f"Give at least one of {', '.join(names)}.")
    return parts


async def _pause(visit: Visit) -> Dialog:
    queue, task, key = _names(visit, "queue", "task", "key")
    return Dialog.of(controls.pause(visit.client, Scope(queue, task, key)), "Pause", "./")


async def _resume(visit: Visit) -> Dialog:
    queue, task, key = _names(visit, "queue", "task", "key")
    return Dialog.of(controls.resume(visit.client, Scope(queue, task, key)), "Resume", "./")


def _limit(visit: Visit) -> LimitRef:
    ref = LimitRef(*_names(visit, *LimitRef._fields))
    if not ref.is_valid:
        raise BadRequest("Give exactly one of limit, queue and task.")
    return ref


async def _override(visit: Visit) -> Dialog:
    ref = _limit(visit)

    def make_action(form: Mapping[str, str]) -> Action:
        rate, cap = (form.get(name, "").strip() or None for name in ("rate", "cap"))
        target = ref._replace(key=ref.key or form.get("key") or None)
        return controls.override(visit.client, target, rate, cap)

    unchanged = "Write none to lift it, or nothing to leave it as it is."
    fields = [
        Field("rate", "Rate", f"As in 100/m. {unchanged}"),
        Field("cap", "Cap", f"The most at once. {unchanged}"),
        *([] if ref.key else [Field("key", "Key", "Only for this key, such as one tenant.")]),
    ]
    now = in_force(ref, await visit.client.limits())
    caveat = f"{now} An override holds on all workers, across deploys, until it is reset."
    return Dialog(f"Override {ref}", caveat, "Override", make_action, "limits", fields)


async def _reset(visit: Visit) -> Dialog:
    ref = _limit(visit)
    return Dialog.of(controls.reset(visit.client, ref), "Reset", "limits")


async def _for_schedule(
    make: Callable[[actors.Client, ScheduleRef], Action], button: str, visit: Visit
) -> Dialog:
    visit.given("name", "back")
    return Dialog.of(make(visit.client, ScheduleRef(visit.required("name"))), button, "schedules")


async def _drain(visit: Visit) -> Dialog:
    visit.given("worker", "back")
    worker_id = visit.required_number("worker")
    for worker in (await visit.client.snapshot()).workers:
        if worker.id == worker_id:
            action = controls.drain(visit.client, WorkerRef(worker.id, worker.name))
            return Dialog.of(action, "Drain", "workers")
    raise NotFound(f"There is no worker {worker_id}. It may have stopped.")


_DIALOGS: dict[str, Callable[[Visit], Awaitable[Dialog]]] = {
    "cancel": _cancel,
    "replay": _replay,
    "run-now": _run_now,
    "purge": _purge,
    "signal": _signal,
    "enqueue-again": _enqueue_again,
    "cancel-all": functools.partial(_for_all, "cancel", "Cancel them"),
    "replay-all": functools.partial(_for_all, "replay", "Replay them"),
    "run-now-all": functools.partial(_for_all, "run-now", "Run them now"),
    "purge-all": functools.partial(_for_all, "purge", "Purge them"),
    "pause": _pause,
    "resume": _resume,
    "override": _override,
    "reset": _reset,
    "pause-schedule": functools.partial(_for_schedule, controls.pause_schedule, "Pause"),
    "resume-schedule": functools.partial(_for_schedule, controls.resume_schedule, "Resume"),
    "run-schedule": functools.partial(_for_schedule, controls.run_schedule, "Run now"),
    "drain": _drain,
}
