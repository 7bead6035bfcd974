"""The name of every Redis key and channel. What is in braces picks the Cluster slot."""

from ..journal import SessionKey

FORMAT = "gradwire:{index}:format"
SESSIONS = "gradwire:{index}:sessions"
DUE = "gradwire:{index}:due"
PROMISES = "gradwire:{index}:promises"
OWED = "gradwire:{index}:owed"
LARGEST = "gradwire:{index}:largest"
CLAIMS = "gradwire:{index}:claims"
OF_INDEX = FORMAT, SESSIONS, DUE, PROMISES, OWED, LARGEST, CLAIMS


def session(key: SessionKey) -> str:
    return f"gradwire:{{{key.owner}:{key.id}}}"


def chunk(key: SessionKey, name: str) -> str:
    return f"{session(key)}:chunk:{name}"


def chunk_name(chunk_key: str) -> str:
    return chunk_key.partition(":chunk:")[2]


def channel(db: int) -> str:
    """Redis shares channels among its databases."""
    return f"gradwire:wake:{db}"
