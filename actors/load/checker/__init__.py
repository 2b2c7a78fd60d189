"""The checker: does the history keep the queue's promises?

Handlers see their own start and end, which lie inside the claim. So caps and order are checked
exactly, while rates and cancels, which count claims, allow the scenario's `slack`.
"""

from collections.abc import Mapping
from enum import StrEnum

import actors
from actors.load.checker import jobs, limits, order, workflows
from actors.load.checker.evidence import Evidence
from actors.load.record import History
from actors.load.scenario import Scenario


class Invariant(StrEnum):
    ENDED = "Every acknowledged job ended, once"
    REPEATS = "A job ran twice only where a fault explains it"
    CAPS = "No cap was passed"
    RATES = "No rate was passed"
    EARLY = "No job started early"
    DEPENDENCIES = "No job started before its dependencies"
    FINALIZE = "Each finalize followed all its children"
    CANCEL = "Nothing of a cancelled tree started afterwards"
    STOPS = "No SIGTERM counted as a crash"
    COSTS = "No named limit was passed"
    ORDER = "Each ordered key ran its jobs in turn"
    STEPS = "No stored step ran again"
    SIGNALS = "Each signal was taken once, in order"
    WAITERS = "No workflow was left asleep"
    PAYMENTS = "Each completed job paid once, and no other paid"


class Checker:
    def __init__(
        self, scenario: Scenario, policies: Mapping[str, actors.TaskPolicy], history: History
    ) -> None:
        self._run = Evidence(scenario, policies, history)

    def violations(self) -> dict[Invariant, list[str]]:
        """For each invariant that the scenario puts to the test."""
        run = self._run
        found = {
            Invariant.ENDED: list(jobs.ended(run)),
            Invariant.REPEATS: list(jobs.repeats(run)),
            Invariant.CAPS: [*limits.caps(run), *limits.batch_sizes(run)],
            Invariant.RATES: [*limits.rates(run), *limits.budgets(run)],
            Invariant.EARLY: list(jobs.early(run)),
            Invariant.DEPENDENCIES: list(jobs.dependencies(run)),
            Invariant.FINALIZE: list(jobs.finalizes(run)),
            Invariant.CANCEL: list(jobs.cancels(run)),
        }
        if any(fault.kind == "term" for fault in run.scenario.faults):
            found[Invariant.STOPS] = list(jobs.crashes(run))
        if any(policy.limits for policy in run.policies.values()):
            found[Invariant.COSTS] = list(limits.named_limits(run))
        if any(policy.ordered for policy in run.policies.values()):
            found[Invariant.ORDER] = list(order.turns(run))
        if any(spec.workflow for spec in run.scenario.tasks.values()):
            found |= {
                Invariant.STEPS: list(workflows.steps(run)),
                Invariant.SIGNALS: list(workflows.signals(run)),
                Invariant.WAITERS: list(workflows.waiters(run)),
                Invariant.PAYMENTS: list(workflows.payments(run)),
            }
        return found

    def exempt(self) -> int:
        """How many attempts were spared some check."""
        return self._run.exempt()
