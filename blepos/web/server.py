"""The HTTP server: access checks, static files and the event stream."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from blepos.application.errors import IncompatibleModelError
from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.web.access import AccessControl, Permission
from blepos.web.feed import Feed

MAX_BROWSERS = 32
MAX_REQUEST_BYTES = 100_000
WRITE_TIMEOUT_S = 10.0

_SEND_BUFFER_BYTES = 64_000  # by default the kernel would buffer megabytes of stale frames
_PUBLIC_PATHS = ("/", "/static", "/healthz")
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

# aiohttp logs the offending line of each malformed request, which may contain the token.
_disabled_logger = logging.getLogger("blepos.http")
_disabled_logger.disabled = True


class WebServer:
    """Serves the web UI and the frames of `feed`. Rejections are counted in `dropped`."""

    def __init__(self, access: AccessControl, feed: Feed, dropped: Counter[str]) -> None:
        self._access, self._feed, self._dropped = access, feed, dropped
        self._fault_state = FaultState("a request from the page failed")
        self._app = web.Application(
            middlewares=[self._guard_request], client_max_size=MAX_REQUEST_BYTES
        )
        self._app.on_response_prepare.append(_add_headers)
        self.router = self._app.router
        self.router.add_get("/", _serve_index)
        self.router.add_static("/static", _STATIC_DIRECTORY)
        self.router.add_get("/api/stream", self._stream_frames, allow_head=False)

    def add_json_route(
        self, path: str, request_type: Any, handler: Callable[[Any], Awaitable[object]]
    ) -> None:
        """Route POST `/api/<path>` to `handler`, whose result is sent as JSON.

        The JSON body is decoded as `request_type`.
        """

        async def handle_request(request: web.Request) -> web.Response:
            return make_json_response(
                await handler(msgspec.json.decode(await request.read(), type=request_type))
            )

        self.router.add_post(f"/api/{path}", handle_request)

    async def run(self) -> None:
        runner = web.AppRunner(
            self._app,
            access_log=None,
            logger=_disabled_logger,
            keepalive_timeout=30,
            shutdown_timeout=0.1,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, await self._access.wait_until_bound()).start()
            self._access.log_url()
            await self._feed.run()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Apply access control, and convert the exceptions of `handler` to JSON error responses."""
        if (rejection := self._check_access(request)) is not None:  # responses may be falsy
            self._dropped["refused_request"] += 1
            return rejection
        try:
            return await handler(request)
        except (InputError, msgspec.DecodeError, UnicodeError) as error:
            status = 409 if isinstance(error, IncompatibleModelError) else 400
            return make_json_response({"error": str(error), "code": type(error).__name__}, status)
        except RecursionError:
            return _make_error_response(400, "the request is nested too deeply")
        except web.HTTPRequestEntityTooLarge:
            return _make_error_response(413, "the request is too large")
        except web.HTTPException, ConnectionError:
            raise
        except OSError as error:
            cause = f"{error.filename or 'the disk'}: {error.strerror}; check its space and owner"
        except Exception as error:
            cause = f"{request.path}: {type(error).__name__}: {error}"
        self._fault_state.report_fault(cause)
        return _make_error_response(500, cause)

    def _check_access(self, request: web.Request) -> web.Response | None:
        """Return an error response if `request` is not allowed, or else None."""
        access, host = self._access, request.headers.get("Host", "")
        required_permission = self._get_required_permission(request)
        is_public = required_permission is Permission.PUBLIC
        # Another site can embed the stream, with no Origin header, to exhaust the connection limit.
        if not is_public and request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            return _make_error_response(403, "the request comes from another site's page")
        if access.is_ingress(request.remote):  # allowed under any of Home Assistant's hostnames
            return None
        if not access.is_allowed_host(host):
            return _make_error_response(403, "blepos does not go by this name; add it to web.hosts")
        if "Origin" in request.headers and not access.is_allowed_origin(
            request.headers["Origin"], host
        ):
            return _make_error_response(403, "the request comes from another site's page")
        permission = access.get_permission(request.headers.get("Authorization", ""))
        if permission >= required_permission:
            return None
        if permission is Permission.READ:
            return _make_error_response(403, "this token can read only /api/v1 and /metrics")
        rejection = _make_error_response(401, "the token is missing or wrong")
        rejection.headers["WWW-Authenticate"] = "Bearer"
        return rejection

    def _get_required_permission(self, request: web.Request) -> Permission:
        """Return the permission for the matched route of `request`, or else for its path."""
        resource = request.match_info.route.resource
        path = resource.canonical if resource else request.path
        if path in _PUBLIC_PATHS or (path == "/metrics" and self._access.has_public_metrics):
            return Permission.PUBLIC
        is_read_only = path == "/metrics" or path.startswith("/api/v1/")
        return Permission.READ if is_read_only else Permission.FULL

    async def _stream_frames(self, request: web.Request) -> web.StreamResponse:
        """Send server-sent events until the client disconnects or a write times out."""
        if self._feed.subscriber_count >= MAX_BROWSERS or not (transport := request.transport):
            self._dropped["surplus_browser"] += 1
            return _make_error_response(
                503, f"{MAX_BROWSERS} browsers are watching already; close one"
            )
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        )
        self._feed.subscriber_count += 1
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                async for frame in self._feed.iter_frames():
                    async with asyncio.timeout(WRITE_TIMEOUT_S):
                        await response.write(frame)
        except TimeoutError:
            self._dropped["stalled_browser"] += 1
        finally:
            self._feed.subscriber_count -= 1
            transport.abort()
        return response


async def _serve_index(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC_DIRECTORY / "index.html")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
    is_file = isinstance(response, web.FileResponse)
    response.headers["Cache-Control"] = "private, no-cache" if is_file else "no-store"


def make_json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def _make_error_response(status: int, message: str) -> web.Response:
    return make_json_response({"error": message}, status)
