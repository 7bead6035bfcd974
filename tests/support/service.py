"""The real service, in a process of its own."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.support.server import Server


class Service(Server):
    """`gradwire serve FLAGS` on a private port.

    It stores in `redis`, in the folder `data` or, given no store, in a temporary folder that lasts
    across restarts. `launcher` is what stands for `gradwire` in that command.
    """

    def __init__(
        self,
        *flags: str,
        redis: str | None = None,
        data: str | Path | None = None,
        env: Mapping[str, str] = {},
        launcher: Sequence[str] = (sys.executable, "-m", "gradwire_service"),
    ) -> None:
        super().__init__()
        self.env = {"PYTHONUNBUFFERED": "1", **env}
        self.command = [*launcher, "serve", "--port", str(self.port), *flags]
        if redis is not None:
            self.command += ["--redis", redis]
        if data is not None:
            self.command += ["--data", str(Path(data).absolute())]
        if not {"--redis", "--data", "GRADWIRE_REDIS", "GRADWIRE_DATA"} & {*self.command, *env}:
            self.command += ["--data", str(self.folder / "data")]

    def is_ready(self) -> bool:
        return self.status_of("/readyz") == 200
