"""The survey entries that a household makes in daily use: corrections and answers."""

from collections import Counter
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from blepos.core.records import ZoneInfo
from blepos.errors import InputError
from blepos.storage.recordings import read_reports
from blepos.storage.survey.directory import (
    EntryKind,
    SurveyDirectory,
    get_entry_kind,
    list_entry_paths,
)

MAX_LABELS_PER_KIND = 200


class LabelEntry(NamedTuple):
    """A summary of one correction or answer."""

    number: int
    kind: EntryKind
    tag: str  # the tag id
    zone: str | None  # None if the answer was "not sure"
    start: float
    end: float
    path: Path


def is_label_file(name: str) -> bool:
    """Return whether the survey file `name` is a correction or an answer."""
    return get_entry_kind(name) in ("correction", "answer")


def list_label_entries(directory: Path) -> list[LabelEntry]:
    """Return the readable corrections and answers in `directory`, oldest first."""
    entries = []
    for number, path in list_entry_paths(directory):
        if is_label_file(path.name):
            with suppress(FileNotFoundError, InputError):  # just removed, or training reports it
                status = path.stat()
                entries.append(_read_entry(number, path, status.st_mtime_ns, status.st_size))
    return [entry for entry in entries if entry]


def delete_tag_labels(survey_path: Path, tag_ids: Container[str]) -> None:
    """Delete the corrections and answers of `tag_ids`, including removed ones kept for Undo."""
    for directory in SurveyDirectory(survey_path).list_all_directories():
        for entry in list_label_entries(directory.path):
            if entry.tag in tag_ids:
                entry.path.unlink(missing_ok=True)


@lru_cache(maxsize=4 * MAX_LABELS_PER_KIND)
def _read_entry(number: int, path: Path, modified_ns: int, size: int) -> LabelEntry | None:
    """Summarise the file at `path`. `modified_ns` and `size` are part of the cache key."""
    reports = read_reports(path, None, Counter())
    if not (size and (first := next(reports, None)) and (kind := get_entry_kind(path.name))):
        return None
    zone = first.ground_truth.zone if isinstance(first.ground_truth, ZoneInfo) else None
    end = max((report.time for report in reports), default=first.time)
    return LabelEntry(number, kind, first.tag, zone, first.time, end, path)
