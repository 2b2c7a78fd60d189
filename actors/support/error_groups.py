"""Telling which failures have one cause."""

import re

# Ids, counts and addresses tell apart failures that have one cause. An id does not begin in
# the middle of a word, or "template-7" would lose its last letter.
_VARYING = re.compile(r"(?:(?<![a-zA-Z])[0-9a-fA-Fx][0-9a-fA-Fx-]*)?\d[0-9a-fA-F-]*")


def error_pattern(error: str) -> str:
    """A `Type: message`, with `#` for the parts of the message that vary."""
    kind, colon, message = error.partition(":")
    return f"{kind}{colon}{_VARYING.sub('#', message)}"
