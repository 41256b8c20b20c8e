"""User corrections of a tag's zone, which are published and stored as labels immediately."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from blepos.core.records import Report, ZoneInfo
from blepos.errors import InputError
from blepos.receivers.inputs import DecodedInput
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.learning.labels import LabelStore
from blepos.service.pipeline_runner import PipelineRunner
from blepos.storage.survey.zones import normalize_zone_name
from blepos.storage.toml import suggest_name

CAPTURE_WINDOW_S = 5.0  # on each side of the request: the time to notice an error or walk away
REPLACEMENT_WINDOW_S = 8.0  # a second correction of a tag this soon repairs an accidental one
# A slow receiver may not report within the capture window, so this many inputs are kept for longer.
_MIN_RECENT_INPUTS, _MAX_RECENT_AGE_S = 500, 60.0

_Name = Annotated[str, Meta(min_length=1, max_length=200)]


class CorrectionRequest(Struct, forbid_unknown_fields=True):
    tag: _Name
    zone: _Name


@dataclass
class _Correction:
    """A tag's latest correction."""

    zone: ZoneInfo
    monotonic_s: float
    path: Path | None = None  # of its survey entry
    unwritten_reports: list[Report] = field(default_factory=list)


class CorrectionRecorder(Component):
    """Applies corrections. If `labels` is None, only the published zone is corrected."""

    component_name = "corrections"

    def __init__(
        self, installation: Installation, pipeline_runner: PipelineRunner, labels: LabelStore | None
    ) -> None:
        self._installation, self._pipeline_runner = installation, pipeline_runner
        self._labels = labels
        self._recent_reports = deque[tuple[float, list[Report]]]()
        self._latest: dict[str, _Correction] = {}  # by tag id
        self._capturing: dict[str, _Correction] = {}  # those within their capture window
        self._lock, self._correction_added = asyncio.Lock(), asyncio.Event()

    def handle_input(self, decoded: DecodedInput) -> None:
        if not decoded.reports:
            return
        recent, now = self._recent_reports, decoded.record.arrival
        recent.append((now, decoded.reports))
        while (age_s := abs(now - recent[0][0])) > CAPTURE_WINDOW_S and (
            len(recent) > _MIN_RECENT_INPUTS or age_s > _MAX_RECENT_AGE_S
        ):
            recent.popleft()
        for id, correction in self._capturing.items():
            correction.unwritten_reports += (r for r in decoded.reports if r.tag == id)

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._recent_reports.clear()
        for id in names_by_id:
            self._capturing.pop(id, None)
            self._latest.pop(id, None)

    async def apply_correction(self, request: CorrectionRequest) -> None:
        """Publish `request.zone` for `request.tag`, and store that tag's reports with it."""
        if not (model := self._installation.model):
            raise InputError("there is no model, and so no room to correct; train one")
        zones = {normalize_zone_name(zone.zone): zone for zone in model.list_zones()}
        if not (zone := zones.get(normalize_zone_name(request.zone))):
            remedy = suggest_name(request.zone, [zone.zone for zone in zones.values()])
            raise InputError(f"the model has no room {request.zone!r}; {remedy}")
        id = self._installation.config.resolve_tag_id(request.tag)
        async with self._lock:
            previous = self._latest.get(id)
            if previous and time.monotonic() - previous.monotonic_s < REPLACEMENT_WINDOW_S:
                await self._discard_correction(id)
            self._pipeline_runner.correct_zone(request.tag, zone.zone)
            reports = [r for _, batch in self._recent_reports for r in batch if r.tag == id]
            reports = [r for r in reports if reports[-1].arrival - r.arrival <= CAPTURE_WINDOW_S]
            correction = _Correction(zone, time.monotonic(), unwritten_reports=reports)
            self._latest[id] = self._capturing[id] = correction
            self._correction_added.set()
            await self._write_reports(correction)

    async def undo_correction(self, request: CorrectionRequest) -> None:
        """Delete the latest correction of `request.tag`, and publish the estimated zone again."""
        async with self._lock:
            if (id := self._installation.config.resolve_tag_id(request.tag)) not in self._latest:
                raise InputError("that correction can no longer be undone; remove it under Survey")
            await self._discard_correction(id)

    async def run(self) -> None:
        while await self._correction_added.wait():
            self._correction_added.clear()
            while self._capturing:
                id, correction = min(self._capturing.items(), key=lambda item: item[1].monotonic_s)
                await asyncio.sleep(correction.monotonic_s + CAPTURE_WINDOW_S - time.monotonic())
                async with self._lock:
                    if self._capturing.get(id) is correction:
                        await self._write_reports(self._capturing.pop(id))

    async def _discard_correction(self, id: str) -> None:
        self._capturing.pop(id, None)
        self._pipeline_runner.cancel_correction(id)
        if (path := self._latest.pop(id).path) and self._labels:
            await self._labels.delete_label(path)

    async def _write_reports(self, correction: _Correction) -> None:
        """Add the unwritten reports of `correction` to its survey entry, creating it if needed."""
        reports = [replace(r, ground_truth=correction.zone) for r in correction.unwritten_reports]
        correction.unwritten_reports = []
        if self._labels and correction.path:
            await self._labels.extend_label(correction.path, reports)
        elif self._labels:
            correction.path = await self._labels.add_label("correction", reports)
