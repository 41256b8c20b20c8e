"""Export in the original logger's 38-column format.

A recording becomes one file. A survey becomes a directory with one file per survey point.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from blepos.core.ids import is_address, normalize_anchor_id
from blepos.core.records import Location, Report, ZoneInfo
from blepos.core.site import get_self_mode_keys
from blepos.errors import InputError
from blepos.storage.export.advertisements import get_first_report, group_advertisements
from blepos.storage.export.source import ExportSource
from blepos.storage.files import write_atomically, write_directory_atomically
from blepos.storage.survey.files import SurveyFile, suggest_tag_option
from blepos.storage.tables.rows import SELF_MODE_TAG
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.logger import LOG_ANCHORS, LOG_ANTENNAS, RANDOM_ADDRESS, LogRow

MAX_SURVEY_POINTS = 10_000
LOG_NAME_PATTERN = "dist.*m.txt"

_HEX_ID = re.compile(r"[0-9a-f]{1,16}")


def write_log(source: ExportSource, path: Path) -> Counter[str]:
    """Write `source` to `path`.

    Returns the counts of rows `written`, and of rows `left_out` because an anchor is missing.
    """
    formatter = _LogFormatter(source)
    if source.label_types == {type(None)}:
        with write_atomically(path) as file:
            file.writelines(
                line
                for survey_file in source.files
                for _, line in formatter.format_lines(survey_file)
            )
            formatter.require_rows()
    elif source.label_types == {Location}:
        with write_directory_atomically(path, LOG_NAME_PATTERN) as directory:
            _write_point_files(formatter, source, directory)
            formatter.require_rows()
    else:
        cause = (
            "names zones"
            if ZoneInfo in source.label_types
            else "has readings with and without a place"
        )
        raise InputError(f"{source.path}: {cause}, which logs cannot; use --as readings")
    return formatter.counts


class _LogFormatter:
    """Formats the advertisements of `source` as log rows, and counts them in `counts`."""

    def __init__(self, source: ExportSource) -> None:
        self.counts = Counter[str]()
        self._source = source
        self._is_self_mode = any(map(_is_self_mode_tag, source.tag_counts))
        if self._is_self_mode and len(source.tag_counts) > 1:
            raise InputError(
                f"{source.path}: a log of self mode is of one tag; "
                f"{suggest_tag_option(source.tag_counts)}"
            )
        site_keys = (
            {normalize_anchor_id(id) for id in source.site.anchors} if source.site else set()
        )
        anchors = site_keys.intersection(source.anchors) or source.anchors
        if len(anchors) != LOG_ANCHORS:
            raise InputError(
                f"{source.path}: has {len(anchors)} anchors, and a log has {LOG_ANCHORS}; "
                "give a --site with just the four, or use --as readings"
            )
        self_mode_addresses = {
            key: address for address, key in get_self_mode_keys(source.site).items()
        }
        self._anchor_ids = {key: self._get_anchor_id(key, self_mode_addresses) for key in anchors}
        self._anchors = sorted(anchors, key=self._anchor_ids.__getitem__)

    def format_lines(self, file: SurveyFile) -> Iterator[tuple[Location | ZoneInfo | None, bytes]]:
        """Yield the label and log line of each advertisement in `file` that all anchors
        received.
        """
        ids = [f"{self._anchor_ids[key]:X}" for key in self._anchors]
        for row in group_advertisements(
            r for r in file.iter_reports(Counter()) if r.anchor in self._anchor_ids
        ):
            if len(row) < LOG_ANCHORS:
                self.counts["left_out"] += 1
                continue
            self.counts["written"] += 1
            first_report = get_first_report(row)
            channels, rssi_dbm = zip(
                *(_pad_antennas(row[a], file.path) for a in self._anchors), strict=True
            )
            line = LogRow(
                round(first_report.time * 1000),
                self._get_tag_address(first_report),
                ids,
                channels,
                rssi_dbm,
            )
            yield first_report.ground_truth, line.format().encode()

    def require_rows(self) -> None:
        if not self.counts["written"]:
            raise InputError(
                f"{self._source.path}: no advertisement was heard by all four anchors, "
                "so a log would be empty; use --as readings"
            )

    def _get_anchor_id(self, key: str, self_mode_addresses: dict[str, int]) -> int:
        if self._is_self_mode and key not in self_mode_addresses:
            raise InputError(
                f"{self._source.path}: is of self mode, where a log calls the anchor {key} by "
                "its number; give a --site in which it has a `number`"
            )
        if not (self._is_self_mode or _HEX_ID.fullmatch(key)):
            raise InputError(
                f"{self._source.path}: the anchor {key!r} is not an EUI, which a log needs; "
                "give a --site that has its id, or use --as readings"
            )
        return self_mode_addresses[key] if self._is_self_mode else int(key, 16)

    def _get_tag_address(self, first_report: Report) -> int:
        if self._is_self_mode:
            return self._anchor_ids[first_report.anchor]
        if not is_address(first_report.tag):
            raise InputError(
                f"{self._source.path}: the tag {first_report.tag!r} is not an address, which a log "
                "needs; choose another with --tag, or use --as readings"
            )
        return RANDOM_ADDRESS | int(first_report.tag, 16)


def _write_point_files(formatter: _LogFormatter, source: ExportSource, directory: Path) -> None:
    written_paths: set[Path] = set()
    for file in source.files:
        relative_directory = (
            file.path.parent.relative_to(source.path) if source.path.is_dir() else Path()
        )
        for position, lines in groupby(formatter.format_lines(file), itemgetter(0)):
            written_paths.add(
                path := directory / _get_point_file_path(position, relative_directory, file.path)
            )
            if len(written_paths) > MAX_SURVEY_POINTS:
                raise InputError(
                    f"{source.path}: over the limit of {MAX_SURVEY_POINTS:,} places, each of which "
                    "would be a file; use --as readings"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as output:
                output.writelines(line for _, line in lines)


def _get_point_file_path(position: Location, relative_directory: Path, file: Path) -> Path:
    """Return the relative log path for `position`.

    Its directory is the floor's name, or `relative_directory` if there is no floor.
    """
    if position.floor and re.search(r"^\.|[/\x00]", position.floor):
        raise InputError(f"{file}: the floor {position.floor!r} cannot name a folder; rename it")
    x, y = (f"{round(metres, 3) + 0.0:.3f}".rstrip("0").rstrip(".") for metres in position[:2])
    return Path(position.floor or relative_directory, f"dist.{x}mX{y}m.txt")


def _is_self_mode_tag(tag: str) -> bool:
    return tag == SELF_MODE_TAG or (len(tag) == 16 and bool(_HEX_ID.fullmatch(tag)))


def _pad_antennas(report: Report, file: Path) -> tuple[list[int], list[int]]:
    """Return the channels and RSSI values of `report`, padded to `LOG_ANTENNAS` entries."""
    if (padding_count := LOG_ANTENNAS - len(report.rssi_dbm)) < 0:
        raise InputError(f"{file}: has more antennas than a log's four; use --as readings")
    return [*report.channels, *[0] * padding_count], [
        *map(round, report.rssi_dbm),
        *[NOT_HEARD_DBM] * padding_count,
    ]
