"""The real service, in a process of its own."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.support import preloaded
from tests.support.server import Server

_GRADWIRE = sys.executable, "-m", "gradwire_service"


class Service(Server):
    """`gradwire serve FLAGS` on a private port.

    It stores in `redis`, in the folder `data` or, given no store, in a temporary folder that lasts
    across restarts. `launcher` is what stands for `gradwire` in that command.

    With `preload`, it is a fork of a process that has imported the service. That is the default,
    unless a launcher or a variable other than Gradwire's could change what is imported.
    """

    def __init__(
        self,
        *flags: str,
        redis: str | None = None,
        data: str | Path | None = None,
        env: Mapping[str, str] = {},
        launcher: Sequence[str] = _GRADWIRE,
        preload: bool | None = None,
    ) -> None:
        super().__init__()
        if preload is None:
            preload = launcher is _GRADWIRE and all(name.startswith("GRADWIRE_") for name in env)
        self.preloaded = preloaded.SERVICE if preload else ()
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
