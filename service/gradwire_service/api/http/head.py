"""A request's head, apart from its URL."""

from contextlib import suppress

import httptools


class Head:
    """httptools parses it, and refuses ambiguous lengths and stray bytes. It may be unfinished."""

    def __init__(self, text: bytes) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpRequestParser(self)
        with suppress(httptools.HttpParserUpgrade):  # Java offers HTTP/2, and goes on without.
            self._parser.feed_data(text)
        del self._parser
        named = dict(self.headers)
        codings = [value.lower() for name, value in self.headers if name == b"transfer-encoding"]
        if codings not in ([], [b"chunked"]):
            raise ValueError("Transfer-Encoding can only be chunked")
        self.length = None if codings else int(named.get(b"content-length", 0))
        self.awaits_go_ahead = named.get(b"expect", b"").lower() == b"100-continue"

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.method, self.version = parser.get_method().decode(), parser.get_http_version()
        self.keeps_alive = self.version == "1.1" and parser.should_keep_alive()
