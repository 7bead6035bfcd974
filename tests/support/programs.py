"""Where the programs that tests need are installed."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"


def search_path() -> str:
    """PATH, with the programs that were installed for the tests."""
    # Debian keeps nginx in /usr/sbin, which only root has on PATH.
    return os.pathsep.join([str(TOOLS / "bin"), *os.get_exec_path(), "/usr/sbin"])


def program(name: str) -> str:
    """Return the path of `name`, such as "redis-server", "redis-server-8" or "nginx"."""
    path = shutil.which(name, path=search_path())
    if path is None:
        raise FileNotFoundError(
            f"{name} is neither on PATH nor in .tools/bin; run scripts/test, which installs it"
        )
    return path
