"""`actors worker --reload`: which files are watched, and the news that they were saved."""

import importlib.util
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

from actors.cli.modules import locate
from actors.integrations import needs_extra

with needs_extra("reload"):
    import watchfiles

# Changes are gathered for this long at most. A SQLite file beside the code never stops changing.
_GATHERING_MS = 300


def folders_of(targets: Sequence[str]) -> set[Path]:
    """The current folder, that of a `manage.py`, and those that the targets' packages are in."""
    folders = {Path.cwd()}
    if sys.argv[0].endswith("manage.py"):
        folders.add(Path(sys.argv[0]).resolve().parent)
    for target in targets:
        root, dotted = locate(target.partition(":")[0])
        folders.add(Path(root))
        with suppress(ImportError, ValueError):  # The worker says what is wrong with the name.
            spec = importlib.util.find_spec(dotted.partition(".")[0])  # This imports nothing.
            if spec and spec.submodule_search_locations:
                folders.update(map(Path, spec.submodule_search_locations))
            elif spec and spec.has_location and spec.origin:
                folders.add(Path(spec.origin).parent)
    return {each for each in folders if each.is_dir() and folders.isdisjoint(each.parents)}


async def watch(folders: set[Path]) -> AsyncIterator[list[str]]:
    """The Python files that have changed, each time that some have."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    async for changes in watchfiles.awatch(
        *folders,
        watch_filter=watchfiles.PythonFilter(),
        debounce=_GATHERING_MS,
        ignore_permission_denied=True,
    ):
        files = sorted({path for _, path in changes})
        for file in files:
            # Python would take a second save within one second, of the same size, for the first.
            with suppress(OSError):
                os.remove(importlib.util.cache_from_source(file))
        yield [os.path.relpath(file) for file in files]
