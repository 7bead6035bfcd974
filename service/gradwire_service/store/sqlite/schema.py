"""The tables. The file's `user_version` is the format."""

from sqlite3 import Connection

from ..stored import FORMAT

_SCHEMA = (
    """CREATE TABLE sessions (
        owner TEXT, id TEXT,
        number INTEGER NOT NULL, head TEXT NOT NULL,
        base INTEGER NOT NULL,  -- The number of the record that is the snapshot.
        summary BLOB NOT NULL, expires REAL,
        PRIMARY KEY (owner, id)
    )""",
    "CREATE INDEX expiring_sessions ON sessions (expires) WHERE expires IS NOT NULL",
    """CREATE TABLE records (
        owner TEXT, id TEXT, number INTEGER, commit_id TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (owner, id, number)
    )""",
    """CREATE TABLE chunks (
        serial INTEGER PRIMARY KEY,
        owner TEXT, id TEXT, name TEXT, size INTEGER NOT NULL,
        expires REAL,  -- While it is staged, or once it is a spare.
        needed_by INTEGER,  -- Once it is committed: the last number that needs it.
        UNIQUE (owner, id, name)
    )""",
    "CREATE INDEX staged_chunks ON chunks (expires) WHERE expires IS NOT NULL",
    # A table of its own, since an update to any column of `chunks` would rewrite the whole row.
    """CREATE TABLE contents (
        serial INTEGER PRIMARY KEY REFERENCES chunks ON DELETE CASCADE, data BLOB NOT NULL
    )""",
    f"PRAGMA user_version = {FORMAT}",
)

# These are not part of the format. They are made at first use, so that a full store still opens.
_ACCOUNTS = (
    """CREATE TABLE IF NOT EXISTS promises (
        owner TEXT, id TEXT, owed INTEGER NOT NULL,
        snapshot INTEGER NOT NULL, journal INTEGER NOT NULL, stored INTEGER NOT NULL,
        based_on TEXT NOT NULL,  -- The commit of the snapshot that `stored` is of.
        PRIMARY KEY (owner, id), FOREIGN KEY (owner, id) REFERENCES sessions ON DELETE CASCADE
    ) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS claims (
        name TEXT PRIMARY KEY, size INTEGER NOT NULL, expires REAL NOT NULL
    )""",
)


def prepare(db: Connection) -> None:
    if db.execute("PRAGMA user_version").fetchone() == (0,):
        for statement in _SCHEMA:
            db.execute(statement)


def prepare_accounts(db: Connection) -> None:
    for statement in _ACCOUNTS:
        db.execute(statement)
