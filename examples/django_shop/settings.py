"""SQLite by default. Set PGDATABASE, with any of libpq's other variables, to use PostgreSQL."""

import os
from pathlib import Path

DEBUG = True
SECRET_KEY = "only for this example"
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["actors.integrations.django", "shop"]

# Each running job may hold a connection to the database.
ACTORS = {"WORKER": {"concurrency": 10}}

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
