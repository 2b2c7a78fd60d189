"""Starting the page in a process of its own, alone or under a host."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.web.hosts import PREFIX, USERS


@contextmanager
def started(*arguments, **options):
    """The first line that the process prints."""
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            line = process.stdout.readline().strip()
            assert line, "it did not start"
            yield line
        finally:
            process.terminate()


def alone(url, *flags, **options):
    return started("actors", "web", "--db", url, "--listen", "127.0.0.1:0", *flags, **options)


@contextmanager
def open_host(name, url):
    """A function that gives, for a user, the address that logs them in and that of the page."""
    with ExitStack() as stack:

        def start_alone(user):
            access = USERS.get(user, USERS["viewer"])
            flags = ["--read-only"] * (not access.actions) + ["--no-payloads"] * (
                not access.payloads
            )
            entrance = stack.enter_context(alone(url, *flags))
            root = entrance.partition("?")[0]
            return entrance if user in USERS else root, root

        if name == "alone":
            yield start_alone
        else:
            origin = (
                f"http://127.0.0.1:{stack.enter_context(started('tests.web.hosts', name, url))}"
            )
            yield lambda user: (f"{origin}/login/{user}", f"{origin}{PREFIX}/")
