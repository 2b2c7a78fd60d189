"""The value of `--listen`."""

import re
import socket
from typing import NamedTuple

import click

from actors.cli.exits import Failure


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:/]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise click.BadParameter(
            f"{text!r} is not HOST:PORT; write 127.0.0.1:9100 for this machine alone, "
            "or 0.0.0.0:9100 for others too"
        )
    return Address(match[1] or match[2], int(match[3]))


def listen_on(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except (OSError, TypeError) as error:  # The second is for a name that no host could have.
        raise Failure(f"cannot listen on {address}: {error}") from None
