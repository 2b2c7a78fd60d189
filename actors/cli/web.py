"""`actors web`."""

import functools
import re
import secrets
import sys
from collections.abc import Collection

import click
import trio

import actors
from actors.cli import options, passwords
from actors.cli.exits import Failure, note
from actors.cli.options import Database, in_trio, with_database
from actors.cli.probes.address import Address, address, listen_on
from actors.cli.worker.stopping import SIGNALS
from actors.client.blocking import wrap
from actors.integrations import needs_extra

LOOPBACK = "127.0.0.1:8080"


def _token(text: str) -> str:
    passwords.remember(text)
    if not re.fullmatch(r"[\w.~-]{16,200}", text, re.ASCII):
        raise click.BadParameter("it must be at least 16 letters, digits, dashes or underscores")
    return text


@click.command()
@with_database
@click.option("--listen", type=address, default=LOOPBACK, show_default=True, metavar="HOST:PORT")
@click.option(
    "--token",
    type=_token,
    envvar="ACTORS_WEB_TOKEN",
    show_envvar=True,
    metavar="TEXT",
    help="Instead of a random one. It is not printed.",
)
@click.option(
    "--host",
    "hosts",
    type=options.name,
    multiple=True,
    metavar="NAME",
    help="A name that it is reached by, beside localhost. May be repeated.",
)
@click.option("--read-only", is_flag=True, help="Allow no actions.")
@click.option("--no-payloads", is_flag=True, help="Hide arguments, results, logs and error text.")
@in_trio
async def web(
    database: Database,
    listen: Address,
    token: str | None,
    hosts: tuple[str, ...],
    read_only: bool,
    no_payloads: bool,
) -> None:
    """Serve the web page and /metrics, to whoever has the token."""
    with trio.open_signal_receiver(*SIGNALS) as signals:
        async with database.open() as client, actors.unwrapped_nursery() as nursery:
            rights = {"payloads": not no_payloads, "actions": not read_only}
            nursery.start_soon(functools.partial(serve, client, listen, token, hosts, **rights))
            await anext(signals)
            nursery.cancel_scope.cancel()


async def serve(
    client: actors.Client,
    listen: Address,
    token: str | None = None,
    hosts: Collection[str] = (),
    *,
    payloads: bool = True,
    actions: bool = True,
    opens_browser: bool = False,
) -> None:
    """Print the address, and serve until cancelled."""
    try:
        with needs_extra("web"):
            import uvicorn

            from actors.web import Access
            from actors.web.standalone import standalone_app
    except ModuleNotFoundError as error:
        raise Failure(str(error)) from None

    secret = token or secrets.token_urlsafe(24)
    access = Access("token holder", payloads, actions)
    app = standalone_app(wrap(client), secret, [listen.host, *hosts], access)
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    with listen_on(listen) as listener:
        host, port = listener.getsockname()[:2]
        shown = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        click.echo(url := f"http://{shown}/" if token else f"http://{shown}/?token={secret}")
        note("Open that address, with ?token= and your token." if token else "Open that address.")
        if opens_browser and sys.stdout.isatty():
            click.launch(url)
        async with actors.unwrapped_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, server.run, [listener])
            try:
                await trio.sleep_forever()
            finally:
                server.should_exit = True
