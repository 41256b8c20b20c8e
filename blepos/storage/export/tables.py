"""Export as a readings table, or as the feature table of Polak et al. (2021)."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from blepos.core.readings import Readings
from blepos.core.records import Location, Report, ZoneInfo
from blepos.errors import InputError
from blepos.methods.polak.model import (
    CHANNEL_COUNT,
    PAIR_WINDOW_S,
    FeatureSelector,
    extract_last_pairs,
)
from blepos.storage.export.advertisements import (
    AdvertisementRow,
    get_first_report,
    group_advertisements,
)
from blepos.storage.export.source import ExportSource
from blepos.storage.files import escape_csv_cell, write_atomically
from blepos.storage.survey.directory import READINGS_COLUMNS, format_report_rows
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.logger import format_clock

_PAIR_BATCH_SIZE = 1024

# The first advertisement's index, and one or two rows.
AdvertisementPair = tuple[int, list[AdvertisementRow]]


def write_readings(source: ExportSource, path: Path) -> Counter[str]:
    """Write `source` to `path` with one row per reading, and return the count of rows `written`."""
    counts = Counter[str]()
    with _open_csv_writer(path, ",") as table:
        table.writerow(READINGS_COLUMNS)
        for report in (report for file in source.files for report in file.iter_reports(Counter())):
            table.writerows(readings := list(format_report_rows(report)))
            counts["written"] += len(readings)
    return counts


def write_features(source: ExportSource, path: Path, complete_only: bool = True) -> Counter[str]:
    """Write the feature table of `source` to `path`.

    Returns the counts of rows `written`, and of rows `left_out` because an RSSI value is missing.
    """
    anchor_indices = {key: index for index, key in enumerate(source.anchors)}
    links = [(key, channel) for key in anchor_indices for channel in sorted(source.channels[key])]
    extractor = FeatureSelector(
        np.array([anchor_indices[key] * CHANNEL_COUNT + c for key, c in links]), complete_only
    )
    names = [f"{source.site.find_anchor(key)[0] if source.site else key}c{c}" for key, c in links]
    is_included = {
        "dist_x": Location in source.label_types,
        "dist_y": Location in source.label_types,
        "time": True,
        "floor": source.has_floors,
        "zone": ZoneInfo in source.label_types,
        "tag": len(source.tag_counts) > 1,
    }
    labels, counts = [label for label in is_included if is_included[label]], Counter[str]()
    pairs = _pair_advertisements(
        row for file in source.files for row in group_advertisements(file.iter_reports(Counter()))
    )
    with _open_csv_writer(path, ";") as table:
        table.writerow(["", *map(escape_csv_cell, names), *labels])
        while batch := list(islice(pairs, _PAIR_BATCH_SIZE)):
            kept_indices, features = extractor.extract_features(
                _compute_rssi_dbm(batch, anchor_indices)
            )
            counts.update(written=len(kept_indices), left_out=len(batch) - len(kept_indices))
            for batch_index, rssi_values in zip(
                kept_indices.tolist(), features.tolist(), strict=True
            ):
                index, pair = batch[batch_index]
                cells = [round(dbm, 2) if dbm > NOT_HEARD_DBM else "" for dbm in rssi_values]
                table.writerow(
                    [index, *cells, *map(_get_label_cells(get_first_report(pair[0])).get, labels)]
                )
        if not counts["written"]:
            raise InputError(f"{source.path}: every sample lacks a level; add --keep-incomplete")
    return counts


def _pair_advertisements(advertisements: Iterable[AdvertisementRow]) -> Iterator[AdvertisementPair]:
    """Yield pairs of consecutive advertisements of one tag, and any that remain unpaired."""
    unpaired: dict[str, AdvertisementPair] = {}
    for index, row in enumerate(advertisements):
        report = get_first_report(row)
        if pair := unpaired.pop(report.tag, None):
            previous_report = get_first_report(pair[1][0])
            if (
                previous_report.ground_truth == report.ground_truth
                and abs(report.time - previous_report.time) < PAIR_WINDOW_S
            ):
                yield pair[0], [*pair[1], row]
                continue
            yield pair
        unpaired[report.tag] = index, [row]
    yield from unpaired.values()


def _compute_rssi_dbm(pairs: list[AdvertisementPair], anchor_indices: dict[str, int]) -> np.ndarray:
    entries = [
        (pair_index, index_in_pair, report)
        for pair_index, (_, pair) in enumerate(pairs)
        for index_in_pair, row in enumerate(pair)
        for report in row.values()
        if report.anchor in anchor_indices
    ]
    readings = Readings.from_reports(
        [report for *_, report in entries], range(len(entries)), anchor_indices, Counter()
    )
    # If antennas share a channel, the authors' tables hold the RSSI of the last antenna.
    readings = readings.select_subset(np.lexsort((-readings.antenna.astype(int), readings.row)))
    pair_index, index_in_pair = (
        np.array([entry[:2] for entry in entries], int).reshape(-1, 2)[readings.row].T
    )
    return extract_last_pairs(
        readings._replace(row=pair_index),
        index_in_pair.astype(float),
        (len(pairs), len(anchor_indices)),
    )


def _get_label_cells(report: Report) -> dict[str, object]:
    labels = {"time": format_clock(round(report.time * 1000)), "tag": report.tag}
    label_fields = report.ground_truth._asdict() if report.ground_truth else {}
    label_fields["dist_x"], label_fields["dist_y"] = label_fields.get("x"), label_fields.get("y")
    return {label: escape_csv_cell(value) for label, value in (labels | label_fields).items()}


@contextmanager
def _open_csv_writer(path: Path, separator: str) -> Iterator[Any]:
    with write_atomically(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        try:
            yield csv.writer(text, delimiter=separator, lineterminator="\n")
        finally:
            text.detach()
