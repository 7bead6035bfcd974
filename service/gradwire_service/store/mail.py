"""Short messages between the processes that share a store."""

from collections.abc import Callable

EVERYONE = "all"


class Mail:
    """Any message may be lost, so nothing may depend on one but speed.

    This base class is for a store that has no way to carry them, and so loses them all.
    """

    address = ""
    """This process's, of letters and digits. Empty if nothing can reach it."""

    def __init__(self) -> None:
        self.on_message: Callable[[bytes], None] = lambda _: None

    async def send(self, address: str, message: bytes) -> bool:
        """To one process, or to `EVERYONE`. False if nobody is listening there."""
        return False
