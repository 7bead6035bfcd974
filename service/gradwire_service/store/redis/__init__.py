"""The journal on Redis or Valkey: alone, under Sentinel, or as a Cluster."""

from .journal import RedisJournal

__all__ = ["RedisJournal"]
