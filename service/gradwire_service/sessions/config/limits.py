"""How much the service takes on."""

from dataclasses import dataclass

from gradwire.protocol.errors import TooLarge


@dataclass(frozen=True)
class Limits:
    max_in_flight_bytes: int
    max_cache_bytes: int
    max_body_bytes: int = 4 << 30
    max_json_bytes: int = 64 << 20
    max_parameters: int = 500_000_000
    max_tensors: int = 100_000
    max_name_length: int = 512
    max_sessions: int = 100_000
    max_workers: int = 1024
    max_stall_seconds: float = 30

    def check(self, limit: str, amount: int, what: str, fix: str = "") -> None:
        """Refuse `amount` of `what` if it is past the limit of this name."""
        if amount > (bound := getattr(self, limit)):
            raise TooLarge(
                f"{what} comes to {amount:,}, and {limit} is {bound:,}. "
                f"{fix + ', or raise' if fix else 'Raise'} GRADWIRE_{limit.upper()}.",
                limit=limit,
            )
