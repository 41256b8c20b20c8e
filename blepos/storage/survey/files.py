"""Discovers survey files, and derives ground-truth labels from file and directory names."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from blepos.core.identity import IdentityResolver, normalize_identity, redact_secrets
from blepos.core.records import Location, Report, ZoneInfo
from blepos.core.site import MAX_COORDINATE_M, Site
from blepos.errors import InputError
from blepos.storage.recordings import (
    is_backup_file,
    is_raw_recording,
    list_visible_files,
    read_reports,
)
from blepos.storage.survey.zones import normalize_zone_name
from blepos.storage.tables.header import ColumnNames
from blepos.storage.tables.reader import NotARecordingError

_METRES = r"(-?\d+(?:[.,]\d+)?)m"
_POSITION_IN_NAME = re.compile(rf"dist\.{_METRES}(?:X{_METRES})?([. ]|$)", re.IGNORECASE)

ProgressWrapper = Callable[[list[Path]], Iterable[Path]]


class SurveyFile:
    """One file of a survey. If `tags` is not empty, the reports of other tags are excluded."""

    def __init__(
        self, path: Path, site: Site | None, tags: Collection[str], columns: ColumnNames | None
    ) -> None:
        self.path, self._site, self._requested_tags, self._columns = path, site, tags, columns
        self.tag_counts = Counter[str]()  # reports per tag, set once the file has been read
        self._name_position = parse_position_from_name(path)
        self._floors = {normalize_zone_name(name): name for name in site.floors} if site else {}
        directory_floors = (
            self._floors.get(normalize_zone_name(directory.name))
            for directory in path.absolute().parents
        )
        self._directory_floor = next(filter(None, directory_floors), None)

    def iter_reports(self, dropped: Counter[str]) -> Iterator[Report]:
        """Yield the file's reports, completing their labels from the file and directory names."""
        identities, tag_counts = IdentityResolver.from_tags(self._requested_tags), Counter[str]()
        row_label, label = None, self._complete_label(None)
        for report in read_reports(self.path, self._site, dropped, identities, self._columns):
            if self._requested_tags and not identities.is_listed(report.tag):
                dropped["unlisted_tag"] += 1
                continue
            if report.ground_truth is not row_label:
                row_label, label = report.ground_truth, self._complete_label(report.ground_truth)
            report.ground_truth = label
            tag_counts[report.tag] += 1
            yield report
        self.tag_counts = tag_counts
        # A passing device's readings would be mislabelled with the survey point.
        if (
            len(tag_counts) > 1
            and not self._requested_tags
            and self._name_position
            and is_raw_recording(self.path)
        ):
            raise InputError(
                f"{self.path}: holds {len(tag_counts)} tags, which cannot all be known to "
                "be at its "
                f"place; {suggest_tag_option(tag_counts)}"
            )

    def _complete_label(self, label: Location | ZoneInfo | None) -> Location | ZoneInfo | None:
        row_floor = label.floor if label else None
        floor = (
            self._floors.get(normalize_zone_name(row_floor), row_floor)
            if row_floor
            else self._directory_floor
        )
        if self._name_position and not isinstance(label, Location):
            label = self._name_position
        return label._replace(floor=floor) if label and floor != label.floor else label


def suggest_tag_option(tag_counts: Counter[str]) -> str:
    return (
        "name one with --tag (most heard: "
        f"{', '.join(tag for tag, _ in tag_counts.most_common(5))})"
    )


def make_tags_not_found_error(tags: Collection[str], source: str | Path) -> InputError:
    redacted_ids = redact_secrets(", ".join(map(normalize_identity, tags)))
    return InputError(f"--tag {redacted_ids}: not heard in {source}; check the id")


def read_files(
    paths: list[Path], read: Callable[[Path], None], progress: ProgressWrapper = iter
) -> list[str]:
    """Call `read` on each file in `paths`, recursing into directories.

    Returns a message for each file that was skipped, with the reason.
    """
    ignored = []
    files = list(dict.fromkeys(file for path in paths for file in _expand_path(path)))
    _reject_missing_y([file for file in files if not is_backup_file(file)])
    for file in progress(files):
        if file not in paths and is_backup_file(file):
            ignored.append(f"{file}: a backup or an archive")
            continue
        try:
            read(file)
        except NotARecordingError as error:
            if file in paths or parse_position_from_name(file):
                raise
            ignored.append(str(error))
    return ignored


def parse_position_from_name(file: Path) -> Location | None:
    """Return the position in a file name such as `dist.1.5mX0.9m.txt`, or None."""
    if not (match := _POSITION_IN_NAME.match(file.name)):
        return None
    x, y = (float(metres.replace(",", ".")) for metres in match.groups("0")[:2])
    if max(abs(x), abs(y)) > MAX_COORDINATE_M:
        raise InputError(f"{file}: its name's place is beyond {MAX_COORDINATE_M:g} m; rename it")
    return Location(x, y)


def _reject_missing_y(files: list[Path]) -> None:
    """Raise InputError if some of `files` have no y in their names while others have one."""
    matches = {file: match for file in files if (match := _POSITION_IN_NAME.match(file.name))}
    files_with_y = [file for file, match in matches.items() if (match[2] or "").strip("-0.,")]
    files_without_y = [file for file, match in matches.items() if match[2] is None]
    if files_with_y and files_without_y:
        raise InputError(
            f"{files_without_y[0]}: its name has no y, unlike {files_with_y[0].name}; rename such "
            f"files like dist.1.5mX0.9m.txt, or leave them out ({len(files_without_y)} in all)"
        )


def _expand_path(path: Path) -> list[Path]:
    if path.is_fifo():  # a pipe can be read only once
        raise InputError(f"{path}: a pipe; give a plain file, or a folder")
    return list_visible_files(path) if path.is_dir() else [path]
