"""Values as people read them."""


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey or hide spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
