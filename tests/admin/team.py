"""A service that several names share, as its callers reach it."""

from contextlib import contextmanager, nullcontext

import httpx

from gradwire.protocol import media
from gradwire_service.store.redis import scripts
from tests.service.calls import Session, ok
from tests.support.server import PATIENCE_SECONDS

TOKENS = (
    "ops:secret-of-ops admin, vision:secret-of-vision, speech:secret-of-speech,"
    "intern:secret-of-intern max_sessions=1"
)
MAX_SESSIONS = 8


TAPPED = 1
"""The replica that a test can hold up, or cut off, as it is about to delete a journal."""


class Team:
    def __init__(self, redis, tap, replicas, stack):
        self.redis, self.replicas = redis, replicas
        self._tap, self._stack, self._made = tap, stack, {}

    @contextmanager
    def before_deleting(self, name, *actions):
        """Run the next action each time that the tapped replica is about to delete OWNER:ID.

        Its mail is lost meanwhile, so the other replica is not asked to pause.
        """

        def around(command):
            if command[0] == b"PUBLISH":
                command[1] = b"nobody"
            is_delete = command[:2] == [part.encode() for part in scripts.DELETE]
            if is_delete and command[3] == b"gradwire:{%b}" % name.encode():
                self.deletions += 1
                if waiting:
                    waiting.pop(0)()
            return nullcontext()

        self.deletions, waiting, self._tap.around = 0, list(actions), around
        try:
            yield
        finally:
            self._tap.around = lambda _: nullcontext()

    def http(self, name, prefix="", replica=0):
        """A connection with this name's token."""
        if (key := (name, prefix, replica)) not in self._made:
            http = httpx.Client(
                base_url=self.replicas[replica].url + prefix,
                headers={"Authorization": f"Bearer secret-of-{name}"},
                trust_env=False,
                verify=False,
                timeout=PATIENCE_SECONDS,
            )
            self._made[key] = self._stack.enter_context(http)
        return self._made[key]

    def admin(self, owner, replica=0):
        """The admin's connection to this owner's sessions."""
        return self.http("ops", f"/owners/{owner}", replica)

    def create(self, owner, id, params, **settings):
        """The name `gone` has no token, so its sessions come as those of a backup do."""
        if owner != "gone":
            Session.create(self.admin(owner), params, id=id, **settings)
            return
        passing = Session.create(self.http("ops"), params, **settings)
        file = ok(passing.request("GET", "/checkpoint")).content
        ok(passing.request("DELETE"), 204)
        headers = {"Content-Type": media.SAFETENSORS, "Prefer": "session=same"}
        path = f"/v1/sessions/{id}/checkpoint"
        ok(self.admin(owner).put(path, content=file, headers=headers), 201)

    def listed(self, **query):
        return ok(self.http("ops").get("/v1/admin/sessions", params=query)).json()["sessions"]

    def names(self, **query):
        return ["{owner}/{id}".format_map(session) for session in self.listed(**query)]
