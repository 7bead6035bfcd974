"""What every request passes: access, a request id, errors as problems, then metrics and a log."""

import logging
import re
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradwire.protocol.errors import GradwireError, Overloaded, PluginFailed, Refused
from gradwire_service.api import replies
from gradwire_service.api.call import Call
from gradwire_service.api.caller import Caller
from gradwire_service.api.middleware import guests, headers, owners
from gradwire_service.api.middleware.access import Access
from gradwire_service.api.middleware.metrics import Metrics
from gradwire_service.api.routes import parts, steps
from gradwire_service.sessions import Replica, failure_in_plugin, reserve_for, tokens, unique_name

logger = logging.getLogger("gradwire")

_STEP = re.compile(
    r"/v1/sessions/([^/]+)/(?:step|(?:parts/([A-Za-z0-9]{1,32})|deltas)/([0-9]{1,4}))"
).fullmatch
_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}").fullmatch
_READS = ("GET", "HEAD")


class Gate:
    """Checks each request before a route sees it, and frees its memory however it ends."""

    def __init__(self, app: ASGIApp, replica: Replica, access: Access, metrics: Metrics) -> None:
        self._app, self._replica, self._access, self._metrics = app, replica, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = scope["gradwire.call"] = Call(scope, self._replica)
        given_id = call.headers.get(b"x-request-id", b"")
        request_id = given_id if given_id and _REQUEST_ID(given_id) else unique_name().encode()
        began, status, bytes_sent, replying_at = time.perf_counter(), 0, 0, 0.0
        failure: BaseException | None = None

        async def send_counted(message: Message) -> None:
            nonlocal status, bytes_sent, replying_at
            if "status" in message:
                status, replying_at = message["status"], time.perf_counter()
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if scope["method"] in _READS:
                    message["headers"] += _cache_headers(scope["path"], message["headers"])
            bytes_sent += len(message.get("body", b""))
            await send(message)

        try:
            headers.merge_repeated(scope, call.headers)
            send_reply = await self._let_in(call, scope, send_counted)
            headers.check_conditions(scope, call.headers)
            await self._route(call, scope, receive, send_reply)
        except ClientDisconnect:
            return
        except (Exception, SystemExit) as error:  # A plug-in must not end the process.
            failure = error.with_traceback(None) if isinstance(error, GradwireError) else error
            if not status:
                await replies.problem(_problem(error))(scope, receive, send_counted)
        finally:
            call.release()
            del scope["gradwire.call"]
        ended = time.perf_counter()
        if call.account and not failure:
            sent = 0 if scope["method"] == "HEAD" else bytes_sent
            self._replica.traffic.add(call.account, call.body.bytes_read, sent)
        if call.seconds:
            call.seconds |= {"reply": ended - replying_at, "total": ended - began}
        self._metrics.count(call, status, bytes_sent, _problem(failure).code if failure else None)
        _log(scope, call, request_id, status, ended - began, failure)

    async def _let_in(self, call: Call, scope: Scope, send: Send) -> Send:
        """Find the call's caller and owner, or raise. Returns the `send` for its reply."""
        asked, caller = owners.take_prefix(scope), self._access.caller(scope, call.headers)
        if isinstance(caller, Caller):
            call.caller = caller
        else:
            send = await guests.admit(call, caller, scope["path"], send)
        call.owner = owners.owner_for(call.caller, asked, scope["path"])
        return send

    async def _route(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """Steps bypass FastAPI, whose dispatch takes as long as a whole small step."""
        reserve_for(call.caller.name)  # So an admin's export does not depend on its owner's quota.
        match = _STEP(scope["path"])
        id, upload, index = match.groups() if match else ("", None, None)
        if match and scope["method"] == "POST" and not index:
            reply = await steps.step(call, id)
        elif scope["method"] == "PUT" and upload and index:
            reply = await parts.put_part(call, id, upload, int(index))
        elif scope["method"] == "GET" and index and not upload:
            reply = await parts.get_round_part(call, id, int(index))
        else:
            return await self._app(scope, receive, send)
        return await reply(scope, receive, send)


def _cache_headers(path: str, present: replies.Headers) -> replies.Headers:
    """Forbid caching of reads, or a cache could serve old parameters."""
    if any(name == b"cache-control" for name, _ in present):
        return []
    return [(b"cache-control", b"no-store"), *[(b"vary", b"Accept")] * path.endswith("/params")]


def _problem(error: BaseException) -> GradwireError:
    if isinstance(error, GradwireError):
        return error
    if isinstance(error, MemoryError):
        return Overloaded("The service is out of memory. Send this again shortly.", limit="memory")
    return failure_in_plugin(error) or GradwireError(
        "The service failed. Its log has the cause, under this X-Request-Id."
    )


def _log(
    scope: Scope,
    call: Call,
    request_id: bytes,
    status: int,
    seconds: float,
    error: BaseException | None,
) -> None:
    """Logs no header, query or refusal's detail, since they may hold a token or a tensor."""
    level, message = logging.INFO, "request"
    if error is None and (scope["method"] in _READS or call.seconds or "/parts/" in scope["path"]):
        level = logging.DEBUG
    elif error and (isinstance(error, PluginFailed) or not isinstance(error, Refused)):
        level, message = logging.WARNING, _problem(error).detail
    unexpected = None if isinstance(error, GradwireError) else error
    if logger.isEnabledFor(level := logging.ERROR if unexpected else level):
        fields = {
            "request_id": request_id.decode(),
            "owner": call.owner,
            "token": call.proof and call.proof.id,
            "method": scope["method"],
            "path": tokens.without_secrets(scope["path"])[:300],
            "moved_to": call.moved_to,
            "status": status,
            "problem": error and _problem(error).code,
            "ms": round(1000 * seconds, 2),
        }
        if call.caller.name != call.owner:
            fields["caller"] = call.caller.name
        logger.log(level, message, extra=fields, exc_info=unexpected)
