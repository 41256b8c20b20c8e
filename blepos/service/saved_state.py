"""Keeps the tags' zones and the people across restarts, so that a restart causes no event."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from blepos.core.people import PeopleTracker
from blepos.core.pipeline import Pipeline
from blepos.core.snapshot import Snapshot
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.broker import Broker
from blepos.service.sidecar_file import SidecarFile
from blepos.storage.saved_state import STATE_NAME_PATTERN, read_state

# The file is written soon after a change, so that it also survives a power failure.
_CHECK_INTERVAL_S = 2.0
_MAX_WRITE_BYTES_PER_S = 500  # on average, to spare an SD card
_MAX_SAVE_INTERVAL_S = 3600.0


class StateFile(Component):
    """Restores `pipeline` and `people` at construction, and saves them as they change."""

    component_name = "saved state"

    def __init__(
        self, installation: Installation, pipeline: Pipeline, people: PeopleTracker
    ) -> None:
        self._installation, self._pipeline, self._people = installation, pipeline, people
        self._file = SidecarFile(installation, STATE_NAME_PATTERN, "the state")
        self._model_version = self._read_model_version()
        # With no configuration file, it is beside a model that other installations may share.
        mqtt = installation.config.mqtt
        self._installation_id = (
            "" if installation.config_path else f"{Broker(mqtt).name}/{mqtt.prefix}"
        )
        self.restored = read_state(self._file.path) if self._file.path else Snapshot()
        if self.restored.installation != self._installation_id:
            self.restored = Snapshot()
        if self.restored.model_version != self._model_version:
            for tag in self.restored.tags.values():
                tag.holds_zone = False
        pipeline.restore_snapshots(self.restored.tags)
        people.restore_state(self.restored.activities, self.restored.people)
        self._saved_summary: object = _summarize_snapshot(self._create_snapshot())

    def get_failure_cause(self) -> str | None:
        return self._file.fault.cause

    def handle_reload(self) -> None:
        self._model_version, self._saved_summary = self._read_model_version(), None

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._pipeline.forget_tags(names_by_id)
        self._saved_summary = None

    async def run(self) -> None:
        saved_s, delay_s = time.monotonic(), _CHECK_INTERVAL_S
        try:
            while True:
                await asyncio.sleep(delay_s)
                snapshot = self._create_snapshot()
                summary, delay_s = _summarize_snapshot(snapshot), _CHECK_INTERVAL_S
                is_old = time.monotonic() - saved_s > _MAX_SAVE_INTERVAL_S
                if summary != self._saved_summary or is_old or self._file.fault.cause:
                    self._saved_summary, saved_s = summary, time.monotonic()
                    data = self._encode_snapshot(snapshot)
                    await asyncio.to_thread(self._file.save_if_changed, data)
                    delay_s = max(len(data) / _MAX_WRITE_BYTES_PER_S, delay_s)
        finally:
            self._file.save_if_changed(self._encode_snapshot(self._create_snapshot()))

    def _create_snapshot(self) -> Snapshot:
        tags, people = self._pipeline.create_snapshots(), self._people
        return Snapshot(
            self._installation_id, self._model_version, tags, people.activities, people.states
        )

    def _encode_snapshot(self, snapshot: Snapshot) -> bytes:
        """Return `snapshot` as JSON. If it is empty, return nothing, which removes the file."""
        return msgspec.json.encode(snapshot) if snapshot.tags or snapshot.people else b""

    def _read_model_version(self) -> str:
        """Return a string that changes whenever the model's or the site's file does."""
        config, versions = self._installation.config, []
        for path in filter(None, (config.model, config.site)):
            with suppress(OSError):
                status = Path(path).stat()
                versions.append(f"{status.st_size}:{status.st_mtime_ns}")
        return " ".join(versions)


def _summarize_snapshot(snapshot: Snapshot) -> object:
    """Return the parts of `snapshot` whose change justifies a write."""
    tags = [(t.name, t.zone, t.baseline and t.baseline.since) for t in snapshot.tags.values()]
    return tags, [(state.name, state.tag, state.zone) for state in snapshot.people.values()]
