"""The worker's log: on standard error, unless the application's own handlers take it.

The application may set up logging when its module is imported, or in its set-up function. Until
both have run the root logger gets no handler of ours, since `logging.basicConfig` does nothing
once it has one.
"""

import logging

import actors
from actors.cli.exits import safe_lines

LEVELS = ("debug", "info", "warning", "error")

log = logging.getLogger("actors")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job_id, task = vars(record).get("job_id"), vars(record).get("task")
        # The worker's own records name their jobs already.
        job = f"job {job_id} ({task}): " if job_id and task and record.name != log.name else ""
        at = self.formatTime(record)
        return f"{at} {record.levelname:7} [{record.process}] {job}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        # Later lines are indented, so that a job's error text cannot pass for a record.
        return "\n    ".join(safe_lines(super().format(record)))


class WorkerLog:
    """`level` is that of `--log-level`, which wins over the application's where it is given."""

    def __init__(self, level: str | None) -> None:
        self._level = level.upper() if level else None
        self._handler = logging.StreamHandler()
        self._handler.setFormatter(_Formatter())
        self._handler.addFilter(self._has_no_other_handler)
        self._handler.addFilter(actors.JobLogFilter(missing=None))

    def start(self) -> None:
        """Call this once the application's module is imported."""
        logging.lastResort = self._handler
        if not logging.root.handlers:
            logging.root.setLevel(self._level or logging.INFO)
        self._set_levels()

    def finish_set_up(self) -> None:
        """Call this once the application's set-up function has run too."""
        # With no handler here, a job's first `logging.info(...)` would add one in another format.
        if not logging.root.handlers:
            logging.root.addHandler(self._handler)
        self._set_levels()

    def _set_levels(self) -> None:
        log.disabled = False  # By default, dictConfig and fileConfig disable existing loggers.
        log.setLevel(self._level or log.level or logging.INFO)
        # At debug level these log every statement and callback, with jobs' arguments.
        for library in ("aiosqlite", "asyncio", "trio_asyncio"):
            logging.getLogger(library).setLevel(logging.WARNING)

    def _has_no_other_handler(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            for handler in logger.handlers:
                writes = handler is not self._handler and type(handler) is not logging.NullHandler
                if writes and record.levelno >= handler.level:
                    return False
            logger = logger.parent
        return True
