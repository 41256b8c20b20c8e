"""Access control for the web UI: listen address, bearer token, and Host and Origin checks."""

import asyncio
import ipaddress
import os
import re
import secrets
import socket
import stat
import sys
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from urllib.parse import quote, urlsplit

import structlog

from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.storage.config import WebConfig
from blepos.storage.default_paths import TOKEN_NAME
from blepos.storage.edits.versions import write_private_file

_BIND_RETRY_DELAY_S = 1.0
_LISTEN_ADDRESS_PATTERN = re.compile(r"(?:\[(.+)\]:|([^:]+):)?(\d{1,5})")
_TOKEN_PATTERN = re.compile(r"[!-~]{16,512}")
_TOKEN_BYTES = 18
_TEMPORARY_TOKEN = secrets.token_urlsafe(_TOKEN_BYTES)  # survives a restart within the process

log = structlog.get_logger()


class Permission(IntEnum):
    """What a request may do. Each level includes those below it."""

    PUBLIC = 0  # the static files and /healthz
    READ = 1  # /api/v1 and /metrics
    FULL = 2


class IngressWebSettings(WebConfig, kw_only=True):
    """Web settings of a Home Assistant add-on, which trusts requests from `ingress_peer`.

    A configuration file cannot produce this type, so no other deployment trusts a peer.
    """

    ingress_peer: str


class AccessControl:
    """The listening socket and the rules for accepting requests.

    Invalid `settings` raise InputError immediately; an unavailable address can be retried. The
    default token file is in `directory`. If it cannot be used, or is missing and `is_temporary` is
    true, the token lasts only as long as the process.
    """

    def __init__(self, settings: WebConfig, directory: Path, is_temporary: bool = False) -> None:
        self._host, self._port = _parse_listen_address(settings.listen)
        self._socket: socket.socket | None = None
        self.bind_fault = FaultState("waiting for the page's address; positions go on")
        self._ingress_peer = (
            settings.ingress_peer if isinstance(settings, IngressWebSettings) else None
        )
        hostname, is_local = socket.gethostname().lower(), _is_loopback(self._host)
        self._mdns_name = f"{hostname.partition('.')[0]}.local"
        self._allowed_hostnames = {
            "localhost",
            self._host.lower(),
            *map(_parse_hostname, settings.hosts),
        }
        if not is_local:
            self._allowed_hostnames |= {hostname, self._mdns_name}
        # An additional hostname for a loopback address implies a proxy, and so remote clients.
        self.has_public_metrics = is_local and not settings.hosts
        self._token_path: Path | None = Path(settings.token_file or directory / TOKEN_NAME)
        try:
            self._token = _load_token(
                self._token_path, bool(settings.token_file) or not is_temporary
            )
        except OSError:
            if settings.token_file:
                raise
            self._token_path, self._token = None, _TEMPORARY_TOKEN
        self._permissions = {self._token: Permission.FULL}
        if path := settings.read_token_file:
            if (read_token := _load_token(Path(path), may_create=True)) == self._token:
                raise InputError(
                    f"{path}: web.read_token_file holds the full token; name another file"
                )
            self._permissions[read_token] = Permission.READ

    def bind_socket(self) -> socket.socket:
        """Bind and return the socket, or raise InputError. `url` then has the actual port."""
        if not self._socket or self._socket.fileno() < 0:
            self._socket = _create_server_socket(self._host, self._port)
            self._port = self._socket.getsockname()[1]
        return self._socket

    async def wait_until_bound(self) -> socket.socket:
        """Retry binding until the port is free and the address is assigned, such as by DHCP."""
        while True:
            try:
                # A DNS lookup can take seconds.
                listener = await asyncio.to_thread(self.bind_socket)
            except InputError as error:
                self.bind_fault.report_fault(str(error))
            else:
                self.bind_fault.clear()
                return listener
            await asyncio.sleep(_BIND_RETRY_DELAY_S)

    @property
    def url(self) -> str:
        host = self._mdns_name if self._host in ("0.0.0.0", "::") else self._host
        return f"http://{f'[{host}]' if ':' in host else host}:{self._port}/"

    @property
    def link(self) -> str:
        """The URL with the token. It is in the fragment, which a browser never transmits."""
        return f"{self.url}#token={quote(self._token, safe='')}"

    def is_ingress(self, peer: str | None) -> bool:
        """Return whether `peer` is Home Assistant's ingress, which authenticates its users.

        Only the peer address is checked; no header is trusted.
        """
        return self._ingress_peer is not None and peer == self._ingress_peer

    def log_url(self) -> None:
        """Log the URL, and give the link with the token unless others could read it there.

        Standard error is private if it is a terminal or a pipe, as in a container. For a file or
        the journal, only the token file's path is logged, unless there is no such file.
        """
        path, is_terminal = self._token_path, sys.stderr.isatty()
        fields = {"token_file": str(path.absolute())} if path else {}
        if not is_terminal and (not path or (_is_stderr_pipe() and not self._ingress_peer)):
            fields["link"] = self.link
        log.info("serving the page", url=self.url, **fields)
        if is_terminal:
            print(f"Open {self.link}", file=sys.stderr)

    def is_allowed_host(self, host: str) -> bool:
        """Return whether the Host header `host` is allowed.

        Hostnames must be listed, to prevent DNS rebinding. IP literals cannot be rebound.
        """
        name = _parse_hostname(host)
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return bool(name) and name in self._allowed_hostnames

    def is_allowed_origin(self, origin: str, host: str) -> bool:
        return origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")

    def get_permission(self, authorization: str) -> Permission:
        """Return the permission of the bearer token in the header `authorization`."""
        scheme, _, client_token = authorization.partition(" ")
        if scheme.lower() == "bearer" and client_token.isascii():
            for token, permission in self._permissions.items():
                if secrets.compare_digest(client_token.strip(), token):
                    return permission
        return Permission.PUBLIC


def _is_stderr_pipe() -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode)
    return False


def _parse_listen_address(listen: str) -> tuple[str, int]:
    if not (match := _LISTEN_ADDRESS_PATTERN.fullmatch(listen)) or int(match[3]) > 65_535:
        raise InputError(f"the page cannot listen on {listen!r}; write HOST:PORT, as 0.0.0.0:8080")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _create_server_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number).lower() if error_number > 0 else "no such host"
        raise InputError(
            f"the page cannot listen on {host}:{port} ({cause}); "
            "give --web or web.listen a free port and an address of this machine"
        ) from None


def _parse_hostname(host: str) -> str:
    with suppress(ValueError):
        if not (url := urlsplit(f"//{host}")).username:
            return (url.hostname or "").removesuffix(".")
    return ""


def _load_token(path: Path, may_create: bool) -> str:
    if may_create and not path.exists():
        write_private_file(path, secrets.token_urlsafe(_TOKEN_BYTES).encode() + b"\n")
    if not _TOKEN_PATTERN.fullmatch(token := path.read_text("utf-8-sig", "replace").strip()):
        raise InputError(
            f"{path}: a token is 16 to 512 ASCII characters with no space; "
            "write one there, or delete the file to have one made"
        )
    return token
