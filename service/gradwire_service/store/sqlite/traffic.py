"""The SQL for each session's bytes in and out. Each function runs inside a transaction."""

from sqlite3 import Connection

from ..journal import SessionKey, Traffic

# It is made at first use, so that a full store still opens. Release 0.1.0 ignores it.
_TABLE = """CREATE TABLE IF NOT EXISTS traffic (
    owner TEXT, id TEXT, epoch TEXT, bytes_in INTEGER NOT NULL, bytes_out INTEGER NOT NULL,
    PRIMARY KEY (owner, id, epoch), FOREIGN KEY (owner, id) REFERENCES sessions ON DELETE CASCADE
) WITHOUT ROWID"""


def add(db: Connection, key: SessionKey, epoch: str, more: Traffic) -> None:
    db.execute(_TABLE)
    db.execute(
        "INSERT INTO traffic SELECT owner, id, ?, ?, ? FROM sessions WHERE owner = ? AND id = ?"
        " ON CONFLICT DO UPDATE"
        " SET bytes_in = bytes_in + excluded.bytes_in, bytes_out = bytes_out + excluded.bytes_out",
        (epoch, *more, *key),
    )


def read(db: Connection, key: SessionKey, epoch: str) -> Traffic:
    if not db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'traffic'").fetchone():
        return Traffic()
    query = "SELECT bytes_in, bytes_out FROM traffic WHERE owner = ? AND id = ? AND epoch = ?"
    return Traffic(*db.execute(query, (*key, epoch)).fetchone() or ())
