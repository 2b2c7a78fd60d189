"""Values of web frameworks and ORMs. A program that has such a value has imported its library."""

import sys
from typing import Any


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_lazy_text(value: Any) -> bool:
    """Whether this is what Django's `gettext_lazy` or `reverse_lazy` gives."""
    return _is_instance(value, "django.utils.functional", "Promise")


def advice_on_rows(value: Any) -> str | None:
    """What to pass instead, if this stands for rows that will have changed when the job runs."""
    if _is_instance(value, "django.db.models", "QuerySet"):
        return "is a query; pass a list of its primary keys, and load the rows in the task"
    if _is_instance(value, "django.db.models", "Model") or hasattr(value, "_sa_instance_state"):
        return "is a model instance; pass its primary key, and load it in the task"
    return None
