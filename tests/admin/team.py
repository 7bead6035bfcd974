"""A service that several names share, as its callers reach it."""

import httpx

from tests.service.calls import ok
from tests.support.server import PATIENCE_SECONDS

TOKENS = (
    "ops:secret-of-ops admin, vision:secret-of-vision, speech:secret-of-speech,"
    "intern:secret-of-intern max_sessions=1"
)


class Team:
    def __init__(self, redis, replicas, stack):
        self.redis, self.replicas, self._stack, self._made = redis, replicas, stack, {}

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

    def listed(self, **query):
        return ok(self.http("ops").get("/v1/admin/sessions", params=query)).json()["sessions"]

    def names(self, **query):
        return ["{owner}/{id}".format_map(session) for session in self.listed(**query)]
