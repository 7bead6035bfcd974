"""Logs to stderr as lines of JSON, so that a caller's text cannot forge a line."""

import json
import logging
from datetime import UTC, datetime

_FIELDS = (
    "request_id",
    "owner",
    "caller",
    "token",
    "method",
    "path",
    "moved_to",
    "status",
    "problem",
    "ms",
    "session",
)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name in _FIELDS if (value := getattr(record, name, None))},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("gradwire").setLevel(level.upper())
