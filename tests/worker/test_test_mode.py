"""Test mode is a clock and a driver, so the simulation runs the very code that users do."""

import re
from pathlib import Path

import actors


def test_no_other_code_knows_of_it():
    root = Path(actors.__file__).parent
    signs = re.compile(r"trio\.testing|MockClock|MemoryDriver|VirtualClock[^`]|drivers\.memory")
    found = {x.relative_to(root) for x in root.rglob("*.py") if signs.search(x.read_text("utf-8"))}
    assert {x for x in found if x.parts[0] != "testing"} == {Path("store/drivers/memory.py")}
