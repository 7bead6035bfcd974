"""A real HTTP proxy on loopback that counts requests and misbehaves to order.

A fault is a function that handles one exchange in place of `relay`:

    with Proxy(service.port) as proxy:
        proxy.once(drop_reply, "/step")
        proxy.choose = lambda exchange: rng.choice([relay, duplicate, cut_reply])
"""

import contextlib
import http.client
import socket
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_BY_HOP = {"connection", "content-length", "keep-alive", "transfer-encoding"}


class Exchange(BaseHTTPRequestHandler):
    """One connection's current request: `command`, `path`, `headers` and `body`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        self.__dict__.pop("body", None)
        self.length = int(self.headers.get("Content-Length", 0))
        self.server.fault_for(self)(self)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    @cached_property
    def body(self):
        if len(body := self.rfile.read(self.length)) < self.length:
            raise ConnectionError("the caller hung up")
        return body

    def forward(self):
        """Send the request to the service, and return its status, headers and body."""
        body = self.body
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_BY_HOP}
        # A caller that takes this for its HTTP_PROXY sends a whole URL, and another's name.
        if (path := self.path).startswith("http://"):
            path, headers["Host"] = "/" + path.split("/", 3)[3], "127.0.0.1"
        try:
            self.upstream.request(self.command, path, body, headers)
            reply = self.upstream.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() not in _HOP_BY_HOP}
            return reply.status, kept, reply.read()
        except (OSError, http.client.HTTPException):
            self.upstream.close()
            return 502, {"Content-Type": "text/html"}, b"<h1>502 Bad Gateway</h1>"

    def reply(self, status, headers, body, *, sent=None):
        """Answer, with only the first `sent` bytes of the body if that is given."""
        self.send_response_only(status)
        if "Transfer-Encoding" not in headers:
            headers = {**headers, "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def hang_up(self):
        self.close_connection = True


def relay(exchange):
    exchange.reply(*exchange.forward())


def drop_request(exchange):
    """Hang up halfway through the request, which the service never sees."""
    exchange.rfile.read(exchange.length // 2)
    exchange.hang_up()


def drop_reply(exchange):
    """Let the service act, then hang up."""
    exchange.forward()
    exchange.hang_up()


def cut_reply(exchange):
    """Let the service act, then hang up halfway through the reply's body."""
    status, headers, body = exchange.forward()
    exchange.reply(status, headers, body, sent=len(body) // 2)
    exchange.hang_up()


def duplicate(exchange):
    """Send the request twice, and pass on the second reply."""
    exchange.forward()
    relay(exchange)


def close_after(exchange):
    """Relay, then end the connection as nginx does after its thousandth request."""
    status, headers, body = exchange.forward()
    exchange.reply(status, {**headers, "Connection": "close"}, body)
    # As nginx does, it reads on: closing on unread requests is a reset, which may cut the reply.
    exchange.connection.shutdown(socket.SHUT_WR)
    exchange.rfile.read()


def chunked(exchange):
    """Relay without a Content-Length."""
    status, headers, body = exchange.forward()
    body = b"%x\r\n%b\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n"
    exchange.reply(status, {**headers, "Transfer-Encoding": "chunked"}, body)


def answer(status, body=b"<h1>Sorry</h1>", headers=None):
    """A fault: reply in the service's place, without reading the body, and hang up."""

    def fault(exchange):
        fields = {"Content-Type": "text/html", "Connection": "close", **(headers or {})}
        exchange.reply(status, fields, body)

    return fault


class Withhold:
    """A fault: say nothing until the caller hangs up. `reached` is set once it is waiting."""

    def __init__(self, *, forward):
        self.forward = forward
        self.reached = threading.Event()

    def __call__(self, exchange):
        if self.forward:
            exchange.forward()
        self.reached.set()
        exchange.rfile.read()
        exchange.hang_up()


class Proxy(ThreadingHTTPServer):
    """`requests` lists each one's method and path, as "POST /v1/sessions"."""

    request_queue_size = 256

    def __init__(self, upstream_port, *, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.upstream_port = upstream_port
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.requests = []
        self.connections = []
        self.choose = lambda exchange: relay
        self._planned = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.cut_connections()
        self.server_close()

    def once(self, fault, match=""):
        """Use `fault` for the next request whose method and path hold `match`."""
        with self._lock:
            self._planned.append((match, fault))
        return fault

    def count(self, match=""):
        return sum(match in request for request in self.requests)

    def cut_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def fault_for(self, exchange):
        with self._lock:
            self.requests.append(request := f"{exchange.command} {exchange.path}")
            for place, (match, _) in enumerate(self._planned):
                if match in request:
                    return self._planned.pop(place)[1]
            return self.choose(exchange)
