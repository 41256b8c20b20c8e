"""Shares the service's serial ports with `survey`, `record`, `doctor` and `anchors`."""

import asyncio
import os
from collections import Counter
from contextlib import closing, suppress
from typing import NoReturn

import msgspec

from blepos.logs import FaultState
from blepos.receivers.inputs import DecodedInput
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.rig import operations
from blepos.service.rig.coordinator import Coordinator
from blepos.service.rig.shared_port import (
    ACCEPT,
    DATA,
    REJECT,
    REPLY,
    abort_connection,
    encode_frame,
    get_socket_address,
    is_trusted,
)

MAX_CLIENTS = 8
MAX_BACKLOG_BYTES = 1_000_000  # 90 s at full UART load

_RETRY_DELAY_S = 5.0


class PortSharingServer(Component):
    """Streams a coordinator's data to clients on a Unix socket, and executes their requests."""

    component_name = "port sharing"

    def __init__(
        self, installation: Installation, coordinator: Coordinator, dropped: Counter[str]
    ) -> None:
        self._installation, self._coordinator, self._dropped = installation, coordinator, dropped
        coordinator.share_port = self.serve
        self._clients: set[asyncio.StreamWriter] = set()
        self._client_tasks: set[asyncio.Task[None]] = set()
        self._listen_fault = FaultState("other commands cannot use the port while the service runs")
        coordinator.on_input.append(self._forward_input)

    def get_failure_cause(self) -> str | None:
        return self._listen_fault.cause

    async def serve(self, device: os.stat_result) -> NoReturn:
        """Accept clients for `device` until cancelled, which happens when the port closes."""

        def accept_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not is_trusted(writer, device):
                self._reject_client(writer, "shares it only with its group; join that, or use sudo")
            elif len(self._client_tasks) >= MAX_CLIENTS:
                self._reject_client(
                    writer, f"shares it with {MAX_CLIENTS} commands already; stop one"
                )
            else:
                self._client_tasks.add(
                    client_task := asyncio.create_task(self._serve_client(reader, writer))
                )
                client_task.add_done_callback(self._client_tasks.discard)

        try:
            while True:
                try:
                    server = await asyncio.start_unix_server(
                        accept_client,
                        get_socket_address(device),
                        limit=operations.MAX_REQUEST_BYTES,
                    )
                except OSError as error:
                    self._listen_fault.report_fault(f"{self._coordinator.path}: {error.strerror}")
                    await asyncio.sleep(_RETRY_DELAY_S)
                else:
                    self._listen_fault.clear()
                    with closing(server):
                        await asyncio.Event().wait()
        finally:
            for client_task in self._client_tasks:
                client_task.cancel()

    def _reject_client(self, writer: asyncio.StreamWriter, cause: str) -> None:
        self._dropped["refused_client"] += 1
        writer.write(encode_frame(REJECT, cause.encode()))
        writer.close()

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        installation = self._installation
        writer.write(encode_frame(ACCEPT))
        self._clients.add(writer)
        try:
            with suppress(OSError):
                while not writer.is_closing() and (line := await reader.readline()):
                    request = msgspec.json.decode(line, type=operations.Request)
                    reply = await operations.execute_request(
                        request, self._coordinator, installation.config, installation.site
                    )
                    self._send_frame(writer, encode_frame(REPLY, msgspec.json.encode(reply)))
                    await asyncio.sleep(0)
        except ValueError, msgspec.DecodeError:
            self._dropped["malformed_request"] += 1
        finally:
            self._clients.discard(writer)
            await abort_connection(writer)

    def _forward_input(self, decoded: DecodedInput) -> None:
        for writer in self._clients:
            self._send_frame(writer, encode_frame(DATA, decoded.record.data))

    def _send_frame(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        """Write `data`, and disconnect the client if its backlog exceeds `MAX_BACKLOG_BYTES`."""
        if writer.is_closing():
            return
        writer.write(data)
        if writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self._dropped["slow_client"] += 1
            writer.transport.abort()
