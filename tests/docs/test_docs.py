"""The manual's programs run, its links lead somewhere, and it keeps up with the code."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import actors
from actors.model.states import TRANSITIONS
from actors.tasks.task import CallOptions

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Loading every plugin that is installed would take longer than the program.
PYTEST = [
    "-m",
    "pytest",
    "-q",
    "--disable-plugin-autoload",
    "-p",
    "pytest_trio.plugin",
    "-o",
    "trio_mode=true",
]


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for match in FENCE.finditer(text):
            if match[1] == language:
                line = text.count("\n", 0, match.start()) + 1
                yield pytest.param(match[2], id=f"{page.name}:{line}")


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", list(blocks("python")))
def test_program_runs(code, tmp_path):
    (tmp_path / "program.py").write_text(code)
    is_test = re.search(r"^(async )?def test_", code, re.MULTILINE)
    runner = PYTEST if is_test else []
    command = [sys.executable, *runner, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    # A comment after a print says what it prints.
    for promised in re.findall(r"\bprint\(.*\)  # prints: (.*)", code):
        assert promised in done.stdout.splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        parts = urlsplit(link)
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        # The suite also runs away from the checkout, beside a copy of the manual alone.
        copied = target.is_relative_to(ROOT / "docs") or target.is_relative_to(ROOT / "examples")
        if parts.scheme or not (copied or target in PAGES or (ROOT / "actors").exists()):
            continue
        wants_anchor = parts.fragment and target.suffix == ".md"
        if not target.exists() or (wants_anchor and parts.fragment not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_design_shows_the_real_state_diagram():
    moves = (f"    {old} --> {new}: {cause}" for (old, new), cause in TRANSITIONS.items())
    assert "\n".join(["stateDiagram-v2", *moves]) in (ROOT / "docs" / "design.md").read_text()


def test_the_reference_has_every_public_name_and_option():
    quoted = " ".join(re.findall(r"`([^`\n]+)`", prose(ROOT / "docs" / "reference.md")))
    names = {*actors.__all__, *CallOptions.__annotations__, *actors.WorkerOptions.__annotations__}
    for kind in (getattr(actors, name) for name in actors.__all__):
        if hasattr(kind, "__dataclass_fields__"):
            names |= {each.name for each in fields(kind) if each.repr and each.name[0] != "_"}
    for kind in (actors.Client, actors.Job, actors.Worker, actors.JobContext, actors.Children):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    assert names - set(re.findall(r"\w+", quoted)) == set()
