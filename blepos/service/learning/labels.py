"""Stores corrections and answers in the survey directory, and reports their removal."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from blepos.application.workspace import Workspace
from blepos.core.records import Report
from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.pipeline_runner import PipelineRunner
from blepos.storage.survey.directory import EntryKind, SurveyDirectory, append_reports
from blepos.storage.survey.labels import MAX_LABELS_PER_KIND, LabelEntry, list_label_entries

_POLL_INTERVAL_S = 1.0
_ANONYMOUS_TAG = "correction"  # in the corrections that earlier releases stored


class RemoveLabelRequest(Struct, forbid_unknown_fields=True):
    number: int


class LabelSummary(Struct):
    """One correction or answer, as sent to the web UI."""

    number: int
    kind: EntryKind
    tag: str | None  # the tag's name, if it is known
    zone: str | None
    start: float = field(name="from")
    end: float = field(name="to")


class LabelStore(Component):
    """Adds and removes labels. It also notices changes that others make to the survey directory.

    Each of `on_change` is called with the entries that were added and those that were removed.
    """

    component_name = "labels"

    def __init__(self, workspace: Workspace, pipeline_runner: PipelineRunner) -> None:
        self.entries: list[LabelEntry] = []  # oldest first
        self.on_change: list[Callable[[list[LabelEntry], list[LabelEntry]], None]] = []
        self._workspace, self._pipeline_runner = workspace, pipeline_runner
        self._lock, self._modified_ns = asyncio.Lock(), -1

    def list_summaries(self) -> list[LabelSummary]:
        """Return the entries with their tags' names, newest first."""
        names = {_ANONYMOUS_TAG: None, **self._workspace.installation.config.settings.names}
        return [
            LabelSummary(e.number, e.kind, names.get(e.tag, e.tag), e.zone, e.start, e.end)
            for e in reversed(self.entries)
        ]

    async def add_label(self, kind: EntryKind, reports: Sequence[Report]) -> Path | None:
        """Store the labelled `reports`, and return the entry's path, or None if they are empty.

        The oldest entries of that `kind` beyond `MAX_LABELS_PER_KIND` are deleted.
        """

        def write_entry() -> Path | None:
            writer = SurveyDirectory(self._workspace.survey_path).create_entry(kind)
            try:
                writer.write(reports)
            finally:
                writer.close(finished=True)
            for entry in [e for e in self.entries if e.kind == kind][: 1 - MAX_LABELS_PER_KIND]:
                entry.path.unlink(missing_ok=True)
            return writer.finished_path if writer.reading_count else None

        return await self._modify_directory(write_entry)

    async def extend_label(self, path: Path, reports: Sequence[Report]) -> None:
        """Append `reports` to the entry at `path`, unless it has been removed."""
        with suppress(FileNotFoundError):
            await self._modify_directory(lambda: append_reports(path, reports))

    async def delete_label(self, path: Path) -> None:
        """Delete the entry at `path`, if it exists."""
        await self._modify_directory(lambda: path.unlink(missing_ok=True))

    async def remove_label(self, request: RemoveLabelRequest) -> None:
        """Move the entry `request.number` to the undone entries, from where Undo can restore it."""
        if not any(entry.number == request.number for entry in self.entries):
            raise InputError(f"there is no answer or correction {request.number}; look again")
        directory = SurveyDirectory(self._workspace.survey_path)
        await self._modify_directory(lambda: directory.move_entry(request.number, directory.undone))

    def handle_reload(self) -> None:
        self._notify_listeners([], [])  # a tag may have been renamed

    async def run(self) -> None:
        while True:
            if self._get_modified_ns() != self._modified_ns:
                await self._modify_directory(lambda: None)
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _modify_directory[T](self, modify: Callable[[], T]) -> T:
        """Return the result of `modify`, which runs in a thread, after updating `entries`."""
        async with self._lock:
            result = await asyncio.to_thread(modify)
            is_first_read, self._modified_ns = self._modified_ns < 0, self._get_modified_ns()
            entries = await asyncio.to_thread(list_label_entries, self._workspace.survey_path)
            previous_entries, self.entries = self.entries, entries
            if entries == previous_entries:
                return result
            paths, previous_paths = (
                {e.path for e in group} for group in (entries, previous_entries)
            )
            for entry in {entry.tag: entry for entry in previous_entries}.values():
                if entry.path not in paths:  # only a tag's latest label can override its zone
                    self._pipeline_runner.cancel_correction(entry.tag)
            self._workspace.survey_is_stale.set()
            self._notify_listeners(
                [] if is_first_read else [e for e in entries if e.path not in previous_paths],
                [entry for entry in previous_entries if entry.path not in paths],
            )
            return result

    def _get_modified_ns(self) -> int:
        path = self._workspace.survey_path
        return path.stat().st_mtime_ns if path.exists() else 0

    def _notify_listeners(self, added: list[LabelEntry], removed: list[LabelEntry]) -> None:
        for listener in self.on_change:
            listener(added, removed)
