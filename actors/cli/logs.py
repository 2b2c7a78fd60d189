"""The worker's log on standard error."""

import logging

from actors.cli.exits import safe

LEVELS = ("debug", "info", "warning", "error")

log = logging.getLogger("actors")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Later lines are indented, so that a job's error text cannot pass for a record.
        return "\n    ".join(map(safe, super().format(record).split("\n")))


def start_logging(level: str) -> None:
    """Does little if the user's module has set up logging already."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)-7s [%(process)d] %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    log.setLevel(level.upper())
    # At debug level these log every statement and callback, with jobs' arguments.
    for library in ("aiosqlite", "asyncio", "trio_asyncio"):
        logging.getLogger(library).setLevel(logging.WARNING)
