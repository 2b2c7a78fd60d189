"""A program copied from the released manual still runs, though the manual has moved on."""

import sys

import pytest

from tests.compat.release import COMMITS, released
from tests.docs import test_docs


def changed_programs():
    """The released programs that are not in today's manual, whose own test runs the rest."""
    current = {block.values[0] for block in test_docs.blocks("python")}
    for version in reversed(COMMITS):
        manual = released(version, "README.md", "docs")
        for page in [name for name in manual.namelist() if name.endswith(".md")]:
            blocks = test_docs.FENCE.findall(manual.read(page).decode())
            for number, (language, code) in enumerate(blocks, 1):
                if language == "python" and code not in current:
                    current.add(code)
                    yield pytest.param(code, id=f"{version}-{page}-{number}")


@pytest.mark.parametrize("code", list(changed_programs()))
def test_a_released_program_runs(code, tmp_path):
    if sys.version_info >= (3, 14) and "\nimport trio_asyncio\n" in code:
        pytest.skip("a plain import of trio_asyncio fails on 3.14, which 0.1.0 did not support")
    test_docs.test_program_runs(code, tmp_path)
