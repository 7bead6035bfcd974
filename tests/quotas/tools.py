"""Replicas on which each test has a name of its own, and a look at the store behind their backs."""

import re
import sqlite3
from contextlib import closing

from gradwire import Client
from tests.operations.tools import connect

MB = 1_000_000
QUOTAS = {
    "root": "admin",
    "free": "",
    "counted": "max_sessions=3",
    "stored": "max_stored_bytes=10MB",
    "lender1": "max_stored_bytes=10MB",
    "lender2": "max_stored_bytes=10MB",
    "burst": "max_sessions=5 max_stored_bytes=10MB",
    "older": "max_sessions=3 max_stored_bytes=10MB",
    "historian": "max_stored_bytes=600KB",
    "lowered": "max_sessions=9 max_stored_bytes=20MB",
    "ann": "max_sessions=4 max_stored_bytes=6MB max_in_flight_bytes=2MB",
    "bob": "max_stored_bytes=3MB",
    "narrow": "max_in_flight_bytes=20MB",
}
LOWERED = {"lowered": "max_sessions=1 max_stored_bytes=1KB"}


def secret_of(name):
    return f"secret-0123-of-{name}"


def tokens(quotas):
    entries = (f"{name}:{secret_of(name)} {options}" for name, options in quotas.items())
    return {"GRADWIRE_TOKENS": ",".join(entries)}


class Name:
    """One name's calls to one replica. It never resends."""

    def __init__(self, service, name):
        self.service, self.name = service, name
        self.http = connect(service, secret_of(name))
        self.client = Client(service.url, token=secret_of(name), patience=0)
        self.headers = {"Authorization": f"Bearer {secret_of(name)}"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for id in self.ids():
            self.http.delete(f"/v1/sessions/{id}")
        self.http.close()
        self.client.close()

    def ids(self):
        return [each["id"] for each in self.http.get("/v1/sessions").json()["sessions"]]

    def usage(self):
        return self.http.get("/v1/usage").raise_for_status().json()

    def in_store(self):
        usage = self.usage()
        return usage["sessions"], usage["stored_bytes"]

    def create(self, id, size=2, **settings):
        body = {"id": id, "shapes": {"w": [size]}, "dtype": "float32", "optimizer": "sgd"}
        return self.http.post("/v1/sessions", json=body | settings)

    def fill_up(self):
        """Make sessions until `max_stored_bytes` has no room for the smallest."""
        for size in (100_000, 10_000, 2):
            while self.create(f"filler-{len(self.ids())}", size).status_code == 201:
                pass


class RedisStore:
    def __init__(self, servers):
        self.options = {"redis": servers.url}
        self._nodes = [node.client() for node in getattr(servers, "nodes", [servers])]

    def bytes_of(self, name):
        """All that is committed for the name's sessions and their slices."""
        total, own = 0, re.compile(rf"gradwire:{{({name}:|~:{name}/)".encode())
        for node in self._nodes:
            for key in filter(own.match, node.keys("gradwire:*")):
                if b":chunk:" not in key:
                    fields = node.hgetall(key).items()
                    total += sum(len(v) for k, v in fields if k.startswith((b"record", b"snap")))
                elif node.pttl(key) == -1:
                    total += node.strlen(key)
        return total

    def forget_charges(self):
        """As if release 0.1.0 had made every session."""
        for node in self._nodes:
            if node.keys("gradwire:{index}:charges"):
                node.delete(*(f"gradwire:{{index}}:{k}" for k in ("charges", "charged", "usage")))

    def delete_as_first_release(self, name, id):
        for node in self._nodes:
            for key in node.keys(f"gradwire:{{{name}:{id}}}*"):
                node.delete(key)
            if node.keys("gradwire:{index}:sessions"):
                node.zrem("gradwire:{index}:sessions", f"{name}:{id}")


class SqliteStore:
    def __init__(self, folder):
        self.options, self._path = {"data": folder}, folder / "gradwire.sqlite3"

    def bytes_of(self, name):
        own = f"(owner = '{name}' OR id LIKE '{name}/%')"
        records = f"SELECT total(length(data)) FROM records WHERE {own}"
        chunks = f"SELECT total(size) FROM chunks WHERE {own} AND expires IS NULL"
        return self._run(f"SELECT ({records}) + ({chunks})")[0][0]

    def forget_charges(self):
        self._run("DELETE FROM charges")

    def delete_as_first_release(self, name, id):
        for table in ("sessions", "records", "chunks"):
            self._run(f"DELETE FROM {table} WHERE owner = '{name}' AND id = '{id}'")

    def _run(self, statement):
        with closing(sqlite3.connect(self._path, timeout=60)) as db, db:
            db.execute("PRAGMA foreign_keys = ON")
            return db.execute(statement).fetchall()


def refused(reply, limit, status=413):
    """The reply names the quota, its value and the fix."""
    problem = reply.json()
    assert (reply.status_code, problem.get("limit")) == (status, limit), reply.text
    named = f"the quota {limit} of {problem['owner']!r} is {problem['quota']:,}."
    assert named in problem["detail"]
    assert "raise that quota" in problem["detail"]
    return problem
