"""The sessions of names, with their tokens, which a release's fixtures hold from 0.2.0 on."""

from gradwire import Client
from tests.stored.runs import advance, values

SECRETS = {name: f"secret-of-{name}" for name in ("root", "vision", "speech")}
ADMIN = SECRETS["root"]
VARIABLES = {
    "GRADWIRE_TOKENS": f"root:{ADMIN} admin, vision:{SECRETS['vision']}, "
    f"speech:{SECRETS['speech']} max_sessions=1 max_stored_bytes=1GB"
}
STEPS = {"vision": 2, "speech": 3}
"""Each has a session with the same id."""


def fill_team(url):
    """Returns the tokens for vision's session. Nothing else has their secrets."""
    for name, steps in STEPS.items():
        with Client(url, SECRETS[name]) as client:
            client.create(values("async", 0), id="ours", workers={"mode": "async"})
        advance(f"{url}/owners/{name}", "async", range(steps), id="ours")
    with Client(url, SECRETS["vision"]) as client:
        session = client.session("ours")
        made = {
            "worker": session.create_token("worker", worker="a"),
            "viewer": session.create_token("viewer", ttl_seconds=100 * 365 * 86400),
            "revoked": session.create_token("worker"),
            "expired": session.create_token("viewer", ttl_seconds=0.001),
        }
        session.revoke_token(made["revoked"]["id"])
    return {kind: reply["token"] for kind, reply in made.items()}
