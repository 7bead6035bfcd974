"""A request's method, version and headers. The URL is parsed separately."""

from contextlib import suppress

import httptools


class Head:
    """Parsed by httptools, which refuses ambiguous lengths. `text` may be only the start."""

    def __init__(self, text: bytes) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.version = "1.1"
        self._parser = httptools.HttpRequestParser(self)
        with suppress(httptools.HttpParserUpgrade):  # Java offers HTTP/2, but accepts HTTP/1.1.
            self._parser.feed_data(text)
        del self._parser
        if self.version not in ("1.0", "1.1"):
            raise ValueError(f"its version is {self.version}")
        codings = self._values(b"transfer-encoding")
        if codings not in ([], [b"chunked"]):
            raise ValueError("Transfer-Encoding can only be chunked")
        if codings and self.version == "1.0":
            raise ValueError("HTTP/1.0 has no Transfer-Encoding")
        self.length = None if codings else int(dict(self.headers).get(b"content-length", 0))
        # An HTTP/1.0 caller would take a 100 for the final reply.
        self.expects_continue = self.version == "1.1" and b"100-continue" in self._values(b"expect")

    def _values(self, field: bytes) -> list[bytes]:
        """The comma-separated values of a header, from all of its lines."""
        lines = (value.lower() for name, value in self.headers if name == field)
        return [member.strip() for line in lines for member in line.split(b",")]

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.method, self.version = parser.get_method().decode(), parser.get_http_version()
        self.keeps_alive = self.version == "1.1" and parser.should_keep_alive()
