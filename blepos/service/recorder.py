"""Records the tracked tags' input in rotating captures. Disk errors never stop the service."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from blepos.core.pipeline import Pipeline
from blepos.core.reception_gaps import ReceptionGaps
from blepos.core.records import AWAY, OTHER_ANCHORS, Status
from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.receivers.captured import InitialState, encode_pipeline_input
from blepos.receivers.inputs import DecodedInput, Record
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.storage.capture import RotatingCaptureWriter

_RETRY_DELAY_S = 1.0
_MARKER_INTERVAL_S = 10.0  # lets a replay distinguish an idle period from service downtime


class Recorder(Component):
    """Writes statuses, motion events and tracked tags' reports to captures in `directory`."""

    component_name = "recording"

    def __init__(
        self,
        directory: Path,
        dropped: Counter[str],
        installation: Installation,
        clock: Clock,
        pipeline: Pipeline,
    ) -> None:
        if directory.is_file():
            raise InputError(f"{directory}: is a file; give a directory for the captures")
        self._directory, self._dropped, self._clock = directory, dropped, clock
        self._installation, self._pipeline = installation, pipeline
        self._captures = RotatingCaptureWriter(directory)
        self._write_fault = FaultState("not recording")
        self._retry_at_s = 0.0
        self._statuses: dict[str, Status] = {}
        self._is_worker = installation.config.is_worker
        self.handle_reload()

    def handle_reload(self) -> None:
        self._is_tracked = self._installation.config.settings.is_tracked

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._captures.close()  # so that the file can be rewritten

    def get_failure_cause(self) -> str | None:
        return self._write_fault.cause

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_MARKER_INTERVAL_S)
            if status := self._statuses.get(OTHER_ANCHORS):
                self._write_record(encode_pipeline_input(self._clock.now(), [status]))

    def handle_input(self, decoded: DecodedInput) -> None:
        if decoded.motion:
            self._write_record(decoded.record)
        # It returns via the broker if in this shard.
        if self._is_worker and not decoded.traits.is_forwarded:
            return
        reports, now = list(filter(self._is_tracked, decoded.reports)), decoded.record.arrival
        if reports or decoded.statuses or decoded.anchor_reports:
            self._write_record(
                encode_pipeline_input(now, decoded.statuses, reports, decoded.anchor_reports)
            )
        for status in decoded.statuses:
            self._statuses[status.anchor] = status

    def _write_record(self, record: Record) -> None:
        if time.monotonic() < self._retry_at_s or not self._try_write(record):
            self._dropped["unrecorded_bytes"] += len(record.data)

    def _try_write(self, record: Record) -> bool:
        """Write `record` and return True, or log the error, schedule a retry and return False."""

        def build_state_record() -> Record:
            statuses = [*self._statuses.values()]
            # A tag that was never received, or was forgotten, must leave no trace.
            snapshots = {
                id: snapshot
                for id, snapshot in self._pipeline.create_snapshots().items()
                if snapshot.zone not in (None, AWAY) or snapshot.gaps != ReceptionGaps()
            }
            state = InitialState(self._pipeline.calibration, snapshots)
            return encode_pipeline_input(record.arrival, statuses, state=state)

        try:
            if self._retry_at_s:  # statuses may have been lost since the failed write
                self._captures.write(build_state_record())
            self._captures.write(record, build_state_record)
        except OSError as error:
            self._write_fault.report_fault(f"{self._directory}: {error.strerror}")
            self._retry_at_s = time.monotonic() + _RETRY_DELAY_S
            return False
        self._write_fault.clear()
        self._retry_at_s = 0.0
        return True
