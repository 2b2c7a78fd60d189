"""The terminal itself: taking it over, reading keys, writing frames, and giving it back."""

import os
import re
import signal
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import trio
from rich.console import Console
from rich.control import Control
from rich.segment import Segment, Segments

from actors.dashboard.ink import Line

_KEY = re.compile(r"\x1b(?:\[[0-9;]*|O)[@-~]|.", re.DOTALL)
_NAMES = {"\x1b": "esc", "\r": "enter", "\n": "enter", "\t": "tab"}
_NAMES |= {"\x7f": "backspace", "\b": "backspace", "\x15": "ctrl-u"}
_SEQUENCES = {"A": "up", "B": "down", "C": "right", "D": "left", "Z": "left", "H": "home"}
_SEQUENCES |= {"F": "end", "1~": "home", "4~": "end", "5~": "pgup", "6~": "pgdn"}
_ASCII = str.maketrans("─━│╭╮╰╯├└▌■●○·…▁▂▃▄▅▆▇█↑↓←→", "-=|++++|`>#*o.~_.,:;+*#^v<>")


def is_interactive() -> bool:
    """Whether there is a Unix terminal to take over. Without one, a snapshot is printed."""
    if sys.platform == "win32":
        return False
    return sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def size() -> tuple[int, int]:
    """From the terminal, since rich prefers COLUMNS and LINES, which a resize leaves behind."""
    with suppress(OSError):
        columns, lines = os.get_terminal_size(sys.stdout.fileno())
        return columns or 80, lines or 24
    return 80, 24


@contextmanager
def take_over(console: Console) -> Iterator[None]:
    """The alternate screen, with keys arriving one by one and not echoed."""
    # Only Unix has these, and a snapshot needs neither.
    import termios
    import tty

    with ExitStack() as undo:
        # After a hang-up there is nothing left to restore.
        undo.enter_context(suppress(termios.error))
        if sys.stdin.isatty():
            keyboard = sys.stdin.fileno()
            undo.callback(
                termios.tcsetattr, keyboard, termios.TCSAFLUSH, termios.tcgetattr(keyboard)
            )
            tty.setcbreak(keyboard, termios.TCSANOW)
        undo.enter_context(console.screen())
        yield


@contextmanager
def open_signals() -> Iterator[AsyncIterator[int] | None]:
    """Resizes, and the signals that would kill or stop the process with the terminal taken.

    One that the application handles is left to it, since cancellation restores the terminal.
    Ctrl-C is always taken: a KeyboardInterrupt could land in the middle of the restoring.
    """
    if threading.current_thread() is not threading.main_thread():
        yield None
        return
    abrupt = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
    unhandled = [each for each in abrupt if signal.getsignal(each) == signal.SIG_DFL]
    with trio.open_signal_receiver(signal.SIGWINCH, signal.SIGINT, *unhandled) as signals:
        yield signals


async def read_keys() -> list[str]:
    """The next keys, by name. A terminal that has gone away reads as `gone`."""
    if not sys.stdin.isatty():
        await trio.sleep_forever()
    await trio.lowlevel.wait_readable(sys.stdin)
    try:
        data = os.read(sys.stdin.fileno(), 1024)
    except OSError:
        data = b""
    if not data:
        return ["gone"]
    return [
        _SEQUENCES.get(key[2:], "") if key[1:] else _NAMES.get(key, key)
        for key in _KEY.findall(data.decode(errors="ignore"))
    ]


def render(console: Console, lines: Sequence[Line]) -> str:
    pieces = [piece for line in lines for piece in (Segment.line(), *line)][1:]
    with console.capture() as capture:
        console.print(Segments(Segment.simplify(pieces)), end="", crop=False)
    text = capture.get()
    if console.options.ascii_only:
        return text.translate(_ASCII).encode("ascii", "replace").decode()
    return text


async def show(console: Console, lines: Sequence[Line]) -> None:
    def write(text: str) -> None:
        console.file.write(text)
        console.file.flush()

    # In a thread, so that a slow or stopped terminal does not stall a worker in this process.
    await trio.to_thread.run_sync(write, f"{Control.home()}{render(console, lines)}")
