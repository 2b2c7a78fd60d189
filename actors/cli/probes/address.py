"""The value of `--listen`."""

import re
from typing import NamedTuple

import click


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
