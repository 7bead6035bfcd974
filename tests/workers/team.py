"""A session with workers, driven over the plain protocol so that a test sees every field."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote

import httpx

from tests.support.redis_servers import wait_until

# A delta is minus the combined gradient.
DESCENT = {"name": "sgd", "lr": 1}
# For a wait that must not end by itself: longer than a test may take.
FOREVER = 3600


class Team:
    """A gradient given as a number is for `w`. A call with a `url` goes to another replica."""

    def __init__(self, http, url, mode, params=None, settings=None, **workers):
        self.id = secrets.token_hex(8)
        self._http, self._url = http, url
        self._pool = ThreadPoolExecutor(16)
        body = {
            "id": self.id,
            "params": params or {"w": [0]},
            "optimizer": DESCENT,
            "workers": {"mode": mode, "timeout_seconds": FOREVER, **workers},
            **(settings or {}),
        }
        created = http.post(f"{url}/v1/sessions", json=body)
        assert created.status_code == 201, created.text

    def close(self):
        with suppress(httpx.TransportError):
            self.call("DELETE")  # This ends any wait.
        self._pool.shutdown()

    def call(self, method, path="", url=None, **body):
        """The reply's JSON. That of a problem has a `status`."""
        address = f"{url or self._url}/v1/sessions/{self.id}{path}"
        reply = self._http.request(method, address, json=body or None)
        return reply.json() if reply.content else {}

    def send(self, worker, step, grads, **fields):
        grads = grads if isinstance(grads, dict) else {"w": [grads]}
        return self.call("POST", "/step", worker=worker, step=step, grads=grads, **fields)

    def send_later(self, worker, step, grads, **fields):
        return self._pool.submit(self.send, worker, step, grads, **fields)

    def enter(self, worker, step, grads, **fields):
        """Send a gradient that will wait. Returns the future reply once it is in the round."""
        reply = self.send_later(worker, step, grads, **fields)
        wait_until(lambda: reply.done() or self.states().get(worker) == "waiting", "it waits")
        assert not reply.done(), reply.result()
        return reply

    def round(self, step, **grads):
        replies = [self.send_later(worker, step, given) for worker, given in grads.items()]
        return [reply.result() for reply in replies]

    def leave(self, worker, url=None):
        return self.call("DELETE", f"/workers/{quote(worker, safe='')}", url)

    def join(self, worker):
        return self.call("PUT", f"/workers/{quote(worker, safe='')}")

    def act(self, worker, token, action):
        return self.call("POST", "/roll", worker=worker, token=token, action=action)

    def roll(self, worker, token, url=None):
        return self.call("GET", f"/roll?worker={worker}&token={token}", url)

    def patch(self, **settings):
        assert "status" not in (reply := self.call("PATCH", **settings)), reply

    def params(self):
        return self.call("GET", "/params")["params"]

    def roster(self):
        return self.call("GET")["roster"]

    def states(self):
        return {member["name"]: member["state"] for member in self.roster()["members"]}


def together(work, count):
    """Call `work(id, rank)` in that many threads, with one new session id."""
    id = secrets.token_hex(8)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, [id] * count, range(count)))


def gist(reply):
    """Whether it was applied, the step, and the kind and first value of what came for `w`."""
    assert "status" not in reply, reply
    kind = "deltas" if "deltas" in reply else "params"
    return reply["applied"], reply["step"], kind, reply[kind]["w"][0]


def problem(reply):
    assert "status" in reply, reply
    return reply["status"], reply["type"].removeprefix("urn:gradwire:")
