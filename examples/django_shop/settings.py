"""SQLite by default. Set PGDATABASE, with any of libpq's other variables, to use PostgreSQL."""

import os
from pathlib import Path

DEBUG = True
SECRET_KEY = "only for this example"
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["actors.integrations.django", "shop"]
TIME_ZONE = "Europe/Helsinki"

ACTORS = {"SCHEDULES": "shop.schedules.SCHEDULES", "WORKER": {"concurrency": 10}}

if "SENTRY_DSN" in os.environ:
    import sentry_sdk

    sentry_sdk.init()  # A dead job is now an event, in the trace of its request.

if "PGDATABASE" in os.environ:
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
else:
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parent / "shop.db",
        # A transaction then waits for a worker's write, where it would otherwise fail.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
DATABASES = {"default": database}
