"""From samples to medians, ratios and a table."""

import operator
import os
import platform
import sqlite3
import statistics

from rich import box
from rich.console import Console
from rich.table import Table

VERDICT_STYLES = {"aim": "bold green", "pass": "green", "miss": "red", "error": "bold red"}


def machine():
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},"
        f" SQLite {sqlite3.sqlite_version}"
    )


def summarize(row, samples):
    ours = _medians(row.ours, samples)
    others = [_medians(each, samples) for each in row.against]
    context = [_medians(each, samples) for each in row.context]
    result = {"name": row.name, "unit": row.unit, "sense": row.sense, "pass": row.passes}
    result |= {"aim": row.aim, "ours": ours, "others": [*filter(None, others + context)]}
    result["absolute"] = row.absolute
    best = min if row.sense == "sooner" else max
    result["against"] = against = best(filter(None, others), key=_value, default=None)
    if not (ours and all(others)):  # without every peer, the best one is unknown
        return result | {"ratio": None, "verdict": "error"}
    ratio = _value(ours) / _value(against) if against else None
    if row.sense == "sooner":
        ratio = 1 / ratio
    judged = _value(ours) if row.absolute else ratio
    return result | {"ratio": ratio, "verdict": _verdict(row, judged, ours["figures"])}


def show(results, rounds, quick):
    caption = f"Medians of {rounds} alternating round(s). {machine()}."
    if quick:
        caption += " Quick: a tenth of the jobs that the names say."
    table = Table("Row", box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for heading in ("Ours", "Against", "", "Ratio", "Pass", "Aim", "Commits/job", ""):
        table.add_column(heading, justify="right" if heading else "left")
    for result in results:
        ours, against, verdict = result["ours"], result["against"], result["verdict"]
        commits = ours and ours["figures"].get("commits")
        bound = "≤" if result["sense"] == "at most" else ""
        times = "" if result["absolute"] else "x"
        table.add_row(
            result["name"],
            _figure(ours, result["unit"]),
            _figure(against, result["unit"]),
            against["label"] if against else "",
            f"{result['ratio']:.2f}x" if result["ratio"] else "",
            f"{bound}{result['pass']}{times}" if result["pass"] else "",
            f"{result['aim']}{times}" if result["aim"] else "",
            "" if commits is None else f"{commits:.4f}",
            f"[{VERDICT_STYLES[verdict]}]{verdict}[/]" if verdict else "",
        )
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 150  # rich would fold a log to 80 columns
    console.print(table)
    for result in results:
        if notes := _notes(result):
            console.print(f"[bold]{result['name']}[/]: {'; '.join(notes)}", soft_wrap=True)


def _medians(case, samples):
    if not (taken := samples[case]):
        return None
    figures = {}
    for name, first in taken[0].items():
        values = [sample[name] for sample in taken]
        if isinstance(first, list):
            figures[name] = [statistics.median(column) for column in zip(*values, strict=True)]
        else:
            figures[name] = statistics.median(values)
    return {"label": case.label, "figures": figures, "samples": [s["value"] for s in taken]}


def _value(side):
    return side["figures"]["value"]


def _verdict(row, judged, figures):
    if row.passes is None:
        return ""
    if row.idle_under and figures["idle % of a core"] >= row.idle_under:
        return "miss"
    meets = operator.le if row.sense == "at most" else operator.ge
    if not meets(judged, row.passes):
        return "miss"
    return "aim" if row.aim and meets(judged, row.aim) else "pass"


def _notes(result):
    """What has no column: further figures of ours, and peers that are many or have some too."""
    notes = _extras(result["ours"]) if result["ours"] else []
    if len(result["others"]) > 1 or result["absolute"]:
        for side in result["others"]:
            notes.append(
                ", ".join([f"{side['label']} {_figure(side, result['unit'])}", *_extras(side)])
            )
    return notes


def _extras(side):
    figures = side["figures"].items()
    return [f"{name} {_number(n)}" for name, n in figures if name not in ("value", "commits")]


def _figure(side, unit):
    return f"{_number(_value(side))}{unit}" if side else ""


def _number(number):
    if isinstance(number, list):
        return " ".join(map(_number, number))
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
