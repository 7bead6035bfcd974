"""The service's addresses, and the token, TLS context and proxy that reach each."""

import os
import re
import ssl
from collections.abc import Sequence

import httpx

from gradwire.protocol.errors import Invalid
from gradwire.transport.proxies import is_local, proxy_for
from gradwire.version import __version__

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS = 4.0

Urls = str | Sequence[str]
"""One URL, or those of replicas that share a store: a list, or a string with commas."""


class Endpoint:
    """A checked URL and token. It makes no connection."""

    def __init__(self, url: str, token: str | None, tls: ssl.SSLContext | None) -> None:
        parsed = _parse(url)
        self.authority = parsed.netloc.decode()
        self.host = parsed.raw_host.decode()
        self.port = parsed.port or (443 if parsed.scheme == "https" else 80)
        self.origin = f"{parsed.scheme}://{self.authority}"
        base = parsed.raw_path.decode().rstrip("/").removesuffix("/v1")
        self.url = self.origin + base
        self.prefix = base + "/v1"
        self.root = re.sub(r"/owners/[^/]+$", "", self.url)
        self.owner_path = self.url.removeprefix(self.root)
        """The /owners/NAME that follows `root`, if the URL has one."""
        self.tls = (tls or httpx.create_ssl_context()) if parsed.scheme == "https" else None
        self.is_local = is_local(self.host)
        self.proxy = proxy_for(parsed.scheme, self.host, self.port)
        self.headers = {"User-Agent": f"gradwire/{__version__}", "Accept-Encoding": "identity"}
        if token := (os.environ.get("GRADWIRE_TOKEN", "") if token is None else token).strip():
            if not re.fullmatch(r"[ -~]+", token):
                raise Invalid("The token holds a line break or a character that is not ASCII.")
            self.headers["Authorization"] = f"Bearer {token}"


def endpoints_of(
    urls: Urls | None, token: str | None, tls: ssl.SSLContext | None
) -> list[Endpoint]:
    """The replicas of one service, for one owner's sessions."""
    endpoints = read_urls(urls, token, tls)
    if len({each.owner_path for each in endpoints}) > 1:
        raise Invalid(
            "The service's URLs lead to different owners' sessions. "
            "End each with the same /owners/NAME."
        )
    return endpoints


def read_urls(urls: Urls | None, token: str | None, tls: ssl.SSLContext | None) -> list[Endpoint]:
    """An endpoint for each distinct URL. The defaults come from the environment."""
    if urls is None or urls == "":
        urls = os.environ.get("GRADWIRE_URL") or DEFAULT_URL
    texts = urls if isinstance(urls, Sequence) and not isinstance(urls, str) else [urls]
    if not all(isinstance(text, str) for text in texts):
        raise Invalid(f"The service's URL must be a string or a list of them, as in {DEFAULT_URL}.")
    found: dict[str, Endpoint] = {}
    for url in filter(str.strip, ",".join(texts).split(",")):
        endpoint = Endpoint(url, token, tls)
        found[endpoint.url] = endpoint
        tls = tls or endpoint.tls  # Loading the certificates is slow, so do it once.
    if not found:
        raise Invalid(f"The list of the service's URLs is empty. Give one, as in {DEFAULT_URL}.")
    return list(found.values())


def _parse(url: str) -> httpx.URL:
    advice = f"Write it as in {DEFAULT_URL}."
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL as error:
        raise Invalid(f"The service's URL is not valid ({error}). {advice}") from None
    if parsed.userinfo:
        raise Invalid("The service's URL holds a user name. Pass the secret as `token`.")
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
        raise Invalid(f"The service's URL needs http or https, a host, and no query. {advice}")
    return parsed
