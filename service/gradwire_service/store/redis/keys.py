"""The name of every Redis key and channel. What is in braces picks the Cluster slot."""

from binascii import crc_hqx

from ..journal import SessionKey

SLOTS = 16384

FORMAT = "gradwire:{index}:format"
SESSIONS = "gradwire:{index}:sessions"
DUE = "gradwire:{index}:due"
PROMISES = "gradwire:{index}:promises"
OWED = "gradwire:{index}:owed"
LARGEST = "gradwire:{index}:largest"
CLAIMS = "gradwire:{index}:claims"
OF_CHARGES = [f"gradwire:{{index}}:{name}" for name in ("charges", "charged", "usage", "holds")]
OF_INDEX = FORMAT, SESSIONS, DUE, PROMISES, OWED, LARGEST, CLAIMS, *OF_CHARGES


def session(key: SessionKey) -> str:
    return f"gradwire:{{{key.owner}:{key.id}}}"


def chunk(key: SessionKey, name: str) -> str:
    return f"{session(key)}:chunk:{name}"


def chunk_name(chunk_key: str) -> str:
    return chunk_key.partition(":chunk:")[2]


def channel(db: int) -> str:
    """The name includes the database, since Redis shares channels among its databases."""
    return f"gradwire:wake:{db}"


def mailbox(db: int, address: str) -> str:
    return f"{channel(db)}:{address}"


def slot(key: str) -> int:
    """The Cluster slot of one of these names: a CRC-16 of its part in braces, or else of it all."""
    tag = key.partition("{")[2].partition("}")[0]
    return crc_hqx((tag or key).encode(), 0) % SLOTS
