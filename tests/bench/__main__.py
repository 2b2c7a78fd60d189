"""Measure actors beside its peers, and beside its own plain case, and print the ratios."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from tests.bench import harness, report
from tests.bench.rows import ROWS
from tests.bench.slow_disk import slow_syncs


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--rounds", type=int, metavar="N", help="default 3; 1 for long and wide")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="SUBSTRING",
        help="rows whose name holds one of these; long and wide rows need that word in it",
    )
    parser.add_argument("--quick", action="store_true", help="one round, a tenth of the jobs")
    parser.add_argument("--slow-disk", type=float, metavar="MS", help="add this to every sync")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every sample here")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    options = parser.parse_args()

    if options.list:
        print(*(row.name for row in ROWS), sep="\n")
        return 0
    rows = [row for row in ROWS if row.chosen_by(options.only or [""])]
    if not rows:
        parser.error(f"no row matches {options.only}; see --list")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = options.rounds or (1 if options.quick or all(row.group for row in rows) else 3)

    cases = list(dict.fromkeys(case for row in rows for case in row.cases))
    with slow_syncs(options.slow_disk) if options.slow_disk else contextlib.nullcontext():
        samples, errors = harness.run(cases, rounds, shrink=10 if options.quick else 1)
    results = [report.summarize(row, samples) for row in rows]
    report.show(results, rounds, options.quick)
    if options.json:
        document = {"machine": report.machine(), "quick": options.quick, "rows": results}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    # A missed target is a finding. Only a measurement that could not be taken is a failure.
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
