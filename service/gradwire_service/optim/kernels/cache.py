"""Object files on disk, keyed by a hash of all the source that can affect them."""

import contextlib
import hashlib
import os
import platform
import uuid
from pathlib import Path

import llvmlite  # type: ignore[import-untyped]

_PACKAGE = Path(__file__).parents[1]
_DIGEST_SIZE = hashlib.sha256().digest_size


def fingerprint(package: Path) -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {platform.system()}".encode())
    for pattern in ("*rule.py", "rules/*.py", "kernels/*.py", "plugins/compiling.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


FINGERPRINT = fingerprint(_PACKAGE)


def read(label: str, cpu: str) -> bytes | None:
    for path in _paths(label, cpu):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            digest, code = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
            if hashlib.sha256(code).digest() == digest:  # Running a damaged file would crash.
                return code
    return None


def write(label: str, cpu: str, code: bytes) -> Path | None:
    """Stores the code in the first folder that takes it. Without one, it is compiled each start."""
    for path in _paths(label, cpu):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
            unfinished.write_bytes(hashlib.sha256(code).digest() + code)
            return unfinished.replace(path)
    return None


def _paths(label: str, cpu: str) -> list[Path]:
    if chosen := os.environ.get("GRADWIRE_KERNEL_CACHE"):
        folders = [Path(chosen)]
    else:
        folders = [_PACKAGE / "__pycache__" / "kernels"]
        with contextlib.suppress(RuntimeError):  # A container's user may have no home.
            caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            folders.append(Path(caches, "gradwire", "kernels"))
    return [folder / FINGERPRINT / f"{label}.{cpu}.o" for folder in folders]
