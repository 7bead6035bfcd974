"""A setting that is read from files, and read again while the service runs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from gradwire.protocol.errors import Invalid

T = TypeVar("T")

_Contents = tuple[bytes, ...]
_BETWEEN_WORDS = b" \t\r\n,"


class Watched(Generic[T]):
    """Keeps the last contents that `parse` accepted.

    A new worker gets a pickled copy, so it starts on those even if the files are bad by then.
    `vet` is for what time can change: it may refuse new contents, but never those in use.
    """

    def __init__(
        self,
        what: str,
        paths: Sequence[Path],
        parse: Callable[..., T],
        vet: Callable[..., None] | None = None,
    ) -> None:
        self.what, self._parse, self._vet = what, parse, vet
        self._paths = [path.absolute() for path in paths]
        if isinstance(contents := self._look(), str):
            raise Invalid(contents)
        parse(*contents)
        self._good = contents
        self._seen: _Contents | str = contents
        self._tried: _Contents | str = contents

    def value(self) -> T:
        return self._parse(*self._good)

    def vet(self) -> None:
        """Raise if the contents in use would be refused as new ones."""
        if self._vet:
            self._vet(*self._good)

    def is_behind(self) -> bool:
        return self._look() != self._good

    def reload(self, at_once: bool) -> T | None:
        """The new value, if any. Bad files raise `Invalid`, once for each state that they are in.

        Unless `at_once`, a change must last for two calls, since its writer may not have finished.
        """
        before, self._seen = self._seen, (contents := self._look())
        if not at_once and (contents != before or contents == self._tried):
            return None
        self._tried = contents
        if isinstance(contents, str):
            raise Invalid(contents)
        value = self._parse(*contents)
        for path, old, new in zip(self._paths, self._good, contents, strict=True):
            if _is_cut_short(old, new):
                raise Invalid(f"{path} is cut short in a word. If not, end it with a line break.")
        if self._vet:
            self._vet(*contents)
        self._good = contents
        return value

    def _look(self) -> _Contents | str:
        """The contents, or why they cannot be read. Times and inodes can miss a change."""
        contents = []
        for path in self._paths:
            try:
                if path.is_fifo():  # Opening it would wait for a writer.
                    return f"Cannot read {path}, for {self.what}: it is a pipe."
                contents.append(path.read_bytes())
            except OSError as error:
                return f"Cannot read {path}, for {self.what}: {error.strerror}."
        return tuple(contents)


def _is_cut_short(old: bytes, new: bytes) -> bool:
    """The start of a secret or of a quota is a valid one, so parsing cannot tell."""
    if len(new) >= len(old) or not old.startswith(new):
        return False
    return not any(byte in _BETWEEN_WORDS for byte in old[len(new) - 1 : len(new) + 1])
