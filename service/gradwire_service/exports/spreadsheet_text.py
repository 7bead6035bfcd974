"""Users' text as a CSV cell that a spreadsheet neither runs nor converts.

CSV has no types, and quotes do not stop a spreadsheet from guessing. An apostrophe does. One is
added only where it is needed, so that ordinary text reaches a program unchanged.
"""

import re

_FORMULA = r"""[\s"']*[-=+@\uff0d\uff1d\uff0b\uff20]"""  # East Asian Excel takes full-width signs.
_RISKY_START = re.compile(rf"['\t\r\n]|{_FORMULA}")
# A spreadsheet that splits at semicolons or tabs ignores our quotes, so a cell can begin here too.
_BEFORE_INNER_FORMULA = re.compile(rf"(?<=[;\t\r\n])(?={_FORMULA})")
_LETTERS_OF_A_VALUE = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t(ember)?)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?"
    r"|(?<=[\d.])[etz]"  # An exponent, or part of an ISO time.
    r"|(?<=\d)[ap]m|(?<=\d )[ap]m?"
)
_NO_LETTERS = re.compile(r"\W*\d[\W\d]*")
# Booleans, errors and missing values, to a spreadsheet or to pandas.
_RESERVED = re.compile(r"true|false|nan?|n/a|<na>|null|none|inf(inity)?|#n/?a.*|#.+[!?]|1\.#\w+")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def text_cell(text: str) -> str:
    """If the cell's content begins with an apostrophe, that one was added."""
    is_marked = _RISKY_START.match(text) or _looks_like_a_value(text.strip().lower())
    text = "'" * bool(is_marked) + _BEFORE_INNER_FORMULA.sub("'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _looks_like_a_value(text: str) -> bool:
    """Whether it could be read as a number, an amount, a date, a time or a reserved word."""
    return bool(
        _RESERVED.fullmatch(text) or _NO_LETTERS.fullmatch(_LETTERS_OF_A_VALUE.sub("", text))
    )
