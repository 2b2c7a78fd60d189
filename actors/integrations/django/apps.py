"""The app: it gives the database its tables, and checks the settings."""

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.management import CommandError
from django.db.models.signals import post_migrate, pre_migrate

import actors
from actors.client.on_connection import migrate_on
from actors.integrations.django.config import read_config
from actors.integrations.django.permissions import create_permissions


class ActorsConfig(AppConfig):
    name = "actors.integrations.django"
    label = "actors"

    def ready(self) -> None:
        # Before the project's migrations, so that those can enqueue.
        pre_migrate.connect(_migrate, sender=self)
        post_migrate.connect(create_permissions, sender=self)
        checks.register(_check_settings)


def _migrate(using: str, **_: Any) -> None:
    config = read_config()
    if using == config.alias:
        try:
            migrate_on(config.connection, config.schema)
        except actors.UpgradeBlocked as error:
            raise CommandError(str(error)) from None


def _check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        config = read_config()
        connection, *_named = config.connection, config.converter, config.headers, config.schedules
    except actors.ConfigError as error:
        return [checks.Error(str(error), id="actors.E001")]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if connection.vendor == "sqlite" and mode.upper() == "DEFERRED":
        warning = checks.Warning(
            "A transaction that reads before it writes will fail whenever a worker is writing.",
            hint=f'Put "transaction_mode": "IMMEDIATE" in the OPTIONS of {connection.alias!r}.',
            id="actors.W001",
        )
        return [warning]
    return []
