"""Updates a survey's labels when the site's origin, scale, floor names or zone names change."""

import csv
import io
import shutil
from collections import Counter
from hashlib import sha256
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from blepos.core.records import Location, ZoneInfo
from blepos.core.site import Point
from blepos.errors import InputError
from blepos.storage.edits.versions import write_private_file
from blepos.storage.files import sync_directory
from blepos.storage.recordings import list_visible_files, read_reports
from blepos.storage.survey.directory import READINGS_COLUMNS, SurveyDirectory, format_report_rows
from blepos.storage.survey.files import parse_position_from_name
from blepos.storage.survey.zones import normalize_zone_name

_STAGING_DIRECTORY_NAME = ".staged"


class FloorTransform(Struct, frozen=True, rename={"scale": "stretch"}):
    """Maps each point p on `floor` to (p − `origin`) · `scale`."""

    floor: str | None
    origin: Point
    scale: float

    def __call__(self, label: Location | ZoneInfo) -> Location | ZoneInfo:
        if isinstance(label, ZoneInfo) or label.floor != self.floor:
            return label
        return Location(*self.transform_point(label.x, label.y), label.floor)

    def transform_point(self, x: float, y: float) -> Point:
        x, y = (round((a - b) * self.scale, 3) for a, b in zip((x, y), self.origin, strict=True))
        return x or 0.0, y or 0.0  # never -0.0

    @property
    def inverse(self) -> FloorTransform:
        x, y = (-metres * self.scale for metres in self.origin)
        return FloorTransform(self.floor, (x, y), 1 / self.scale)


class RenameFloor(Struct, frozen=True):
    """Renames the floor `old` to `new` in a label."""

    old: str | None  # None is the unnamed floor of a single-floor site
    new: str | None

    def __call__(self, label: Location | ZoneInfo) -> Location | ZoneInfo:
        return label._replace(floor=self.new) if label.floor == self.old else label

    @property
    def inverse(self) -> RenameFloor:
        return RenameFloor(self.new, self.old)


class RenameZone(Struct, frozen=True):
    """Renames the zone `old` to `new` in a label."""

    old: str
    new: str

    def __call__(self, label: Location | ZoneInfo) -> Location | ZoneInfo:
        is_match = isinstance(label, ZoneInfo) and normalize_zone_name(
            label.zone
        ) == normalize_zone_name(self.old)
        return ZoneInfo(self.new, label.floor) if is_match else label

    @property
    def inverse(self) -> RenameZone:
        return RenameZone(self.new, self.old)


LabelTransform = FloorTransform | RenameFloor | RenameZone


def stage_relabelling(survey: SurveyDirectory, transform: LabelTransform, site_toml: bytes) -> None:
    """Write the tables that `transform` changes to a staging directory.

    The directory is keyed by `site_toml`, the matching site file's content. `commit_relabelling`
    installs the tables.
    """
    entries = [
        entry for directory in survey.list_all_directories() for entry in directory.list_entries()
    ]
    entry_paths = {entry.path for entry in entries}
    for path in list_visible_files(survey.path):
        if (
            path not in entry_paths
            and (label := _read_probe_label(path))
            and transform(label) != label
        ):
            raise InputError(
                f"the survey's file {path.name} was not made here, and cannot be changed to match; "
                f"move it out of {survey.path} first"
            )
    for entry in entries:
        if any(label and transform(label) != label for label in (entry.zone, *entry.positions)):
            writer = csv.writer(text := io.StringIO(), lineterminator="\n")
            writer.writerow(READINGS_COLUMNS)
            for report in read_reports(entry.path, None, Counter()):
                writer.writerows(
                    format_report_rows(
                        replace(
                            report,
                            ground_truth=report.ground_truth and transform(report.ground_truth),
                        )
                    )
                )
            staged_path = _get_staging_directory(survey, site_toml) / entry.path.relative_to(
                survey.path
            )
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            write_private_file(staged_path, text.getvalue().encode())
            shutil.copymode(entry.path, staged_path)


def commit_relabelling(survey: SurveyDirectory, site_toml: bytes) -> None:
    """Install the tables staged for `site_toml`, and discard all other staged tables.

    This also runs at startup, so the site and the survey are consistent after an interrupted save.
    """
    if (survey.path / _STAGING_DIRECTORY_NAME).exists():
        with sync_directory(survey.path):
            for path in list(
                (staging_directory := _get_staging_directory(survey, site_toml)).rglob("*.csv")
            ):
                path.replace(survey.path / path.relative_to(staging_directory))
        shutil.rmtree(survey.path / _STAGING_DIRECTORY_NAME)


def _get_staging_directory(survey: SurveyDirectory, site_toml: bytes) -> Path:
    return survey.path / _STAGING_DIRECTORY_NAME / sha256(site_toml).hexdigest()[:16]


def _read_probe_label(path: Path) -> Location | ZoneInfo | None:
    """Return the first label in the file at `path`, to test whether a transform affects it.

    Coordinates are replaced with a point far from the origin, so that a change of scale is detected
    too.
    """
    try:
        labels = (report.ground_truth for report in read_reports(path, None, Counter()))
        label = parse_position_from_name(path) or next(labels, None)
    except InputError:
        return None
    return label._replace(x=1e3, y=1e3) if isinstance(label, Location) else label
