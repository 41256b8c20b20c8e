"""Converts the rows of a rig log, a readings table or a wide table to reports."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from blepos.core.ids import format_address, normalize_anchor_id
from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from blepos.core.site import MAX_ANCHORS, Site, index_anchors_by_number
from blepos.storage.tables.cells import (
    CHANNEL_INDICES,
    is_valid_rssi,
    parse_anchor,
    parse_averaging_window,
    parse_label,
    parse_reading,
    parse_rssi,
    parse_tag,
    parse_time,
    strip_zero_fraction,
)
from blepos.storage.tables.header import AmbiguousColumnError, Header
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.logger import CLOCK, DAY_MS, LOG_COLUMNS, LogRow
from firmware_protocol.messages import SELF_ADDRESSES

UNTIMED_ROW_INTERVAL_S = 60.0  # long enough for each row to be positioned independently
SELF_MODE_TAG = "self"  # a self-mode log does not identify its tag

_LABEL_COLUMNS = ("x", "y", "floor", "zone")
_NAME_WITH_CHANNEL = re.compile(r"(.+)c([0-2]|3[7-9])")
_RSSI_AFFIX = re.compile(r"^rssi?[ _-]|[ _-]rssi?$")
_MAX_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION = 2, 0.1  # out-of-range RSSI values of a real anchor


class NoRssiError(Exception):
    """The table has position or anchor columns, but no RSSI values."""


class RowReader(ABC):
    """Converts successive table rows to reports."""

    is_time_unit_known = True

    @abstractmethod
    def read_row(self, fields: list[str]) -> list[Report]:
        """Return the reports that the row `fields` completes. Raises `ValueError` if it is
        invalid.
        """

    def finish_table(self, dropped: Counter[str]) -> list[Report]:
        """Return the buffered reports at the end of the table, counting skipped data in
        `dropped`.
        """
        return []


def is_log_row(fields: list[str]) -> bool:
    return len(fields) >= LOG_COLUMNS - 1 and bool(CLOCK.fullmatch(fields[0].strip()))


def create_row_reader(header: Header, anchors: dict[str, str], tag: str) -> RowReader | None:
    """Return a reader for the rows under `header`, or None if it is not a table header.

    `anchors` maps the site's anchor labels to keys. `tag` is used if the table has no tag column.
    """
    names, roles = header.names, header.role_indices.keys()
    if any(re.fullmatch(r"-\d+", name) for name in names):  # RSSI values: a truncated log row
        return None
    if "rssi" in roles and (
        roles & {"time", "tag", "anchor", "x"} or header.find_ambiguous_id_columns()
    ):
        return _LongRowReader(header, anchors, tag)
    if any(
        _parse_wide_column_name(names[index], anchors)[0] in anchors
        for index in header.unassigned_indices
    ):
        return _WideRowReader(header, anchors, tag)
    if roles >= {"time", "anchor"}:
        return _LongRowReader(header, anchors, tag)
    # `Room, second floor` is a title.
    has_labels = (
        roles >= {"x", "y"}
        or "zone" in names
        or ("zone" in roles and header.unassigned_indices[1:])
    )
    return (
        _WideRowReader(header, anchors, tag) if header.unassigned_indices and has_labels else None
    )


def is_data_row(fields: list[str], header: Header) -> bool:
    """Return whether `fields` is data, not a title or header. Used with positional `--columns`."""
    numeric_indices = [
        header.role_indices[role] for role in ("rssi", "x", "y") if role in header.role_indices
    ]
    if len(fields) < header.min_width:
        return False
    return any(
        fields[n].strip() and is_valid_rssi(fields[n])
        for n in numeric_indices or header.unassigned_indices
    )


class LogRowReader(RowReader):
    """Reads the original logger's rows, each of which holds one report per anchor."""

    def __init__(self, site: Site | None = None) -> None:
        self._day_count = self._last_ms = 0
        self._anchors_by_number = index_anchors_by_number(site)

    def read_row(self, fields: list[str]) -> list[Report]:
        try:
            row = LogRow.parse(fields if any(fields[LOG_COLUMNS:]) else fields[:LOG_COLUMNS])
        except ValueError:
            for address in fields[1:2]:
                parse_tag(address)  # raises a clearer error if a spreadsheet altered it
            raise
        # The clock wraps at midnight, and rows can be slightly out of order around the wrap.
        step_ms, self._last_ms = row.clock_ms - self._last_ms, row.clock_ms
        if step_ms < 60_000 - DAY_MS:
            self._day_count += 1
        elif step_ms > DAY_MS - 60_000 and self._day_count:
            self._day_count -= 1
        time, tag = (row.clock_ms + self._day_count * DAY_MS) / 1000, format_address(row.address)
        anchors = list(map(parse_anchor, row.anchors))
        if row.address in SELF_ADDRESSES:
            tag, anchors = SELF_MODE_TAG, [self._anchors_by_number.get(key, key) for key in anchors]
        return [
            Report(time, time, tag, anchor, channels, rssi_dbm)
            for anchor, channels, rssi_dbm in zip(anchors, row.channels, row.rssi_dbm, strict=True)
        ]


class _HeaderRowReader(RowReader):
    """Base class of readers for tables that have a header."""

    def __init__(self, header: Header, anchors: dict[str, str], tag: str) -> None:
        header.validate_roles()
        self._header, self._anchors, self._tag = header, anchors, tag
        self._unit_s, self._unit_m = header.role_units.get("time"), header.role_units.get("x", 1.0)
        if header.role_units.get("y", 1.0) != self._unit_m:
            raise ValueError("the header gives x and y different units")
        self.is_time_unit_known = bool(self._unit_s) or "time" not in header.role_indices


class _LongRowReader(_HeaderRowReader):
    """Reads a table with one reading per row, merging an anchor's antennas into one report."""

    def __init__(self, header: Header, anchors: dict[str, str], tag: str) -> None:
        super().__init__(header, anchors, tag)
        self._may_be_swapped = not {"tag", "anchor"} <= {*header.names}
        _assign_remaining_roles(header)
        self._get_anchor_key = lru_cache(MAX_ANCHORS)(self._find_anchor)
        self._has_tag = "tag" in header.role_indices
        self._get_source_cells = header.make_getter(
            "time", "tag", "anchor", "mean_over_s", *_LABEL_COLUMNS
        )
        self._get_reading_cells = header.make_getter("antenna", "channel", "rssi")
        self._source: tuple[str, ...] = ()
        self._channels: list[int] = []
        self._rssi_dbm: list[float] = []
        self._pending_reports: list[Report] = []

    def read_row(self, fields: list[str]) -> list[Report]:
        fields = self._header.pad_row(fields)
        antenna, channel, rssi_dbm = parse_reading(self._get_reading_cells(fields))
        source, completed_reports = self._get_source_cells(fields), []
        if source != self._source or antenna < len(self._rssi_dbm):
            time_text, tag, label, averaging_window_text, x, y, floor, zone = source
            time, anchor = parse_time(time_text, self._unit_s), self._get_anchor_key(label)
            tag = parse_tag(tag if self._has_tag else self._tag)
            ground_truth = parse_label(self._unit_m, x, y, floor, zone)
            mean_over_s = parse_averaging_window(averaging_window_text)
            if self._may_be_swapped:
                self._reject_swapped_columns(tag, anchor)
            self._source, self._channels, self._rssi_dbm = source, [], []
            report = Report(
                time, time, tag, anchor, self._channels, self._rssi_dbm, ground_truth, mean_over_s
            )
            completed_reports, self._pending_reports = self._pending_reports, [report]
        while len(self._rssi_dbm) < antenna:
            self._channels.append(0)
            self._rssi_dbm.append(NOT_HEARD_DBM)
        self._channels.append(channel)
        self._rssi_dbm.append(rssi_dbm)
        return completed_reports

    def finish_table(self, dropped: Counter[str]) -> list[Report]:
        return self._pending_reports

    def _find_anchor(self, label: str) -> str:
        key = parse_anchor(label)
        return self._anchors.get(key) or self._anchors.get(strip_zero_fraction(key), key)

    def _reject_swapped_columns(self, tag: str, anchor: str) -> None:
        """Raise an error if the tag column holds the site's anchors.

        In data sets with fixed beacons, the `sensor` column is the moving device.
        """
        self._may_be_swapped, header = False, self._header
        if (
            self._has_tag
            and normalize_anchor_id(tag) in self._anchors
            and anchor not in self._anchors
        ):
            tag_column, anchor_column = (
                header.names[header.role_indices[role]] for role in ("tag", "anchor")
            )
            cause = f"the site's anchors are in the column {tag_column!r}"
            raise AmbiguousColumnError(cause, tag_column, f"anchor,{anchor_column}=tag")


def _assign_remaining_roles(header: Header) -> None:
    """Give an ambiguous column such as `beacon` the only missing role, and check required roles."""
    ambiguous_indices, missing_roles = (
        header.find_ambiguous_id_columns(),
        {"tag", "anchor"} - header.role_indices.keys(),
    )
    if len(ambiguous_indices) == len(missing_roles) == 1:
        header.assign_role(ambiguous_indices[0], *missing_roles)
    elif ambiguous_indices and missing_roles:
        name, role = header.names[ambiguous_indices[0]], min(missing_roles)
        raise AmbiguousColumnError(f"the column {name!r} may or may not be the {role}", name, role)
    unknown_names = [header.names[index] for index in header.unassigned_indices]
    # The tag column is optional, unless an unrecognised column could be it.
    for role in ("rssi", "time", "anchor", *["tag"] * bool(unknown_names)):
        if role not in header.role_indices:
            cause = (
                f"the header has no {role} column"
                + f", only {', '.join(unknown_names)}" * bool(unknown_names)
            )
            raise AmbiguousColumnError(cause, unknown_names[0] if unknown_names else "NAME", role)


@dataclass(slots=True)
class _WideColumn:
    """A column of a wide table, with counts of the values seen in it."""

    index: int
    anchor: str
    channels: tuple[int]
    is_listed: bool
    valid_count: int = 0
    zero_count: int = 0  # some data sets write 0 for a missed detection
    out_of_range_count: int = 0
    is_text: bool = False


class _WideRowReader(_HeaderRowReader):
    """Reads a table with one RSSI column per anchor.

    A column that is not named after an anchor of the site is used only if its values are valid
    RSSI.
    """

    def __init__(self, header: Header, anchors: dict[str, str], tag: str) -> None:
        super().__init__(header, anchors, tag)
        if "device" in header.names:
            header.assign_role(header.names.index("device"), "device")
        self._get_label_cells = header.make_getter(
            "time", "tag", "device", "mean_over_s", *_LABEL_COLUMNS
        )
        self._row_count, self._columns = 0, []
        # An anchor can be named `gateway`, which is also an alias of the anchor role.
        for index in header.unassigned_indices + [
            header.role_indices[role] for role in header.role_indices.keys() & {"anchor"}
        ]:
            label, channel = _parse_wide_column_name(header.names[index], anchors)
            parse_anchor(header.names[index])  # rejects an id that a spreadsheet altered
            self._columns.append(
                _WideColumn(index, anchors.get(label, label), (channel,), label in anchors)
            )

    def read_row(self, fields: list[str]) -> list[Report]:
        fields = self._header.pad_row(fields)
        time_text, tag, device, averaging_window_text, *label_cells = self._get_label_cells(fields)
        if not "".join(fields).strip():
            return []
        self._row_count += 1
        has_time = "time" in self._header.role_indices
        time = (
            parse_time(time_text, self._unit_s)
            if has_time
            else self._row_count * UNTIMED_ROW_INTERVAL_S
        )
        tag, ground_truth = (
            parse_tag(tag or device or self._tag),
            parse_label(self._unit_m, *label_cells),
        )
        mean_over_s, reports = parse_averaging_window(averaging_window_text), []
        for column in self._columns:
            try:
                if (dbm := parse_rssi(fields[column.index])) <= NOT_HEARD_DBM:
                    continue
            except ValueError:
                if column.is_listed or column.valid_count:
                    raise
                column.is_text = True
                continue
            if dbm <= MAX_VALID_RSSI_DBM:
                if column.is_text:
                    name = self._header.names[column.index]
                    raise AmbiguousColumnError(
                        f"the column {name!r} has both text and levels", name, ""
                    )
                column.valid_count += 1
                reports.append(
                    Report(
                        time,
                        time,
                        tag,
                        column.anchor,
                        column.channels,
                        (dbm,),
                        ground_truth,
                        mean_over_s,
                    )
                )
            elif dbm:
                column.out_of_range_count += 1
            else:
                column.zero_count += 1
        return reports

    def finish_table(self, dropped: Counter[str]) -> list[Report]:
        anchor_columns = [
            column for column in self._columns if column.valid_count or column.is_listed
        ]
        unused_columns = [
            column for column in self._columns if not (column.valid_count or column.is_listed)
        ]
        text_column_count = sum(column.is_text for column in unused_columns)
        numeric_column_count = sum(
            bool(column.out_of_range_count) and not column.is_text for column in unused_columns
        )
        if any(column.out_of_range_count for column in self._columns) and not any(
            a.valid_count for a in anchor_columns
        ):
            raise NoRssiError(
                f"no level is below {MAX_VALID_RSSI_DBM}; give them in dBm, such as -67"
            )
        for column in anchor_columns:
            name = self._header.names[column.index]
            if not column.is_listed and column.out_of_range_count > max(
                _MAX_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION * column.valid_count
            ):
                cause = (
                    f"the column {name!r} has {column.out_of_range_count:,} figures that are no "
                    "levels"
                )
                raise AmbiguousColumnError(f"{cause}, and is no anchor of the site", name, "")
            if (
                not column.is_listed
                and len(anchor_columns) == 1
                and (text_column_count or numeric_column_count)
            ):
                cause = f"only the column {name!r} has levels, so another may name their anchors"
                raise AmbiguousColumnError(cause, name, "rssi")
        out_of_range_count = sum(
            column.out_of_range_count + column.zero_count for column in anchor_columns
        )
        counts = Counter(
            text_columns=text_column_count,
            other_columns=numeric_column_count,
            impossible_level=out_of_range_count,
        )
        dropped.update(+counts)
        return []


def _parse_wide_column_name(name: str, anchors: dict[str, str]) -> tuple[str, int]:
    """Return the anchor key and channel index for the column `name`.

    A complete address can end in `c2`, which is then not a channel suffix.
    """
    if (
        normalize_anchor_id(name) not in anchors
        and normalize_anchor_id(_RSSI_AFFIX.sub("", name)) in anchors
    ):
        name = _RSSI_AFFIX.sub("", name)
    is_complete_id = normalize_anchor_id(name) in anchors or len(name.replace(":", "")) in (12, 16)
    match = _NAME_WITH_CHANNEL.fullmatch(name)
    if match and (normalize_anchor_id(match[1]) in anchors or not is_complete_id):
        return normalize_anchor_id(match[1]), CHANNEL_INDICES[int(match[2])]
    return normalize_anchor_id(name), 0
