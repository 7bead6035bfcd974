"""`gradwire serve`."""

import math
import os
import re
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradwire_service.server import hangups

if TYPE_CHECKING:
    from gradwire_service.api.config import Config
    from gradwire_service.api.names import Names

_PORT = 8000
_KEEP_ALIVE_SECONDS = 75  # Longer than most clients' and proxies', so that they close first.
_TOKENS = "GRADWIRE_TOKENS"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _variable(name: str) -> str:
    return "GRADWIRE_" + name.upper().replace("-", "_")


def _option(name: str, help: str, panel: str | None = None, **more: Any) -> Any:
    variable = _variable(name)
    return typer.Option(f"--{name}", envvar=variable, help=help, rich_help_panel=panel, **more)


def _access(name: str, help: str, **more: Any) -> Any:
    return _option(name, help, "Access", **more)


def _limit(name: str, help: str, **more: Any) -> Any:
    return _option(name, help, "Limits", min=0, **more)


def _port(given: str | int) -> int:
    text = str(given).strip()
    # Kubernetes and Docker links put the address of a service named gradwire in GRADWIRE_PORT.
    # Ignore it: its port is the one that callers use, which may not be the container's.
    if re.match(r"(tcp|udp|sctp)://", text):
        return _PORT
    if not text.isdecimal() or int(text) > 65535:
        raise typer.BadParameter(f"{text!r} is not a number from 0 to 65535.")
    return int(text)


def _seconds(given: str | float) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(str(given).strip().removesuffix("s"))) < math.inf:
            return seconds
    raise typer.BadParameter(f"{given!r} is not a number of seconds above 0.")


def serve(
    context: typer.Context,
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "The port.", parser=_port, metavar="NUMBER")] = _PORT,
    redis: Annotated[str | None, _option("redis", "Store in this Redis.", metavar="URL")] = None,
    data: Annotated[
        Path | None,
        _option("data", "Store in SQLite, in this folder.", show_default="the user's own"),
    ] = None,
    workers: Annotated[int, _option("workers", "Processes that serve.", min=1)] = 1,
    keep_alive_seconds: Annotated[
        float,
        _option(
            "keep-alive-seconds",
            "How long an idle connection stays open. Set it above a load balancer's.",
            parser=_seconds,
            metavar="NUMBER",
        ),
    ] = _KEEP_ALIVE_SECONDS,
    plugin: Annotated[
        list[str] | None,
        _option("plugin", "Add the classes in this module, file or folder.", metavar="NAME"),
    ] = None,
    log_level: Annotated[
        LogLevel, _option("log-level", "With debug, every step is logged.", case_sensitive=False)
    ] = LogLevel.info,
    tokens_file: Annotated[
        Path | None, _access("tokens-file", "Read name:secret lines here, and again on SIGHUP.")
    ] = None,
    allow_anonymous: Annotated[
        bool, _access("allow-anonymous", "Listen beyond loopback without GRADWIRE_TOKENS.")
    ] = False,
    allowed_hosts: Annotated[
        str, _access("allowed-hosts", "More names to answer to without tokens, with commas.")
    ] = "",
    cors_origins: Annotated[
        str, _access("cors-origins", "The origins of web pages that may call, with commas.")
    ] = "",
    tls_cert: Annotated[Path | None, _access("tls-cert", "Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[Path | None, _access("tls-key", "Its key, if in another file.")] = None,
    max_body_bytes: Annotated[int | None, _limit("max-body-bytes", "Of any body.")] = None,
    max_json_bytes: Annotated[int | None, _limit("max-json-bytes", "Of a JSON body.")] = None,
    max_parameters: Annotated[int | None, _limit("max-parameters", "In a session.")] = None,
    max_tensors: Annotated[int | None, _limit("max-tensors", "In a session.")] = None,
    max_name_length: Annotated[
        int | None, _limit("max-name-length", "Of a tensor or worker.")
    ] = None,
    max_sessions: Annotated[int | None, _limit("max-sessions", "In the store.")] = None,
    max_workers: Annotated[int | None, _limit("max-workers", "In a session.")] = None,
    max_stall_seconds: Annotated[
        float | None, _limit("max-stall-seconds", "For which a body may stop arriving.")
    ] = None,
    max_in_flight_bytes: Annotated[
        int | None, _limit("max-in-flight-bytes", "Each process's memory for requests.")
    ] = None,
    max_cache_bytes: Annotated[
        int | None, _limit("max-cache-bytes", "Each process's memory for sessions.")
    ] = None,
    memory_share: Annotated[
        float, _limit("memory-share", "The part of the machine's memory that is its own.", max=1)
    ] = 1,
) -> None:
    """Run the service. Set GRADWIRE_TOKENS=name:secret,... to ask callers for tokens."""
    hangups.hold()
    # prometheus_client reads this at import, and would write into another application's folder.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    from gradwire_service.server import server

    if tls_key and not tls_cert:
        raise typer.BadParameter("--tls-key needs --tls-cert.")
    tls = [path for path in (tls_cert, tls_key) if path]
    server.run(read_config(context), host, port, workers, keep_alive_seconds, tls)


def read_config(context: typer.Context) -> "Config":
    """The application's settings, from the parsed flags and variables of `serve`."""
    from gradwire_service.api.config import Config
    from gradwire_service.server.memory import memory_bytes, memory_limits
    from gradwire_service.sessions import Limits

    flags = context.params
    if flags["redis"] and flags["data"]:
        raise typer.BadParameter("give --redis or --data, not both.")
    _check_variables(context)
    limits = memory_limits(memory_bytes(flags["memory_share"]) / flags["workers"])
    limits |= {k: v for k, v in flags.items() if k.startswith("max_") and v is not None}
    return Config(
        redis=flags["redis"],
        data=Path(flags["data"] or typer.get_app_dir("gradwire")).expanduser().absolute(),
        limits=Limits(**limits),
        names=_read_names(flags["tokens_file"]),
        tokens_file=flags["tokens_file"] and Path(flags["tokens_file"]).absolute(),
        allowed_hosts=_listed(flags["allowed_hosts"]),
        allow_anonymous=flags["allow_anonymous"],
        cors_origins=[origin.rstrip("/") for origin in _listed(flags["cors_origins"])],
        log_level=flags["log_level"],
        plugins=[name for given in flags["plugin"] or () for name in given.split(",") if name],
    )


def _read_names(file: str | None) -> "Names":
    from gradwire.protocol.errors import Invalid
    from gradwire_service.api import names

    if file and _TOKENS in os.environ:
        raise Invalid(f"Give {_TOKENS} or a token file, not both.")
    if file:
        return names.read_file(Path(file))
    if _TOKENS in os.environ:
        return names.read_variable(os.environ[_TOKENS])
    if file is not None or _variable("tokens-file") in os.environ:
        raise Invalid("--tokens-file or GRADWIRE_TOKENS_FILE is empty. Give a path, or unset it.")
    return names.Names()


def _check_variables(context: typer.Context) -> None:
    from gradwire.protocol.errors import Invalid
    from gradwire_service.server import variables

    flags = context.params
    sources = {_variable(name): context.get_parameter_source(name) for name in flags}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    variables.check(os.environ, {*sources, _TOKENS}, given | ({_TOKENS} & set(os.environ)))

    # A developer's shell may hold a caller's secret, which is harmless to a service on loopback.
    token = os.environ.get("GRADWIRE_TOKEN")
    has_tokens = _TOKENS in os.environ or flags["tokens_file"]
    if token and not has_tokens and (":" in token or flags["allow_anonymous"]):
        raise Invalid(
            "GRADWIRE_TOKEN is for callers, and this service would ask for no token. "
            "Set GRADWIRE_TOKENS=name:secret, or unset GRADWIRE_TOKEN."
        )
    redis = os.environ.get("GRADWIRE_REDIS") if flags["redis"] is None else flags["redis"]
    if redis == "" and not flags["data"]:
        raise Invalid(
            "--redis or GRADWIRE_REDIS is empty. Give a URL, or leave it out to store in SQLite."
        )


def _listed(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()
