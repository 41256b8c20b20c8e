"""Persists tag gain offsets and anchor drift across restarts, in a small, rarely written file."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
import structlog

from blepos.core.method import Calibration
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.sidecar_file import SidecarFile
from blepos.storage.formats import CALIBRATION_NAME_PATTERN

SAVE_INTERVAL_S = 3600.0
_MIN_UPTIME_S = 60.0  # a shorter run has not estimated enough to justify a write
_MAX_OFFSET_DB = 60

log = structlog.get_logger()


class CalibrationFile(Component):
    """Loads and saves `current` in the configuration's directory, or else in the model's."""

    component_name = "calibration"

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._file = SidecarFile(installation, CALIBRATION_NAME_PATTERN, "the calibration")
        self.current = _read_calibration(self._file.path) if self._file.path else Calibration()
        self._file.saved_data = self._encode_calibration()

    def get_failure_cause(self) -> str | None:
        return self._file.fault.cause

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        for id in names_by_id:
            self.current.tag_gains.pop(id, None)

    async def run(self) -> None:
        start_s = time.monotonic()
        try:
            while True:
                await asyncio.sleep(SAVE_INTERVAL_S)
                await asyncio.to_thread(self._file.save_if_changed, self._encode_calibration())
        finally:
            if time.monotonic() - start_s > _MIN_UPTIME_S:
                self._file.save_if_changed(self._encode_calibration())

    def _encode_calibration(self) -> bytes:
        """Return `current` as JSON, omitting unlisted tags."""
        settings, tag_gains = self._installation.config.settings, self.current.tag_gains
        if settings.track_unlisted:
            tag_gains = {id: gain for id, gain in tag_gains.items() if id in settings.names}
        return msgspec.json.encode(Calibration(tag_gains, self.current.drift))


def _read_calibration(path: Path) -> Calibration:
    """Return the calibration at `path`, or an empty one if the file is missing or invalid."""
    try:
        calibration = msgspec.json.decode(path.read_bytes(), type=Calibration)
        offsets_db = [
            *(gain.db for gain in calibration.tag_gains.values()),
            *(offset.db for offset in calibration.drift.values()),
        ]
        if any(abs(db) > _MAX_OFFSET_DB for db in offsets_db):
            raise ValueError("an offset is out of range")
    except FileNotFoundError:
        return Calibration()
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("ignoring an invalid calibration file", file=str(path), cause=str(error))
        return Calibration()
    return calibration
