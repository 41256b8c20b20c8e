"""Reads survey files and directories into readings with ground-truth labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from blepos.core.ids import normalize_anchor_id
from blepos.core.readings import Readings
from blepos.core.records import Location, Report, ZoneInfo
from blepos.core.site import MAX_ANCHORS, Site
from blepos.errors import InputError
from blepos.storage.dataset import UNLABELLED, Dataset, LabelSource
from blepos.storage.recordings import batch_reports
from blepos.storage.survey.directory import get_entry_kind
from blepos.storage.survey.files import (
    ProgressWrapper,
    SurveyFile,
    make_tags_not_found_error,
    read_files,
)
from blepos.storage.survey.zones import ZoneNameResolver, find_zone_names
from blepos.storage.tables.header import ColumnNames
from blepos.storage.toml import suggest_name

_MAX_LISTED_SKIPPED_FILES = 3


def read_surveys(
    paths: Iterable[Path], site: Site, progress: ProgressWrapper = iter, tags: Collection[str] = ()
) -> Dataset:
    """Return the readings at `paths` that are labelled with coordinates."""
    return read_labelled_data(paths, site, progress, tags).to_coordinate_survey()


def read_labelled_data(
    paths: Iterable[Path],
    site: Site,
    progress: ProgressWrapper = iter,
    tags: Collection[str] = (),
    columns: ColumnNames | None = None,
) -> LabelledData:
    """Read the surveys at `paths`. If `tags` is not empty, all other tags are excluded."""
    paths = list(paths)
    labelled = LabelledData(site, ", ".join(map(str, paths)))

    def add_file(path: Path) -> None:
        if get_entry_kind(path.name) == "answer":  # may be wrong, so it is not ground truth
            return
        labelled.add_file(file := SurveyFile(path, site, tags, columns))
        if not file.tag_counts:
            labelled.ignored.append(f"{path}: holds no readings" + " of the --tag" * bool(tags))

    skipped_files = read_files(paths, add_file, progress)
    labelled.ignored += skipped_files
    if not labelled.count_readings().any():
        if labelled.dropped["impossible_level"]:
            raise InputError(
                f"{labelled.paths}: no level is below -10; give them in dBm, such as -67"
            )
        if tags:
            raise make_tags_not_found_error(tags, "the survey")
        raise InputError(
            f"{labelled.paths}: no readings found; a survey is a table with x and y or a zone, "
            "or a folder of recordings named like dist.1.5mX0.9m.txt"
            + "".join(f"\nIgnored {reason}" for reason in skipped_files[:_MAX_LISTED_SKIPPED_FILES])
        )
    return labelled


def require_coordinate_labels(dataset: Dataset, paths: str) -> Dataset:
    """Return the segments of `dataset` that have coordinates, noting other labels in `ignored`.

    Raises `InputError`, naming `paths`, if there are none.
    """
    if not (survey := dataset.select_coordinate_labelled()):
        raise InputError(
            f"{paths}: names zones but gives no x and y, which this needs; "
            "train a model of rooms only (--method zones)"
        )
    if not (is_zone_only := dataset.is_labelled & np.isnan(dataset.points[:, 0])).any():
        return survey
    zone_only = dataset.select_segments(is_zone_only)
    reason = (
        f"{len(zone_only.time):,} readings with a zone but no x and y "
        f"({', '.join(zone.zone for zone in zone_only.zones)}); "
        "a model of rooms only uses them (--method zones)"
    )
    return replace(survey, ignored=[*survey.ignored, reason])


def require_zone_labels(dataset: Dataset, paths: str) -> Dataset:
    """Return the segments of `dataset` that have a zone, noting other labels in `ignored`.

    Raises `InputError`, naming `paths`, if there are none.
    """
    if not (survey := dataset.select_zone_labelled()):
        raise InputError(
            f"{paths}: every reading has an x and a y that are in no zone of the site; "
            "draw the rooms in the site, or train a model of coordinates (--method forest)"
        )
    if not (count := dataset.count_readings()[dataset.is_labelled].sum() - len(survey.time)):
        return survey
    reason = (
        f"{count:,} readings with an x and a y in no zone of the site; "
        "a model of coordinates uses them (--method forest)"
    )
    return replace(survey, ignored=[*survey.ignored, reason])


class _ZoneWalk(NamedTuple):
    """The label of the readings that one file has for one zone."""

    zone: str  # the zone key
    path: Path


class LabelledData:
    """Accumulates readings labelled with coordinates, with a zone only, or a mix of both."""

    def __init__(self, site: Site, paths: str) -> None:
        self._site, self.paths = site, paths
        self._zones, self._successors = ZoneNameResolver(site), site.get_replacement_keys()
        self.ignored: list[str] = []
        self._anchor_indices = {
            normalize_anchor_id(id): number for number, id in enumerate(site.anchors)
        }
        self._point_indices: dict[tuple[str, Location | _ZoneWalk], int] = {}
        self._point_counts_by_file: list[int] = []  # cumulative, after each file
        self._file_sources: list[LabelSource] = []
        self._batches: list[tuple[np.ndarray, Readings]] = []  # times, and readings by point
        self.dropped = Counter[str]()
        self._floor_names: set[str | None] = set()

    def add_file(self, file: SurveyFile) -> None:
        labelled_count = 0
        for batch in batch_reports(
            report for report in file.iter_reports(self.dropped) if report.ground_truth
        ):
            labelled_count += len(batch)
            point_indices = np.fromiter(self._assign_point_indices(batch, file.path), np.int32)
            anchor_indices = {
                key: self._anchor_indices.setdefault(
                    self._successors.get(key, key), len(self._anchor_indices)
                )
                for key in dict.fromkeys(report.anchor for report in batch)
            }
            if len(self._anchor_indices) > MAX_ANCHORS:
                raise InputError(
                    f"{file.path}: over the limit of {MAX_ANCHORS} anchors; split the site"
                )
            readings = Readings.from_reports(batch, range(len(batch)), anchor_indices, self.dropped)
            time = np.array([report.time for report in batch])[readings.row]
            self._batches.append((time, readings._replace(row=point_indices[readings.row])))
        self._point_counts_by_file.append(len(self._point_indices))
        is_correction = get_entry_kind(file.path.name) == "correction"
        self._file_sources.append(LabelSource.CORRECTION if is_correction else LabelSource.SURVEY)
        if (total_count := file.tag_counts.total()) and not labelled_count:
            raise InputError(
                f"{file.path}: has readings with no place; give its rows an x and a y, or a zone "
                "(--columns renames columns), or name the file like dist.1.5mX0.9m.txt"
            )
        if labelled_count < total_count:
            self.ignored.append(
                f"{file.path}: {total_count - labelled_count:,} of its {total_count:,} "
                "readings, which have no place"
            )

    def count_readings(self) -> np.ndarray:
        """Return the number of readings at each survey point."""
        counts = np.zeros(len(self._point_indices), int)
        for _, readings in self._batches:
            np.add.at(counts, readings.row, 1)
        return counts

    @property
    def is_mostly_zones(self) -> bool:
        """Whether more than half of the readings have a zone label without coordinates."""
        counts = self.count_readings()
        return bool(2 * counts[~self._get_coordinate_mask()].sum() > counts.sum())

    def to_dataset(self) -> Dataset:
        """Return all the readings. Coordinates also get the site's zone that contains them."""
        if len(self._batches) > 1:
            columns = zip(*((time, *readings) for time, readings in self._batches), strict=True)
            time, *concatenated = map(np.concatenate, columns)
            self._batches = [(time, Readings(*concatenated))]
        ((time, readings),) = self._batches
        points, ids = self._get_coordinates(), [id for id, _ in self._point_indices]
        # A spreadsheet may drop an id's leading zeros.
        stripped_ids = np.array([id.lstrip("0") for id in ids], object)
        _, first_indices, tag = np.unique(stripped_ids, return_index=True, return_inverse=True)
        keys = np.array(["", *self._get_zone_keys(points)], object)
        zone_keys, zone_number = np.unique(keys, return_inverse=True)
        file_index = np.searchsorted(self._point_counts_by_file, range(len(ids)), "right")
        dataset = Dataset(
            list(self._anchor_indices),
            readings,
            time,
            points,
            tag,
            tag_ids=[ids[index] for index in first_indices],
            recording_index=file_index * len(tag) + tag,
            zones=[self._zones.zones[key] for key in zone_keys[1:]],
            zone_index=zone_number[1:] + UNLABELLED,
            source=np.array(self._file_sources, np.int8)[file_index],
            dropped=+self.dropped,
            ignored=[*self.ignored],
        )
        return dataset.select_segments(self.count_readings() > 0)

    def to_coordinate_survey(self) -> Dataset:
        """Return the readings that have coordinates. Raises `InputError` if there are none."""
        return require_coordinate_labels(self.to_dataset(), self.paths)

    def to_zone_survey(self) -> Dataset:
        """Return the readings that have a zone. Raises `InputError` if there are none."""
        return require_zone_labels(self.to_dataset(), self.paths)

    def _get_coordinate_mask(self) -> np.ndarray:
        return np.array([isinstance(label, Location) for _, label in self._point_indices], bool)

    def _get_coordinates(self) -> np.ndarray:
        """Return each point's x, y and floor index, or NaN if it has only a zone."""
        floors = self._site.floor_names
        rows = (
            (label.x, label.y, floors.index(label.floor))
            if isinstance(label, Location)
            else (np.nan,) * 3
            for _, label in self._point_indices
        )
        return np.fromiter(rows, (float, 3))

    def _get_zone_keys(self, points: np.ndarray) -> Iterator[str]:
        """Yield the zone key of each of `points`, or "" if its coordinates are in no zone."""
        names = find_zone_names(self._site, points)
        keys = {n: self._zones.add_zone(ZoneInfo(n), Path(self.paths)) for n in {*names} if n}
        for (_, label), name in zip(self._point_indices, names, strict=True):
            yield label.zone if isinstance(label, _ZoneWalk) else keys.get(name or "", "")

    def _assign_point_indices(self, reports: list[Report], path: Path) -> Iterator[int]:
        index_cache: dict[tuple[str, Location | ZoneInfo | None], int] = {}
        for report in reports:
            if (point_index := index_cache.get(key := (report.tag, report.ground_truth))) is None:
                label = self._validate_label(cast(Location | ZoneInfo, report.ground_truth), path)
                point_index = index_cache[key] = self._point_indices.setdefault(
                    (report.tag, label), len(self._point_indices)
                )
            yield point_index

    def _validate_label(self, label: Location | ZoneInfo, path: Path) -> Location | _ZoneWalk:
        floors = self._site.floors
        if floors and label.floor and label.floor not in floors:
            remedy = suggest_name(label.floor, floors)
            raise InputError(f"{path}: the site has no floor {label.floor!r}; {remedy}")
        if isinstance(label, ZoneInfo):
            return _ZoneWalk(self._zones.add_zone(label, path), path)
        if floors and not label.floor:
            raise InputError(f"{path}: no floor column or folder; {suggest_name('', floors)}")
        if floors or not label.floor:
            return label
        self._floor_names.add(label.floor)
        if len(self._floor_names) > 1:
            raise InputError(f"{path}: is on several floors; give the site a [floors] table")
        return label._replace(floor=None)
