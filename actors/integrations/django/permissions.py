"""The permissions for the web page. Django makes them only for models, and the app has none."""

from typing import Any

from django.apps import apps as installed_apps
from django.db import DEFAULT_DB_ALIAS, router

_PERMISSIONS = {
    "view_jobs": "Can see the page of jobs",
    "view_payloads": "Can see jobs' arguments, results, logs and errors",
    "steer_jobs": "Can cancel, replay, pause and otherwise change jobs",
}


def create_permissions(apps: Any = installed_apps, using: str = DEFAULT_DB_ALIAS, **_: Any) -> None:
    try:
        content_type = apps.get_model("contenttypes", "ContentType")
        permission = apps.get_model("auth", "Permission")
    except LookupError:  # The project has no users, or their tables are yet to be made.
        return
    if router.allow_migrate_model(using, permission):
        jobs, _made = content_type.objects.using(using).get_or_create(
            app_label="actors", model="job"
        )
        for codename, name in _PERMISSIONS.items():
            permission.objects.using(using).get_or_create(
                content_type=jobs, codename=codename, defaults={"name": name}
            )
