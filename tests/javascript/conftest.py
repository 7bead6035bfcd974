import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gradwire import Client
from tests.dashboard.conftest import browser  # noqa: F401 (a fixture)
from tests.javascript.runtimes import HERE, PACKAGE, PAGE, TOKEN, in_node, in_page, run
from tests.support.proxy import Proxy
from tests.support.service import Service


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A user's project, with the package installed from its tarball."""
    folder = tmp_path_factory.mktemp("javascript")
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "index.html").write_text(PAGE)
    shutil.copytree(HERE / "cases", folder / "cases")
    tarball = run("npm", "pack", "--silent", PACKAGE, cwd=folder).strip()
    run("npm", "install", "--offline", "--no-audit", f"./{tarball}", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def site(project):
    """The origin that serves the project's files."""
    files = partial(SimpleHTTPRequestHandler, directory=project)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def own_service(site):
    """It lets the site in, and tests may restart it."""
    with Service("--cors-origins", site, env={"GRADWIRE_TOKENS": f"js:{TOKEN}"}) as service:
        yield service


@pytest.fixture
def python(own_service):
    with Client(own_service.url, TOKEN) as client:
        yield client


@pytest.fixture
def proxy(own_service):
    with Proxy(own_service.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def page(browser, site):  # noqa: F811
    page = browser.new_page()
    page.goto(site)
    return page


@pytest.fixture(params=["node", "chromium"])
def call(request, project, own_service):
    """Calls a function of cases/ with the client's options and any others, and gives its result."""
    if request.param == "node":
        runtime = partial(in_node, project)
    else:
        runtime = partial(in_page, request.getfixturevalue("page"))
    access = {"url": own_service.url, "token": TOKEN}
    return lambda case, **options: runtime(case, access | options)
