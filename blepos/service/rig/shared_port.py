"""The protocol and client for accessing a serial port that the service holds on this host.

The service sends `ACCEPT` or `REJECT`, then a `DATA` frame for each read and a `REPLY` for each
request. A request is one line of JSON.
"""

import asyncio
import os
import socket
import stat
import struct
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from blepos.service.rig.port import PortError

ACCEPT, REJECT, DATA, REPLY = range(4)

_FRAME_HEADER = struct.Struct("<BI")  # frame type, payload length
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SO_PEERGROUPS = 59  # not defined by the socket module
_HANDSHAKE_TIMEOUT_S, _REPLY_TIMEOUT_S = 5.0, 120.0


def get_socket_address(device: os.stat_result) -> str:
    """Return the abstract socket address for `device`.

    An abstract socket needs no shared directory, and disappears when its process exits.
    """
    return f"\0blepos/port/{device.st_dev}/{device.st_ino}"


def encode_frame(frame_type: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEADER.pack(frame_type, len(payload)) + payload


async def abort_connection(peer: asyncio.StreamWriter) -> None:
    peer.transport.abort()
    with suppress(OSError):  # asyncio logs a traceback for an unretrieved reset
        await peer.wait_closed()


def is_trusted(peer: asyncio.StreamWriter, device: os.stat_result) -> bool:
    """Return whether `peer` is root, the current user, or has permission to open `device`."""
    getsockopt = peer.get_extra_info("socket").getsockopt
    _, uid, gid = _CREDENTIALS.unpack(
        getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    groups = [gid]
    with suppress(OSError):  # the group list exceeds getsockopt's buffer limit
        groups += array("I", getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
    shift = 6 if uid == device.st_uid else 3 if device.st_gid in groups else 0
    required_mode = (stat.S_IROTH | stat.S_IWOTH) << shift
    return uid in (0, os.geteuid()) or device.st_mode & required_mode == required_mode


class SharedPort:
    """A client of the service's port sharing server."""

    def __init__(self, path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self._path, self._reader, self._writer = path, reader, writer
        self._replies = asyncio.Queue[bytes]()
        self._request_lock = asyncio.Lock()

    @classmethod
    async def connect(cls, path: str) -> Self | None:
        """Connect to the service that holds the port at `path`. Return None if there is none."""
        try:
            device = Path(path).stat()  # noqa: ASYNC240
            reader, writer = await asyncio.open_unix_connection(get_socket_address(device))
        except OSError:
            return None
        port = cls(path, reader, writer)
        try:
            await port._perform_handshake(device)
        except BaseException:
            port.close()
            raise
        return port

    def close(self) -> None:
        self._writer.close()

    async def read_forever(self, on_data: Callable[[bytes], None]) -> NoReturn:
        while True:
            frame_type, payload = await self._read_frame()
            (on_data if frame_type == DATA else self._replies.put_nowait)(payload)

    async def send_request(self, request: bytes) -> bytes:
        """Send `request` and return the reply. `read_forever` must be running."""
        async with self._request_lock:
            self._writer.write(request + b"\n")
            try:
                return await asyncio.wait_for(self._replies.get(), _REPLY_TIMEOUT_S)
            except TimeoutError:
                raise PortError(f"{self._path}: the service does not answer; restart it") from None

    async def _perform_handshake(self, device: os.stat_result) -> None:
        if not is_trusted(self._writer, device):  # any user can bind an abstract address
            raise PortError(f"{self._path}: in use, and shared by a user who has no right to it")
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                frame_type, cause = await self._read_frame()
        except TimeoutError:
            frame_type, cause = REJECT, b"does not answer; restart it"
        if frame_type != ACCEPT:
            raise PortError(f"{self._path}: in use by the service, which {cause.decode()}")

    async def _read_frame(self) -> tuple[int, bytes]:
        try:
            frame_type, length = _FRAME_HEADER.unpack(
                await self._reader.readexactly(_FRAME_HEADER.size)
            )
            return frame_type, await self._reader.readexactly(length)
        except OSError, asyncio.IncompleteReadError:
            await abort_connection(self._writer)
            raise PortError(
                f"{self._path}: the service has stopped sharing it; see its log, and try again"
            ) from None
