"""Install the programs that tests run, where missing: python -m scripts.install_programs [NAME...]

Those from conda-forge, PyPI and npm go in .tools/, with links in .tools/bin.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.programs import ROOT, TOOLS, program, search_path


@dataclass(frozen=True)
class Recipe:
    """The packages that provide a program, in each place that has it."""

    debian: str = ""
    homebrew: str = ""
    conda: str = ""
    pypi: str = ""
    npm: str = ""  # One of NPM_PINS.
    executable: str = ""  # Its name in the package, if we know it by another.
    probe: tuple[str, ...] = ()  # Arguments with which it succeeds only if it is complete.


# Fails for a version manager's stub, and for Debian's Python without python3-venv.
MAKES_VENVS = ("-c", "import ensurepip")
# Debian 12 has Node 18, which lacks the global `crypto`.
IS_NODE_20 = ("-e", "process.exit(parseInt(process.versions.node) >= 20 ? 0 : 1)")
NPM_PINS = json.loads((ROOT / "client" / "js" / "package.json").read_text())["devDependencies"]

RECIPES = {
    "redis-server": Recipe(debian="redis-server", homebrew="redis", conda="redis-server=7"),
    "redis-server-8": Recipe(conda="redis-server=8", executable="redis-server"),
    "valkey-server": Recipe(homebrew="valkey", conda="valkey-server"),
    "nginx": Recipe(debian="nginx", homebrew="nginx", conda="nginx"),
    "openssl": Recipe(debian="openssl", homebrew="openssl", conda="openssl"),
    "docker-compose": Recipe(homebrew="docker-compose", conda="docker-compose"),
    # Debian 12's has too old a kustomize.
    "kubectl": Recipe(homebrew="kubernetes-cli", conda="kubernetes-client"),
    "chromium": Recipe(debian="chromium", homebrew="chromium"),
    "git": Recipe(debian="git", homebrew="git", conda="git"),
    "curl": Recipe(debian="curl", homebrew="curl", conda="curl"),
    "curl-config": Recipe(debian="libcurl4-openssl-dev", homebrew="curl", conda="libcurl"),
    "jq": Recipe(debian="jq", homebrew="jq", conda="jq"),
    "cc": Recipe(debian="gcc libc6-dev"),
    "node": Recipe(debian="nodejs", homebrew="node", conda="nodejs", probe=IS_NODE_20),
    "npm": Recipe(debian="npm", homebrew="node", conda="nodejs"),
    "tsc": Recipe(npm="typescript", probe=("--version",)),
    "prettier": Recipe(npm="prettier", probe=("--version",)),
    "go": Recipe(debian="golang-go", homebrew="go", conda="go"),
    "Rscript": Recipe(
        debian="r-base-core r-cran-curl r-cran-jsonlite",
        conda="r-base r-curl r-jsonlite",
        probe=("-e", "library(curl); library(jsonlite)"),
    ),
    # The oldest and newest Python that we claim.
    "python3.11": Recipe(homebrew="python@3.11", conda="python=3.11", probe=MAKES_VENVS),
    "python3.14": Recipe(homebrew="python@3.14", conda="python=3.14", probe=MAKES_VENVS),
    # It needs an older httpx than ours, so it cannot share our environment.
    "openapi-python-client": Recipe(pypi="openapi-python-client==0.29.1"),
}


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, check=True)


def is_installed(name: str) -> bool:
    try:
        path = program(name)
    except FileNotFoundError:
        return False
    recipe = RECIPES[name]
    if not recipe.probe:
        return True
    probed = subprocess.run([path, *recipe.probe], capture_output=True, text=True)
    return probed.returncode == 0 and NPM_PINS.get(recipe.npm, "") in probed.stdout


def link(name: str) -> None:
    shortcut = TOOLS / "bin" / name
    shortcut.parent.mkdir(exist_ok=True)
    shortcut.unlink(missing_ok=True)
    shortcut.symlink_to(Path("..", name, "bin", RECIPES[name].executable or name))


@cache
def updated_apt() -> list[str]:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    run(*apt, "update")
    return apt


def from_debian(name: str, recipe: Recipe) -> bool:
    if not (recipe.debian and shutil.which("apt-get")):
        return False
    run(*updated_apt(), "install", "--no-install-recommends", *recipe.debian.split())
    return True


def from_homebrew(name: str, recipe: Recipe) -> bool:
    if not (recipe.homebrew and shutil.which("brew")):
        return False
    run("brew", "install", recipe.homebrew)
    return True


def from_conda(name: str, recipe: Recipe) -> bool:
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not (recipe.conda and conda):
        return False
    shutil.rmtree(TOOLS / name, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    run(conda, "create", "-qy", "--prefix", TOOLS / name, *channel, *recipe.conda.split())
    link(name)
    return True


def from_pypi(name: str, recipe: Recipe) -> bool:
    if not recipe.pypi:
        return False
    run(sys.executable, "-m", "venv", "--clear", TOOLS / name)
    run(TOOLS / name / "bin" / "pip", "install", "--quiet", recipe.pypi)
    link(name)
    return True


def from_npm(name: str, recipe: Recipe) -> bool:
    if not recipe.npm:
        return False
    package = f"{recipe.npm}@{NPM_PINS[recipe.npm]}"
    run(program("npm"), "install", "--silent", "--global", "--prefix", TOOLS / name, package)
    link(name)
    return True


def install(name: str) -> None:
    sources: list[Callable[[str, Recipe], bool]] = [from_pypi, from_npm, from_conda, from_homebrew]
    # Ask for a password only when there is no other way.
    sources.insert(0 if os.geteuid() == 0 else len(sources), from_debian)
    if not any(source(name, RECIPES[name]) and is_installed(name) for source in sources):
        hint = ", or micromamba to get it from conda-forge" if RECIPES[name].conda else ""
        sys.exit(f"The tests need {name}. Put it on PATH{hint}, and run this again.")


if __name__ == "__main__":
    os.environ["PATH"] = search_path()  # Programs from npm look for `node` there.
    for name in sys.argv[1:] or RECIPES:
        if not is_installed(name):
            install(name)
