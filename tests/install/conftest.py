import shutil

import pytest

from tests.install.tools import run
from tests.support.programs import ROOT, program


@pytest.fixture
def root(tmp_path):
    """The files that compose reads, without the developer's own .env."""
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))
    return tmp_path


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A new repository with what a clone would have, were the working tree committed as it is."""
    folder = tmp_path_factory.mktemp("checkout")
    git = program("git")
    names = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run(git, "init", cwd=folder)
    run(git, "add", ".", cwd=folder)
    run(git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy", cwd=folder)
    return folder
