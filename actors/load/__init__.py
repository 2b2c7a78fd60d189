"""Scripted load tests on real processes, with a check that nothing was lost.

scenario -> run (scratch store, fleet, producers, faults) -> record -> checker -> report
"""

from actors.load.checker import Invariant
from actors.load.fleet import LoadError
from actors.load.reading import parse_scenario, read_scenario
from actors.load.render import render_report
from actors.load.report import Report, Verdict
from actors.load.run import Status, run_scenario
from actors.load.scenario import Scenario

__all__ = [
    "Invariant",
    "LoadError",
    "Report",
    "Scenario",
    "Status",
    "Verdict",
    "parse_scenario",
    "read_scenario",
    "render_report",
    "run_scenario",
]
