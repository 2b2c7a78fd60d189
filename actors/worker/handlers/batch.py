"""One call of a batch task's function, which is an attempt at each job of the batch.

To the rest of the worker it is one attempt at the first job, the leader. That job's outcome carries
those of the others, and `store/finish.py` takes them apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

from actors.model.errors import PayloadError
from actors.model.logs import NewLine, NewLines
from actors.model.work import NOTHING_UNUSUAL, Claim, Ending, Outcome, Report
from actors.tasks.batch_task import BatchTask
from actors.tasks.task import AnyTask
from actors.worker.attempts import failures
from actors.worker.attempts.failures import UnfitPayload
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers.attempt import Attempt, Runner


class BatchAttempt(Attempt):
    task: BatchTask[Any, Any, Any]

    def __init__(
        self,
        claim: Claim,
        task: AnyTask,
        runner: Runner | None,
        context: WorkerContext,
    ) -> None:
        super().__init__(claim, task, runner, context)
        self.batch = claim.jobs()
        self.errors: dict[int, BaseException] = {}
        """By job, for those that have failed by themselves."""

    def read_call(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """A job whose row cannot be read is left out."""
        read_row, codec = self.task.parameters.read_row, self.context.codec
        rows, readable = [], []
        for claim in self.claim.jobs():
            try:
                if claim.phase:
                    raise self._missing_function(claim)
                rows.append(read_row(claim.arguments or "", codec))
                readable.append(claim)
            except PayloadError as error:
                self.errors[claim.id] = failures.unfit_arguments(error)
        self.batch = readable
        if not rows:
            raise UnfitPayload(str(self.errors[self.claim.id]))
        return self.task.function, (rows,), {}

    def returned(self, value: Any) -> Outcome:
        self.has_returned = True
        if value is None:
            results = dict.fromkeys(self.batch, "null")
        elif isinstance(value, list | tuple) and len(value) == len(self.batch):
            results = self._write_results(value)
        else:
            return self.raised(self._misfit(value))
        call = super().outcome(Ending.COMPLETED)
        ending, rest = Ending.COMPLETED, (None, call.duration, *NOTHING_UNUSUAL)
        outcomes = {
            claim: tuple.__new__(Outcome, (claim, ending, result, *rest))  # As in `Attempt`.
            for claim, result in results.items()
        }
        # A service that has dealt with some of the rows is not down.
        return self._join(call, outcomes, may_be_unhealthy=not results)

    def _failed(self, cause: BaseException) -> Outcome:
        call = super().outcome(Ending.FAILED)
        failing = [(claim, cause) for claim in self.batch]
        return self._join(call, self._judge(call, failing), may_be_unhealthy=True)

    def outcome(self, ending: Ending, result: str | None = None) -> Outcome:
        """The same ending for all."""
        call = super().outcome(ending)
        outcomes = {x: Outcome(x, ending, None, None, call.duration) for x in self.batch}
        return self._join(call, outcomes, may_be_unhealthy=False)

    def _write_results(self, items: Sequence[Any]) -> dict[Claim, str]:
        """The JSON of each result. An item that is an error, or has none, goes to `errors`."""
        task, write_result = self.task, self.context.codec.write_result
        results = {}
        for claim, item in zip(self.batch, items, strict=True):
            if isinstance(item, BaseException):
                self.errors[claim.id] = item
                continue
            try:
                results[claim] = write_result(item, task.value_type, task.name)
            except PayloadError as error:
                self.errors[claim.id] = UnfitPayload(str(error))
        return results

    def _misfit(self, value: Any) -> UnfitPayload:
        is_list = isinstance(value, list | tuple)
        given = f"{len(value)} results" if is_list else f"a {type(value).__name__}"
        return UnfitPayload(
            f"task {self.task.name!r} returned {given} for {len(self.batch)} rows; "
            "return a list with a result or an exception for each row, in order, or else None"
        )

    def _judge(
        self, call: Outcome, failing: Sequence[tuple[Claim, BaseException]]
    ) -> dict[Claim, Outcome]:
        """Jobs with the same error and attempt get the same delay, and so come back together."""
        retry = self.task.policy.retry
        verdicts: dict[tuple[int, int], Outcome] = {}
        outcomes = {}
        for claim, error in failing:
            if (case := (id(error), claim.failures)) not in verdicts:
                failed = Outcome(claim, Ending.FAILED, None, None, call.duration)
                try:
                    verdicts[case] = failures.judge(failed, error, retry)
                except Exception as trouble:  # The error is the handler's, and may break any rule.
                    verdicts[case] = failures.judge(failed, trouble, retry)
            outcomes[claim] = self.keep_if_last(verdicts[case]._replace(claim=claim), error)
        return outcomes

    def _join(
        self, call: Outcome, outcomes: dict[Claim, Outcome], *, may_be_unhealthy: bool
    ) -> Outcome:
        """The leader's outcome, with those of the others, and what the call reported."""
        jobs = self.claim.jobs()
        if len(outcomes) < len(jobs):
            failing = [(each, self.errors[each.id]) for each in jobs if each not in outcomes]
            outcomes |= self._judge(call, failing)
            for error in self.errors.values():
                failures.release_frames(error)
        # One call counts once against a breaker.
        in_order = [outcomes[each] for each in jobs]
        unhealthy = [place for place, each in enumerate(in_order) if each.unhealthy]
        for place in unhealthy[may_be_unhealthy:]:
            in_order[place] = in_order[place]._replace(unhealthy=False)
        leader, *others = in_order
        if self.logger:
            others = self._with_pointers_to_log(others)
        return leader._replace(report=call.report, others=tuple(others))

    def _with_pointers_to_log(self, others: list[Outcome]) -> list[Outcome]:
        """A copy of the whole log for each job could be a million lines."""
        text = f"ran in a batch of {len(others) + 1}, whose log is with job {self.claim.id}"
        lines = NewLines([NewLine(1, self.context.store.clock.date(), "INFO", text)])
        return [each._replace(report=Report(each.claim, lines=lines)) for each in others]
