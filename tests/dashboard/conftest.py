import secrets

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from gradwire import Client
from tests.dashboard.setups import DESKTOP
from tests.support.programs import program
from tests.support.service import Service

DISABLED_FEATURES = [
    # These start processes for each new window, which cost as much as the test in it.
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxFullPopup",
    "WebUIOmniboxPopup",
    # Playwright turns these off, and this list replaces its own.
    "AimEnabled",
    "AvoidCorsURLLoaderRestartOnRedirect",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsFirstBalancedModeAutoEnable",
    "HttpsUpgrades",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "PreconnectToSearch",
    "ThirdPartyStoragePartitioning",
]
CHROMIUM_FLAGS = [
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    # As if offline: no name resolves, so a page that needed the internet would fail.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


# Not for the whole session: Playwright occupies this thread's event loop, which other tests need.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=CHROMIUM_FLAGS
        )
        yield browser
        browser.close()


@pytest.fixture
def device():
    return DESKTOP


@pytest.fixture
def locale():
    return "en-US"


@pytest.fixture
def store():
    return "redis"


@pytest.fixture(scope="session")
def sqlite_service():
    with Service() as service:
        yield service


@pytest.fixture
def service(service, store, request):
    """The suite's own service, which stores in Redis, unless the test asks for SQLite."""
    return service if store == "redis" else request.getfixturevalue("sqlite_service")


@pytest.fixture
def client(service):
    with Client(service.url) as client:
        yield client


@pytest.fixture
def http(service):
    # Plain HTTP, so skip loading certificates.
    with httpx.Client(base_url=service.url, trust_env=False, verify=False, timeout=120) as http:
        yield http


@pytest.fixture
def page(browser, service, device, locale):
    """Fails the test on any script error, breach of the page's policy or foreign request."""
    context = browser.new_context(base_url=service.url, locale=locale, **device)
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    faults = []

    def hear(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def see(request):
        if not request.url.removeprefix("blob:").startswith("http://127.0.0.1:"):
            faults.append(request.url)

    page.on("console", hear)
    page.on("request", see)
    page.on("pageerror", lambda error: faults.append(error.stack))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def new_id():
    return lambda: f"web-{secrets.token_hex(4)}"
