"""Keeping passwords out of messages and the worker's log.

No pattern can tell where every password ends, so those of our own databases are remembered and
found by their text. Any other is found by what stands round it.
"""

import json
import re
from urllib.parse import unquote

_MASK = "***"
# A shorter password, or one of these words, would be taken for part of many a message.
_SHORTEST_HIDDEN_ALONE = 8
_COMMON_WORDS = ("postgres", "postgresql", "password", "database")

_POSTGRES = r"postgres(?:ql)?(?:\+\w+)?"
_USER = r"://[^\s:/\[]*:"
_NOT_A_PORT = r"""(?!\d{1,5}[/?#"',;)])"""
_QUOTED = r"'(?:\\.|[^'\\])*'" + r'|"(?:\\.|[^"\\])*"'

# The first group is kept, and the rest is the password.
_ANY_PASSWORD = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"({_POSTGRES}{_USER})\S*(?=@)",
        rf"({_USER}){_NOT_A_PORT}(?:[^\s/]*|\S*)(?=@)",
        r"([?&]\w*password=)[^\s&]+",
        rf"(password(?! == )[ \t]*=[ \t]*)(?!\*\*\*(?:&|\s|$))(?:{_QUOTED}|\S+)",
    )
]
# In a text that is all one URL or connection string. The group is the password as it is written.
_OWN_PASSWORD = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # An @ may be of the password, or of an option after it.
        rf"{_POSTGRES}://[^:/]*:(.+)@",
        rf"{_POSTGRES}://[^:/]*:([^@]+)@",
        r"[?&]password=([^&]+)",
        r"password\s*=\s*'((?:\\.|[^'\\])+)'",
        r"(?<![?&])password\s*=\s*(?!')((?:\\.|\S)+)",
    )
]

# Each way to write a remembered password, and whether it is hidden even where it stands alone.
_remembered: dict[str, bool] = {}


def remember_those_in(database: str) -> None:
    for pattern in _OWN_PASSWORD:
        for written in pattern.findall(database):
            # As in postgres:postgres@db, where hiding the user's name would give it away.
            is_also_a_name = database.count(written) > 1
            for password in (written, unquote(written), re.sub(r"\\(.)", r"\1", written)):
                remember(password, alone=not is_also_a_name)


def remember(password: str, *, alone: bool = True) -> None:
    alone = alone and len(password) >= _SHORTEST_HIDDEN_ALONE and password not in _COMMON_WORDS
    # Errors quote with repr, which escapes ' only in a text that also has ".
    quoted = repr(password)[1:-1], repr(f'"{password}')[2:-1], json.dumps(password)[1:-1]
    for form in filter(None, (password, *quoted)):
        _remembered[form] = alone


def hide(text: str) -> str:
    # Longest first, since one may be a part of another.
    for password in sorted(_remembered, key=len, reverse=True):
        if _remembered[password]:
            text = text.replace(password, _MASK)
        elif password in text:
            text = text.replace(f":{password}@", f":{_MASK}@")
            text = re.sub(rf"(?i:(password\s*=\s*\\?'?)){re.escape(password)}", rf"\1{_MASK}", text)
    for pattern in _ANY_PASSWORD:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text
