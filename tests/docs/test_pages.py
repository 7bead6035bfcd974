"""The README and the docs: each snippet runs as written, and each link leads somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import preloaded
from tests.support.server import clean_environment
from tests.support.service import Service

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), ROOT / "client" / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# These install or start things, so tests/install runs them, or CI itself.
RUN_ELSEWHERE = ("docker compose up", "pip install ", "gradwire serve", "scripts/test")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def snippets(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "\n".join(blocks).splitlines()
    return "\n".join(line for line in lines if not line.startswith(RUN_ELSEWHERE)).strip()


@pytest.fixture(scope="module")
def own_service():
    """The pages name their sessions, so they get a service on which no name is taken."""
    with Service() as service:
        yield service


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "language"),
    [(name_of(page), kind) for page in PAGES for kind in ("python", "sh") if snippets(page, kind)],
)
def test_the_snippets_run(own_service, page, language, tmp_path):
    script = snippets(ROOT / page, language).replace(":8000", f":{own_service.port}")
    command = [sys.executable, "-c", script]
    if language == "sh":
        command = ["bash", "-ec", f'curl() {{ command curl --fail "$@"; }}\n{script}']
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = clean_environment(GRADWIRE_URL=own_service.url, PATH=path, no_proxy="*")
    modules = preloaded.TORCH if language == "python" and "torch" in script else ()
    ran = preloaded.run(command, modules, cwd=tmp_path, env=variables)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"
