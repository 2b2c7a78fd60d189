"""Values to JSON text and back. Plain ones take a short cut, and the rest a `Conversion`."""

import functools
from types import NoneType
from typing import TYPE_CHECKING, Any

from actors.model.validation import refuse
from actors.tasks.plain import PLAIN_WRITERS, load, write_plain

# cattrs and our hooks for it are large, and a program whose values are all plain never loads them.
if TYPE_CHECKING:
    from cattrs import Converter as Converter

    from actors.tasks.conversion import Conversion
else:
    Converter = Any


class Codec:
    def __init__(self, converter: Converter | None = None, *, whole_floats: bool = False) -> None:
        self._base = converter
        self._whole_floats = whole_floats
        self._conversion: Conversion | None = None
        if converter:
            self._convert()  # It takes the converter as that is now.

    @functools.cached_property
    def for_foreign_json(self) -> "Codec":
        """It also reads 20.0 as an int, since pandas and many languages write one so."""
        return Codec(self._base, whole_floats=True)

    def write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        """The JSON text of `value`, and the equal copy that reading it gives."""
        text = write_plain(value, kind)
        return (text, value) if text else self._convert().write(value, kind, what)

    def write_result(self, value: Any, kind: Any, task: str) -> str:
        if value is None and kind in (NoneType, Any):
            return "null"
        return write_plain(value, kind) or self.write(value, kind, f"task {task!r}: the result")[0]

    def write_untyped(self, value: Any, what: str) -> str:
        """For a value whose type only its reader knows, so that nothing can be proved yet."""
        return write_plain(value, Any) or self._convert().write_untyped(value, what)

    def read(self, data: Any, kind: Any, what: str) -> Any:
        if (kind is type(data) or kind is Any) and type(data) in PLAIN_WRITERS:
            return data
        return self._convert().read(data, kind, what)

    def read_result(self, text: str, kind: Any, what: str) -> Any:
        return self.read(load(text, what), kind, what)

    def _convert(self) -> "Conversion":
        if self._conversion is None:
            from actors.tasks.conversion import Conversion

            self._conversion = Conversion(self._base, whole_floats=self._whole_floats)
        return self._conversion


# Holds nothing but caches of hooks, which cattrs is slow to build.
DEFAULT_CODEC = Codec()
_recent_codec = functools.lru_cache(maxsize=8)(Codec)


def codec_for(converter: Converter | None, *, cached: bool = False) -> Codec:
    """A codec takes milliseconds to build, so whoever cannot keep one asks for it `cached`."""
    if converter is None:
        return DEFAULT_CODEC
    import cattrs

    if not isinstance(converter, cattrs.BaseConverter):
        refuse("converter", converter, "give a cattrs.Converter")
    return _recent_codec(converter) if cached else Codec(converter)
