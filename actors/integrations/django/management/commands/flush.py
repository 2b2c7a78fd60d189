"""`manage.py flush`, which also runs after each `TransactionTestCase`.

Django's own command empties only the tables of models. It would leave jobs behind that refer to
rows that are gone, and one test's jobs would run in the next.
"""

from typing import Any

from django.core.management.commands import flush
from django.db.models.signals import post_migrate

from actors.client.on_connection import empty_on
from actors.integrations.django.config import read_config


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        is_confirmed = not options["interactive"]

        # Django's command asks its question itself, and this signal is the only sign of a yes.
        def on_flushed(**_: Any) -> None:
            nonlocal is_confirmed
            is_confirmed = True

        post_migrate.connect(on_flushed)
        try:
            super().handle(**options)
        finally:
            post_migrate.disconnect(on_flushed)
        config = read_config()
        if is_confirmed and options["database"] == config.alias:
            empty_on(config.connection, config.schema)
