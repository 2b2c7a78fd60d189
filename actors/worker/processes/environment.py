"""What a new child takes over from its worker: the main script, Django's set-up and logging.

A child is a fresh interpreter, since a fork would copy the locks of the worker's threads, held.
"""

import logging
import multiprocessing.spawn  # This also lets the worker find `__mp_main__`, a child's main module.
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from actors.model.errors import ConfigError
from actors.worker.processes import pickling

_IMPORTING_SCRIPT = "_ACTORS_IMPORTING_SCRIPT"


class Environment:
    """Made in the worker, and applied in each child."""

    def __init__(self) -> None:
        if script := os.environ.get(_IMPORTING_SCRIPT):
            raise ConfigError(
                f"a child process imports {script} for its tasks, and that started a worker; "
                'put the code that does so under `if __name__ == "__main__":`'
            )
        self._argv = sys.argv
        self._script = _describe_script()
        self._django = _describe_django()
        self._levels = {logger.name: logger.level for logger in _loggers() if logger.level}
        self._root_level = logging.root.level

    def apply(self, import_tasks: Callable[[], Any], log_handler: logging.Handler) -> Any:
        sys.argv = self._argv
        sys.modules["__main__"] = _Script(self._script)
        logging.root.addHandler(log_handler)
        try:
            if self._django:
                return _import_with_django(self._django, import_tasks)
            return import_tasks()
        finally:
            self._send_all_records_to(log_handler)

    def _send_all_records_to(self, handler: logging.Handler) -> None:
        """Imports may have set up the worker's handlers again, which would write each twice."""
        for logger in _loggers():
            logger.handlers, logger.propagate, logger.disabled = [], True, False
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        logging.root.handlers = [handler]
        logging.root.setLevel(self._root_level)


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [each for each in known if isinstance(each, logging.Logger)]


# The main script


def _describe_script() -> dict[str, str]:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return {"init_main_from_name": spec.name}
    if file := getattr(main, "__file__", None):
        return {"init_main_from_path": os.path.abspath(file)}
    return {}


class _Script(ModuleType):
    """Stands for the worker's `__main__`, and runs that only if something in it is asked for."""

    def __init__(self, script: dict[str, str]) -> None:
        super().__init__("__main__")
        self._script = script

    def __getattr__(self, name: str) -> Any:
        if self._script and not name.startswith("__"):
            script, self._script = self._script, {}
            [os.environ[_IMPORTING_SCRIPT]] = script.values()
            try:
                multiprocessing.spawn.prepare(script)
            finally:
                del os.environ[_IMPORTING_SCRIPT]
        if (main := sys.modules["__main__"]) is self:
            raise AttributeError(
                f"{name!r} is in a __main__ that cannot be imported, such as a prompt or a "
                "notebook; move it to a module of its own, and import it from there"
            )
        return getattr(main, name)


# Django


def _describe_django() -> dict[str, Any]:
    if "django.apps" not in sys.modules or not sys.modules["django.apps"].apps.ready:
        return {}
    settings = sys.modules["django.conf"].settings
    if module := getattr(settings, "SETTINGS_MODULE", None):
        # Django's test runner changes these in place, and a child must not reach the real ones.
        return {"module": module, "settings": {"DATABASES": settings.DATABASES}}
    given = {
        name: getattr(settings, name) for name in dir(settings) if settings.is_overridden(name)
    }
    kept = {name: value for name, value in given.items() if name.isupper()}
    return {"settings": {name: value for name, value in kept.items() if pickling.has_pickle(value)}}


def _import_with_django(described: dict[str, Any], import_tasks: Callable[[], Any]) -> Any:
    import django
    from django.conf import settings

    if module := described.get("module"):
        os.environ["DJANGO_SETTINGS_MODULE"] = module
        settings.DATABASES = described["settings"]["DATABASES"]
        django.setup()
        return import_tasks()
    # The program calls `settings.configure()`. It may do that again as it is imported.
    settings.configure(**described["settings"])
    vars(settings)["configure"] = lambda *args, **kwargs: None
    django.setup()
    return import_tasks()
