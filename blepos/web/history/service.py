"""The service's History tab: queries, tag deletion, backup and restore."""

import asyncio
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO
from urllib.parse import quote

from aiohttp import web
from msgspec import Struct

from blepos.application.change_log import get_change_log
from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.history.eraser import TagEraser
from blepos.service.history.recorder import HistoryRecorder
from blepos.service.installation import Installation
from blepos.storage.files import attribute_errors_to
from blepos.web.history.queries import register_history_routes
from blepos.web.hooks import WebHooks
lazy from blepos.storage.backup.create import write_backup
lazy from blepos.storage.backup.restore import stage_backup

_CHUNK_BYTES = 1 << 18
_TRANSFER_TIMEOUT_S = 60.0


class _DeleteTagRequest(Struct):
    tag: str


class HistoryTab(Component):
    """The routes of the History tab."""

    component_name = "history UI"

    def __init__(
        self,
        hooks: WebHooks,
        installation: Installation,
        history: HistoryRecorder,
        eraser: TagEraser | None,
    ) -> None:
        self._installation, self._feed, self._history = installation, hooks.feed, history
        self._config_path = installation.config_path or Path()
        self._directory = self._config_path.parent
        self._backup_lock = asyncio.Lock()  # held during a backup or a restore
        register_history_routes(hooks.server, hooks.feed, lambda: Path(history.settings.file))
        if eraser:
            hooks.server.add_json_route(
                "history/forget", _DeleteTagRequest, lambda request: eraser.delete_tag(request.tag)
            )
            hooks.server.router.add_post("/api/backup", self._send_backup)
            hooks.server.router.add_post("/api/backup/restore", self._restore_backup)
        self.handle_reload()

    def handle_reload(self) -> None:
        self._feed.update_state(keep_days=self._history.settings.keep_days)

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._feed.forget_last_positions(names_by_id.values())

    async def _send_backup(self, request: web.Request) -> web.StreamResponse:
        """Stream a backup without secrets, so that the broker's password stays on the host."""

        def write_archive(file: BinaryIO) -> list[str]:
            installation, name = self._installation, self._directory / "backup"
            return write_backup(
                file, self._config_path, lambda: installation.config, name, include_secrets=False
            )

        with TemporaryFile(dir=self._directory) as file:  # not /tmp, which may be a tmpfs
            async with self._backup_lock:
                notes = await asyncio.to_thread(write_archive, file)
                response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
                response.headers["Blepos-Notes"] = quote("\n".join(notes))
                response.content_length = file.seek(0, os.SEEK_END)
                file.seek(0)
                await response.prepare(request)
                while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                    async with asyncio.timeout(_TRANSFER_TIMEOUT_S):
                        await response.write(chunk)
        return response

    async def _restore_backup(self, request: web.Request) -> web.Response:
        """Validate an uploaded backup, and install it during a restart of the service."""

        def install_backup(stack: ExitStack) -> None:
            with stack:
                backup.install_files()
            get_change_log.cache_clear()  # earlier edits can no longer be undone

        with TemporaryFile(dir=self._directory) as file, ExitStack() as stack:
            await self._backup_lock.acquire()
            stack.callback(self._backup_lock.release)
            await self._receive_upload(request, file)
            unpacking = stage_backup(file, "that file", self._config_path)
            backup = await asyncio.to_thread(stack.enter_context, unpacking)
            notes = await asyncio.to_thread(
                backup.preserve_access_settings, self._installation.config
            )
            if not request.transport or request.transport.is_closing():  # the client cancelled
                raise ConnectionResetError
            await self._installation.request_restart(lambda: install_backup(deferred_stack))
            deferred_stack = stack.pop_all()
        return web.json_response(["Restored. blepos is restarting.", *notes])

    async def _receive_upload(self, request: web.Request, file: BinaryIO) -> None:
        """Write the body of `request` to `file`, subject to a size limit and a timeout."""
        max_bytes = shutil.disk_usage(self._directory).free // 2  # leave space to extract it
        if not 0 < (request.content_length or 0) <= max_bytes:
            raise InputError(
                f"a backup has to be a file, and the free disk space allows {max_bytes // 10**6} MB"
            )
        while True:
            try:
                chunk = await asyncio.wait_for(
                    request.content.read(_CHUNK_BYTES), _TRANSFER_TIMEOUT_S
                )
            except TimeoutError:
                raise InputError("the upload has stalled; try again") from None
            if not chunk:
                return
            with attribute_errors_to(self._directory):
                await asyncio.to_thread(file.write, chunk)
