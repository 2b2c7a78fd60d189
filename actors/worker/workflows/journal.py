"""One attempt's copy of its job's stored steps, and its way of adding to them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import trio

from actors.model.errors import Contended, JobLost, PayloadError, StoreAway
from actors.model.steps import MAX_STEPS, MAX_STEPS_BYTES, Step, StepKey, StepKind
from actors.model.work import Claim, NewJob
from actors.store.store import Store
from actors.store.workflows.requests import Check, Load, Request, Save, advance
from actors.support.concurrency import despite_cancel

# A step whose work is done is still stored after a cancel, or that work would be done again.
_SAVE_GRACE = 2.0


class Journal:
    def __init__(self, store: Store, claim: Claim, gives_up: Callable[[], bool]) -> None:
        self._store = store
        self._claim = claim
        self._gives_up = gives_up
        self._steps: dict[StepKey, Step] = {}
        self._loading: trio.Event | None = None
        self._is_loaded = False
        self._loaded: Sequence[Step] = ()
        self._next_ordinal = self._bytes = 0

    async def find(self, key: StepKey) -> Step | None:
        while not self._is_loaded:
            await self._load()
        return self._steps.get(key)

    def read_again(self) -> None:
        """At the next `find`. What this run has stored then counts as an earlier run's."""
        self._is_loaded = False

    def stored(self) -> Iterable[Step]:
        """Those that earlier runs stored."""
        return self._loaded

    def new(self, key: StepKey, kind: StepKind) -> Step:
        """A step that is yet to be stored."""
        self._next_ordinal += 1
        return Step(self._claim.id, *key, self._next_ordinal, kind.value)

    def check_room(self, more_bytes: int = 0, more_steps: int = 1) -> None:
        if len(self._steps) + more_steps > MAX_STEPS:
            raise PayloadError(
                f"a job can store {MAX_STEPS:,} steps at most; hand the rest to a new job"
            )
        if self._bytes + more_bytes > MAX_STEPS_BYTES:
            raise PayloadError(
                f"a job's steps can store {MAX_STEPS_BYTES:,} bytes at most; "
                "keep large data elsewhere and return a reference to it"
            )

    def has_later_steps(self, step: Step) -> bool:
        return any(each.ordinal > step.ordinal for each in self._steps.values())

    def has_steps_beside(self, wait: Step) -> bool:
        """Whether any other began or ended after this one began, or has not ended."""
        others = (each for each in self._steps.values() if each.key != wait.key)
        return self.has_later_steps(wait) or any(
            each.is_open or (each.ended_at or 0) > wait.began_at for each in others
        )

    async def save(self, step: Step) -> None:
        request = Save(self._claim.origin.token, step)
        await despite_cancel(lambda: self._write(request, len(step.value or "")), _SAVE_GRACE)

    async def check(self, wait: Step, seconds: float | None, children: Sequence[NewJob]) -> Step:
        """Store the wait if it is new, and return it as it now stands."""
        request = Check(self._claim.origin.token, wait, seconds, children)
        return await self._write(request, sum(len(child.arguments) for child in children))

    async def _load(self) -> None:
        if self._loading is not None:
            await self._loading.wait()
            return
        loading = self._loading = trio.Event()
        try:
            self._loaded = await self._ask(Load(self._claim.id), 0)
            for step in self._loaded:
                self._keep(step)
                self._next_ordinal = max(self._next_ordinal, step.ordinal)
            self._is_loaded = True
        finally:
            self._loading = None
            loading.set()

    async def _write(self, request: Save | Check, size: int) -> Step:
        step: Step | None = await self._ask(request, size)
        if step is None:
            raise JobLost(f"job {self._claim.id} no longer belongs to this attempt")
        self._keep(step)
        return step

    def _keep(self, step: Step) -> None:
        old = self._steps.get(key := step.key)
        self._steps[key] = step
        self._bytes += len(step.value or "") - (len(old.value or "") if old else 0)

    async def _ask(self, request: Request, size: int) -> Any:
        """An outage costs no attempt: this outlasts it, as the worker does."""
        while True:
            try:
                [answer] = await self._store.write_joined(advance, [request], size)
            except (StoreAway, Contended):
                if self._gives_up():
                    raise
                await trio.lowlevel.checkpoint()
            else:
                return answer
