"""How requests reach the service, written once for blocking and for asyncio callers."""
