"""From what follows `--plugin` to Python modules."""

import hashlib
import importlib
import importlib.util
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from gradwire.protocol.errors import Invalid, quoted

ENTRY_POINTS = "gradwire.plugins"

IMPORTED: list[str] = []
"""What this process has been given. The process that compiles kernels imports the same."""


def modules_of(given: str) -> list[ModuleType]:
    """`given` is a file, a folder, an entry point's name or a module's name."""
    # After a quick edit, the source can have the same size and time, and Python runs old bytecode.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        modules = _import(given)
    finally:
        sys.dont_write_bytecode = writes_none
    IMPORTED.append(given)
    return modules


def _import(given: str) -> list[ModuleType]:
    path = Path(given).expanduser().resolve()
    is_name = all(part.isidentifier() for part in given.split(".")) and path.suffix != ".py"
    for point in entry_points(group=ENTRY_POINTS, name=given):
        return [importlib.import_module(point.module)]
    if is_name and not path.exists():
        _look_last_in(Path.cwd())
        if not importlib.util.find_spec(given.partition(".")[0]):
            raise Invalid(
                f"There is no file, module or entry point of {ENTRY_POINTS} called {quoted(given)}."
            )
        return [importlib.import_module(given)]
    if (path / "__init__.py").exists():
        return [_import_file(path / "__init__.py", path)]
    if path.is_dir():
        return [_import_file(file, file) for file in sorted(path.glob("[!_.]*.py"))]
    if not (path.is_file() and path.suffix == ".py"):
        raise Invalid(f"There is no Python file or folder {path}.")
    return [_import_file(path, path)]


def _import_file(file: Path, place: Path) -> ModuleType:
    """Under its own name if that is free, so that its neighbours' imports get the same module."""
    _look_last_in(place.parent)
    found = place.stem.isidentifier() and importlib.util.find_spec(place.stem)
    if found and found.origin and Path(found.origin).resolve() == file.resolve():
        return importlib.import_module(place.stem)
    name = f"plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _look_last_in(folder: Path) -> None:
    """Last, so that no file there can stand in for a library that the service imports."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
