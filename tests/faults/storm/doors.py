"""A proxy before each server, which loses, cuts, repeats and delays requests and replies.

A fault counts only if it struck: the service really answered the request whose reply was lost, or
the copy that was sent to it.
"""

import http.client
import select
import socket
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial

from tests.faults.storm.calls import kind_of
from tests.faults.storm.crews import TIMEOUT_SECONDS
from tests.support import proxy

_SHARES = {"step": 8, "part": 3, "deltas": 2}
"""Of the faults, where each other kind of call has one share."""
_LATEST_SECONDS = 1.5


class Doors:
    def __init__(self, stack, site, rng):
        self._rng, self._replicas = rng, site.replicas
        self._changed = threading.Condition()
        self.struck = Counter()
        """By the kind of call and the kind of fault."""
        self._seen = set()
        self.statuses = Counter()
        self.errors = []
        self.served_late = 0
        """Requests that a woken replica answered after their callers had given up on it."""
        self.wakings = Counter()
        self._allowance = self._striking = 0
        self._spared = set()
        """The kinds of call that are struck even once the allowance is used up."""
        self._passed, self._open = Counter(), Counter()
        self.urls = {}
        for server in (*site.replicas, site.nginx):
            door = stack.enter_context(proxy.Proxy(server.port))
            door.choose = lambda _, server=server: partial(self._handle, server)
            self.urls[server] = door.url

    def allow(self, count):
        """Let this many more faults strike."""
        with self._changed:
            self._allowance += count

    def has_struck_enough(self, calls):
        """Whether the allowance is used up, and each of these calls has been struck."""
        with self._changed:
            self._spared = set(calls) - {call for call, _ in +self.struck}
            return not (self._allowance or self._striking or self._spared)

    def await_request(self, servers, seconds):
        """Return just as a request sets off to one of these. False if none does."""
        with self._changed:
            passed = [self._passed[server] for server in servers]
            return self._changed.wait_for(
                lambda: passed != [self._passed[server] for server in servers], seconds
            )

    def is_awaiting(self, servers):
        return any(self._open[server] for server in servers)

    def _handle(self, server, exchange):
        if (call := kind_of(exchange.command, exchange.path)) is None:
            return proxy.relay(exchange)
        passage = _Passage(self, server, exchange)
        if (name := self._pick(call)) is None:
            return passage.relay()
        try:
            with suppress(OSError):  # The caller may have been killed.
                FAULTS[name](passage)
        finally:
            if passage.later:
                passage.later.start()
                threading.Thread(target=self._count, args=(call, name, passage)).start()
            else:
                self._count(call, name, passage)

    def _pick(self, call):
        """Calls that have had less than their share are struck first, each by its rarest fault."""
        with self._changed:
            self._seen.add(call)
            if call in self._spared:
                self._allowance = max(self._allowance, 1)
            if not self._allowance:
                return None
            had = {
                kind: sum(self.struck[kind, name] for name in FAULTS) / _SHARES.get(kind, 1)
                for kind in self._seen
            }
            is_behind = had[call] <= sum(had.values()) / len(had)
            if self._rng.random() > (0.8 if is_behind else 0.03):
                return None
            self._allowance, self._striking = self._allowance - 1, self._striking + 1
            return min(FAULTS, key=lambda name: self.struck[call, name] + 3 * self._rng.random())

    def _count(self, call, name, passage):
        if passage.later:
            passage.later.join()
        with self._changed:
            self._striking -= 1
            self.struck[call, name] += passage.has_struck
            self._allowance += not passage.has_struck

    def forward(self, server, exchange):
        exchange.body  # noqa: B018 (reading it may fail, and then nothing sets off)
        with self._changed:
            self._passed[server] += 1
            self._open[server] += 1
            self._changed.notify_all()
        wakings = self.wakings[server]
        status, headers, body = exchange.forward()
        is_late = self.wakings[server] > wakings and _has_hung_up(exchange)
        with self._changed:
            self._open[server] -= 1
            self.served_late += is_late and status < 500
        self.note(exchange.path, status, body)
        headers = {name: value for name, value in headers.items() if name.lower() != "retry-after"}
        return status, headers, body

    def note(self, path, status, body):
        with self._changed:
            self.statuses[status] += 1
            if status == 500:
                self.errors.append(f"{path} got 500: {body[:300]}")

    def somewhere_later(self):
        return self._rng.choice(self._replicas).port, self._rng.uniform(0, _LATEST_SECONDS)

    def fraction(self):
        return self._rng.random()


class _Passage:
    """One request, and the ways in which it can go wrong."""

    def __init__(self, doors, server, exchange):
        self._doors, self._server, self._exchange = doors, server, exchange
        self.has_struck = False
        self.later = None
        """A thread that has yet to deliver a copy."""

    def relay(self):
        self._exchange.reply(*self._doors.forward(self._server, self._exchange))

    def lose_reply(self):
        self._exchange.hang_up()
        self._act()

    def cut_reply(self):
        self._exchange.hang_up()
        status, headers, body = self._act()
        fields = {**headers, "Content-Length": len(body)}.items()
        head = "".join([f"HTTP/1.1 {status} OK\r\n", *(f"{k}: {v}\r\n" for k, v in fields), "\r\n"])
        reply = head.encode() + body
        self._exchange.wfile.write(reply[: 1 + int(self._doors.fraction() * (len(reply) - 1))])

    def delay_reply(self):
        reply = self._act()
        time.sleep(1.2 * TIMEOUT_SECONDS)
        self._exchange.reply(*reply)

    def cut_request(self):
        """The service gets the start of it."""
        self._exchange.hang_up()
        method, path, body, headers = self._request()
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "\r\n"]
        request = "\r\n".join(lines).encode() + body
        with socket.create_connection(("127.0.0.1", self._server.port)) as upstream:
            upstream.sendall(request[: 1 + int(self._doors.fraction() * (len(request) - 1))])
        self.has_struck = True

    def duplicate(self):
        """The caller gets the second reply."""
        self._act()
        self.relay()

    def duplicate_late(self):
        self._send_later()
        self.relay()

    def delay_request(self):
        """The caller's connection breaks, so its resend may come first."""
        self._exchange.hang_up()
        self._send_later()

    def _act(self):
        reply = self._doors.forward(self._server, self._exchange)
        self.has_struck = reply[0] < 500
        return reply

    def _request(self):
        exchange = self._exchange
        return exchange.command, exchange.path, exchange.body, dict(exchange.headers)

    def _send_later(self):
        port, seconds = self._doors.somewhere_later()
        self.later = threading.Timer(seconds, self._send, (port, self._request()))

    def _send(self, port, request):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request(*request)
            reply = connection.getresponse()
            self._doors.note(request[1], reply.status, reply.read())
            self.has_struck = reply.status < 500


def _has_hung_up(exchange):
    poll = select.poll()
    poll.register(exchange.connection, select.POLLIN)
    with suppress(OSError):
        return bool(poll.poll(0)) and not exchange.connection.recv(1, socket.MSG_PEEK)
    return True


FAULTS = {
    "Replies lost": _Passage.lose_reply,
    "Replies cut short": _Passage.cut_reply,
    "Replies delayed": _Passage.delay_reply,
    "Requests cut short": _Passage.cut_request,
    "Requests duplicated": _Passage.duplicate,
    "Requests duplicated late, to any replica": _Passage.duplicate_late,
    "Requests delayed past their resends": _Passage.delay_request,
}
