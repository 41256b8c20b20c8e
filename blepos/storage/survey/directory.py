"""The survey directory: a numbered readings table for each recording, correction and answer."""

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterable
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple, cast

from blepos.core.records import Location, Report, ZoneInfo
from blepos.errors import InputError
from blepos.storage.files import attribute_errors_to, escape_csv_cell, sync_directory
from blepos.storage.recordings import read_reports
from firmware_protocol import NOT_HEARD_DBM

EntryKind = Literal["point", "zone", "walk", "correction", "answer"]

READINGS_COLUMNS = (
    *("time", "tag", "anchor", "rssi", "channel", "antenna"),
    *("x", "y", "floor", "zone", "mean_over_s"),
)
_ENTRY_NAME = re.compile(r"(\d+)-(point|zone|walk|correction|answer)(-unfinished)?\.csv")
_PREVIEW_REPORT_COUNT = 200
_WALK_STEP_M = 0.5


class SurveyEntry(NamedTuple):
    """A summary of one numbered file in a survey directory."""

    number: int
    kind: EntryKind
    finished: bool  # False if interrupted; its readings are still used
    positions: list[Location]  # one for a point, the path for a walk, and none for a zone
    zone: ZoneInfo | None
    anchors: frozenset[str]
    path: Path

    @property
    def floor(self) -> str | None:
        return next((label.floor for label in (self.zone, *self.positions) if label), None)


class SurveyDirectory:
    """The numbered entries at `path`.

    Entries that are `quarantined` or `undone` are in hidden subdirectories, which training skips.
    """

    def __init__(self, path: Path, root: SurveyDirectory | None = None) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path}: is a file; give a folder for the survey")
        self.path = path
        self._root: SurveyDirectory = root or self

    @property
    def quarantined(self) -> SurveyDirectory:
        return SurveyDirectory(self.path / ".doubtful", self)

    @property
    def undone(self) -> SurveyDirectory:
        return SurveyDirectory(self.path / ".undone", self)

    def list_all_directories(self) -> list[SurveyDirectory]:
        """Return the root directory, and its quarantined and undone subdirectories."""
        return [self._root, self._root.quarantined, self._root.undone]

    def list_entries(self, excluded_numbers: Container[int] = ()) -> list[SurveyEntry]:
        """Return the entries not in `excluded_numbers`, oldest first.

        Other files in the directory are used in training, but are not listed.
        """
        paths = (
            path for number, path in list_entry_paths(self.path) if number not in excluded_numbers
        )
        return [*map(_get_current_entry, paths)]

    def find_entries(self, numbers: Container[int]) -> list[SurveyEntry]:
        """Return the entries with these `numbers`, including quarantined and undone ones."""
        return [
            _get_current_entry(path)
            for number, path in self._list_all_entry_paths()
            if number in numbers
        ]

    def create_entry(self, kind: EntryKind) -> EntryWriter:
        return EntryWriter(self, kind)

    def undo_entry(self, number: int | None = None) -> SurveyEntry:
        """Move the entry `number`, by default the newest, to `undone`, and return it."""
        entries = [entry for entry in self.list_entries() if number in (None, entry.number)]
        if not entries:
            raise InputError(f"{self.path}: has {'no such entry' if number else 'nothing'} to undo")
        self.move_entry(entries[-1].number, destination=self.undone)
        return entries[-1]

    def move_entry(self, number: int, destination: SurveyDirectory) -> None:
        """Move the entry `number` to `destination`, from whichever directory holds it."""
        if not (path := dict(self._list_all_entry_paths()).get(number)):
            raise InputError(f"the survey no longer has number {number}; look again")
        destination.path.mkdir(exist_ok=True)
        with sync_directory(destination.path):
            path.rename(destination.path / path.name)

    def get_next_number(self) -> int:
        return max((number for number, _ in self._list_all_entry_paths()), default=0) + 1

    def _list_all_entry_paths(self) -> Iterable[tuple[int, Path]]:
        return chain.from_iterable(
            list_entry_paths(directory.path) for directory in self.list_all_directories()[::-1]
        )


class EntryWriter:
    """Writes one survey entry. Every write is flushed, so a killed process loses no readings."""

    def __init__(self, directory: SurveyDirectory, kind: EntryKind) -> None:
        directory.path.mkdir(parents=True, exist_ok=True)
        self.number, self.reading_count = directory.get_next_number(), 0
        self.finished_path = directory.path / f"{self.number:04}-{kind}.csv"
        self._unfinished_path = self.finished_path.with_stem(
            f"{self.finished_path.stem}-unfinished"
        )
        self._file = self._unfinished_path.open("x", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file, lineterminator="\n")
        self._checkpoints: list[
            tuple[float, int, int]
        ] = []  # per write: its arrival time, and the preceding byte and reading counts
        self._write_rows([READINGS_COLUMNS])

    @property
    def has_file(self) -> bool:
        return self.reading_count > 0 or not self._file.closed

    def write(self, reports: Iterable[Report]) -> None:
        if reports := list(reports):
            self._checkpoints.append((reports[0].arrival, self._file.tell(), self.reading_count))
            self._write_rows(
                rows := [row for report in reports for row in format_report_rows(report)]
            )
            self.reading_count += len(rows)

    def close(self, finished: bool, until: float = math.inf) -> None:
        """Close the file, discarding writes that arrived after `until`. An empty entry is
        deleted.
        """
        if self._file.closed:
            return
        with attribute_errors_to(self._unfinished_path), self._file:
            if first_late_checkpoint := next(
                (checkpoint for checkpoint in self._checkpoints if checkpoint[0] > until), None
            ):
                _, size, self.reading_count = first_late_checkpoint
                self._file.truncate(size)
            os.fsync(self._file.fileno())
        if not self.reading_count:
            self._unfinished_path.unlink()
        elif finished:
            with sync_directory(self.finished_path.parent):
                self._unfinished_path.rename(self.finished_path)

    def _write_rows(self, rows: Iterable[Iterable[object]]) -> None:
        with attribute_errors_to(self._unfinished_path):
            self._writer.writerows(rows)
            self._file.flush()


def format_report_rows(report: Report) -> Iterable[tuple[object, ...]]:
    """Return one row of `READINGS_COLUMNS` for each antenna of `report` that has a reading."""
    ground_truth = report.ground_truth
    label_values = (
        ("", "", ground_truth.floor, ground_truth.zone)
        if isinstance(ground_truth, ZoneInfo)
        else (*(ground_truth or ()), "")
    )
    source = f"{report.time:.3f}", escape_csv_cell(report.tag), escape_csv_cell(report.anchor)
    labels = [escape_csv_cell(label) for label in label_values] if ground_truth else [""] * 4
    mean_over_s = f"{report.mean_over_s:g}" if report.mean_over_s else ""
    readings = enumerate(zip(report.rssi_dbm, report.channels, strict=True))
    return (
        (*source, f"{rssi_dbm:g}", channel, antenna, *labels, mean_over_s)
        for antenna, (rssi_dbm, channel) in readings
        if rssi_dbm > NOT_HEARD_DBM
    )


def append_reports(path: Path, reports: Iterable[Report]) -> None:
    """Append `reports` to the entry at `path`. Raises FileNotFoundError if it does not exist."""
    with attribute_errors_to(path), path.open("r+", newline="", encoding="utf-8") as file:
        file.seek(0, os.SEEK_END)
        rows = chain.from_iterable(map(format_report_rows, reports))
        csv.writer(file, lineterminator="\n").writerows(rows)


def get_entry_kind(name: str) -> EntryKind | None:
    """Return the kind of the entry whose file has this `name`, or None for any other file."""
    return cast(EntryKind, match[2]) if (match := _ENTRY_NAME.fullmatch(name)) else None


def list_entry_paths(directory: Path) -> list[tuple[int, Path]]:
    """Return the number and path of each entry in `directory`, oldest first."""
    paths = directory.glob("*.csv")
    return sorted(
        (int(match[1]), path) for path in paths if (match := _ENTRY_NAME.fullmatch(path.name))
    )


def _get_current_entry(path: Path) -> SurveyEntry:
    return _read_entry(path, path.stat().st_mtime_ns, path.stat().st_size)


@lru_cache(maxsize=10_000)
def _read_entry(path: Path, modified_ns: int, size: int) -> SurveyEntry:
    """Summarise the file at `path`. `modified_ns` and `size` are part of the cache key."""
    number, kind, unfinished = cast(re.Match[str], _ENTRY_NAME.fullmatch(path.name)).groups()
    reports = read_reports(path, None, Counter()) if size else iter(())
    positions: list[Location] = []
    zone, anchors = None, set()
    for report in reports if kind == "walk" else islice(reports, _PREVIEW_REPORT_COUNT):
        anchors.add(report.anchor)
        if isinstance(label := report.ground_truth, ZoneInfo):
            zone = label
        elif label and (not positions or math.dist(label[:2], positions[-1][:2]) >= _WALK_STEP_M):
            positions.append(label)
    return SurveyEntry(
        int(number),
        cast(EntryKind, kind),
        not unfinished,
        positions,
        zone,
        frozenset(anchors),
        path,
    )
