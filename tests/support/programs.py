"""Where the programs that tests need are installed."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"


def program(name: str) -> str:
    """Return the path of `name`, such as "redis-server", "redis-server-8" or "nginx"."""
    # Debian keeps nginx in /usr/sbin, which only root has on PATH.
    folders = [str(TOOLS / "bin"), *os.get_exec_path(), "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        raise FileNotFoundError(
            f"{name} is neither on PATH nor in .tools/bin; run scripts/test, which installs it"
        )
    return path
