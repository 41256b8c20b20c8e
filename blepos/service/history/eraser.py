"""Deletes tags' data on request, and the IRKs of tags that have been removed."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import structlog

from blepos.core.identity import normalize_identity
from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.history.recorder import HistoryRecorder
from blepos.service.installation import Installation
from blepos.storage.deletion_requests import DeletionReply, complete_request, read_requests
from blepos.storage.irk_removal import build_removal_predicate, remove_irks
lazy from blepos.storage import tag_deletion

_POLL_INTERVAL_S = 1.0

log = structlog.get_logger()


class TagEraser(Component):
    """Serves `history forget`. `forget_tags` is the hook of all the service's components."""

    component_name = "tag deletion"

    def __init__(
        self,
        installation: Installation,
        config_path: Path,
        history: HistoryRecorder,
        forget_tags: Callable[[Mapping[str, str]], None],
    ) -> None:
        self._installation, self._config_path = installation, config_path
        self._history, self._forget_tags = history, forget_tags
        self._lock, self._reloaded = asyncio.Lock(), asyncio.Event()
        self._reloaded.set()

    def handle_reload(self) -> None:
        self._reloaded.set()

    async def run(self) -> None:
        while True:
            if self._reloaded.is_set():
                self._reloaded.clear()
                await self._remove_unused_irks()
            for path, request in read_requests(self._config_path).items():
                try:
                    reply = DeletionReply(await self._delete_tags(request.names_by_id))
                except (InputError, OSError) as error:
                    log.error("tags were not fully deleted", cause=str(error))
                    reply = DeletionReply(error=str(error))
                await asyncio.to_thread(complete_request, path, request, reply)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reloaded.wait(), _POLL_INTERVAL_S)

    async def delete_tag(self, tag: str) -> list[str]:
        """Delete the data of `tag`, a name or an id, and return messages for the user."""
        names_by_id = await asyncio.to_thread(
            tag_deletion.resolve_stored_tags,
            [tag],
            self._installation.config,
            self._config_path,
            Path(self._history.settings.file),
        )
        return [f"Forgot {normalize_identity(tag)}.", *await self._delete_tags(names_by_id)]

    async def _delete_tags(self, names_by_id: Mapping[str, str]) -> list[str]:
        async with self._lock:
            config = self._installation.config
            self._forget_tags(names_by_id)  # closes the current capture
            captures = tag_deletion.list_service_captures(config)
            try:
                await self._history.delete_tags(names_by_id.keys())
            finally:
                messages = await asyncio.to_thread(
                    tag_deletion.delete_tag_files,
                    names_by_id,
                    config,
                    self._config_path,
                    Path(self._history.settings.file),
                    captures,
                )
            return messages

    async def _remove_unused_irks(self) -> None:
        is_removed = build_removal_predicate(self._installation.config)
        async with self._lock:
            await asyncio.to_thread(remove_irks, self._config_path, is_removed)
