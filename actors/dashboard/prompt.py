"""A line that the user types at the foot of the screen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.cells import cell_len

from actors.dashboard.grid import wrapped
from actors.dashboard.ink import ACCENT, Line, ink

T_co = TypeVar("T_co", covariant=True)

_LONGEST = 250


@dataclass
class Prompt(Generic[T_co]):
    """`accept` turns the text into what comes next, or raises `ValueError` with a complaint."""

    label: str
    help: str
    accept: Callable[[str], T_co]
    text: str = ""
    complaint: str = ""

    def press(self, key: str) -> T_co | None:
        """Edit the text. Enter gives what `accept` makes of it, unless that complains."""
        self.complaint = ""
        if key == "enter" and self.text.strip():
            try:
                return self.accept(self.text.strip())
            except ValueError as error:
                self.complaint = str(error)
        elif key == "backspace":
            self.text = self.text[:-1]
        elif key == "ctrl-u":
            self.text = ""
        elif len(key) == 1 and key.isprintable():
            self.text = (self.text + key)[:_LONGEST]
        return None

    def lines(self, width: int) -> list[Line]:
        advice = wrapped(self.complaint or self.help, width - 2, "red" if self.complaint else "dim")
        label, shown = f" {self.label}: ", self.text
        while shown and cell_len(label + shown) >= width:
            shown = shown[1:]
        typed = ink(label, f"bold {ACCENT}") + ink(shown) + ink(" ", "reverse")
        return [*(ink(" ") + line for line in advice), typed]
