"""Detects the encoding, separator and header of a text table, and streams its reports."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any, TextIO

from blepos.core.identity import redact_secrets
from blepos.core.records import Report
from blepos.core.site import MAX_ANCHORS, Site, index_anchors_by_label
from blepos.errors import InputError
from blepos.storage.recording_date import MIN_DATED_TIME_S
from blepos.storage.tables.cells import is_valid_rssi
from blepos.storage.tables.header import AmbiguousColumnError, ColumnNames, Header
from blepos.storage.tables.rows import (
    LogRowReader,
    NoRssiError,
    RowReader,
    create_row_reader,
    is_data_row,
    is_log_row,
)

MAX_LINE_CHARACTERS = 100_000
MAX_TITLE_LINES = 50
MAX_COLUMNS = 4 * MAX_ANCHORS  # three channels per anchor, plus label columns
SEPARATORS = ",;\t|"
_PREVIEW_REPORT_COUNT = 2000
# No receiver is slower, and few tags advertise more often than every 100 ms.
_MAX_REPORT_INTERVAL_S = 90
_MIN_INTERVAL_COUNT = 20


class NotARecordingError(InputError):
    """The file is not in any supported recording format."""


def read_table(
    file: io.BufferedReader[Any],
    path: Path,
    site: Site | None,
    dropped: Counter[str],
    columns: ColumnNames | None = None,
) -> Iterator[Report]:
    """Yield the reports of the table in `file`, counting skipped lines in `dropped`."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek()), newline="") as text:
        yield from _read_lines(LineReader(text), path, site, dropped, columns or ColumnNames())


def _read_lines(
    lines: LineReader, path: Path, site: Site | None, dropped: Counter[str], columns: ColumnNames
) -> Iterator[Report]:
    tag = path.name.partition(".")[0] or path.name
    try:
        if not (table := _find_table(lines, site, tag, columns)):
            raise NotARecordingError(
                f"{path}: no row has the figures that --columns names; check their order"
                if columns.in_order
                else f"{path}: not a rig log, serial dump or capture, and it has no header with "
                "time,tag,anchor,rssi or with a column for each anchor; --columns names a table's"
            )
        dropped["title_lines"] += lines.line_number - 1
        reports = _parse_rows(lines, *table, dropped)
        preview_reports = list(islice(reports, _PREVIEW_REPORT_COUNT))
        if not table[0].is_time_unit_known:
            _validate_time_unit(preview_reports, path)
        yield from chain(preview_reports, reports)
    except UnicodeDecodeError as error:
        # Decoding runs one block ahead, so the header may not have been read yet.
        error_type = InputError if lines.in_table or _has_table_suffix(path) else NotARecordingError
        line_number = lines.line_number + 1 + error.object[: error.start].count(b"\n")
        raise error_type(
            f"{path}, line {line_number}: not text in UTF-8; save it as CSV UTF-8"
        ) from None
    except NoRssiError as error:
        raise NotARecordingError(f"{path}: {error}") from None
    except AmbiguousColumnError as error:
        raise InputError(f"{path}: {format_error(error, 400)}") from None
    except (ValueError, csv.Error) as error:
        error_type = InputError if lines.in_table else NotARecordingError
        cause = format_error(error, 250)
        raise error_type(f"{path}, line {lines.line_number}: {cause}; correct it there") from None


def _has_table_suffix(path: Path) -> bool:
    return bool({".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes})


def format_error(error: Exception, limit: int) -> str:
    """Return the message of `error` with secrets redacted, abbreviated if it reaches `limit`."""
    cause = redact_secrets(str(error))
    return cause if len(cause) < limit else f"{cause[:100]}…{cause[-100:]}"


class LineReader:
    """Iterates over the lines of `file`, tracking the line number and how the file ends."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.line_number = 0
        self.in_table = False
        self.is_unterminated = False  # the current line is the last, and has no newline
        self.has_truncated_character = False
        self.is_at_eof = False

    def __iter__(self) -> Iterator[str]:
        try:
            while line := self._file.readline(MAX_LINE_CHARACTERS):
                self.line_number += 1
                if line[-1] not in "\r\n":
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise ValueError(f"longer than the limit of {len(line)} characters")
                    self.is_unterminated = True
                yield line
        except UnicodeDecodeError as error:
            # Only at EOF does the decoder's input consist of just a partial character.
            if not (self.in_table and error.end - error.start == len(error.object)):
                raise
            self.has_truncated_character = True
        self.is_at_eof = True


def _find_table(
    lines: LineReader, site: Site | None, tag: str, columns: ColumnNames
) -> tuple[RowReader, Iterator[list[str]], str] | None:
    """Return the table's row reader, rows and separator, or None if there is no table.

    The separator is the most frequent one that splits a line into a valid header or first row.
    """
    anchors = index_anchors_by_label(site)
    for line in islice(lines, MAX_TITLE_LINES):
        separators = sorted(SEPARATORS, key=line.count, reverse=True)
        # A space is tried only with positional `--columns`, as any title could match a header.
        for separator in separators + [" "] * bool(columns.in_order):
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            lines.in_table = True  # an invalid header is then an error, not an unrelated file
            if is_log_row(fields):
                return LogRowReader(site), chain([fields], rows), separator
            if len(fields) > MAX_COLUMNS:
                lines.in_table = False  # an unrelated file, such as JSON, can have such a line
                raise ValueError(f"over the limit of {MAX_COLUMNS:,} columns")
            header = Header(fields, columns, anchors)
            if columns.in_order:
                if is_data_row(fields, header) and (
                    reader := create_row_reader(header, anchors, tag)
                ):
                    return reader, chain([fields], rows), separator
            elif len(fields) > 1 and (reader := create_row_reader(header, anchors, tag)):
                # Files concatenated with `cat` repeat the header.
                repeated_headers = fields, ["\ufeff" + fields[0], *fields[1:]]
                return reader, ([] if row in repeated_headers else row for row in rows), separator
            lines.in_table = False
    return None


def _parse_rows(
    lines: LineReader,
    reader: RowReader,
    rows: Iterator[list[str]],
    separator: str,
    dropped: Counter[str],
) -> Iterator[Report]:
    """Yield the reports in `rows`. A truncated last row is skipped and counted in `dropped`."""
    previous_fields: list[str] = []
    row_start_line = lines.line_number + 1
    for fields in rows:
        if lines.line_number > row_start_line and (
            lines.is_at_eof or any("\n" in f and f.count(separator) > 2 for f in fields)
        ):
            lines.line_number = row_start_line
            raise ValueError("a quotation mark is not closed, and takes in the rows below")
        row_start_line = lines.line_number + 1
        try:
            if lines.is_unterminated and _is_truncated(fields, previous_fields):
                raise ValueError
            yield from reader.read_row(fields)
            previous_fields = fields
        except ValueError:
            if not "".join(fields).strip():
                continue
            if not lines.is_unterminated:
                raise
            dropped["cut_ending"] += 1
    if lines.has_truncated_character:
        dropped["cut_ending"] += 1
    yield from reader.finish_table(dropped)


def _is_truncated(fields: list[str], previous_fields: list[str]) -> bool:
    """Return whether the unterminated row `fields` looks truncated, given `previous_fields`.

    Truncation inside the last cell can leave a valid value: `2` from `2.5`, or `-11` from `-110`.
    """
    if len(fields) < len(previous_fields) or "\0" in (last_cell := fields[-1]):
        return True
    if not previous_fields or last_cell == (previous_last_cell := previous_fields[-1]):
        return False
    if not last_cell:  # an RSSI cell is often empty, but a zone cell is not
        return not is_valid_rssi(previous_last_cell)
    return previous_last_cell.startswith(last_cell) or last_cell in ("-10", "-11")


def _validate_time_unit(reports: list[Report], path: Path) -> None:
    """Raise `InputError` if the times of `reports` appear to be days or milliseconds."""
    if _are_spreadsheet_days({report.time for report in reports}):
        raise InputError(
            f"{path}: its times, such as {reports[0].time}, are a spreadsheet's days and not "
            "seconds; format them as yyyy-mm-dd hh:mm:ss.000 and save again"
        )
    if _may_be_milliseconds(reports):
        raise InputError(
            f"{path}: its times, such as {reports[-1].time:.0f}, may be milliseconds; call their "
            "column time_ms or time_s, in the file or with --columns, such as time=time_ms"
        )


def _may_be_milliseconds(reports: list[Report]) -> bool:
    """Return whether the times are integers, not Unix times, and too far apart to be seconds."""
    if any(report.time % 1 or report.time > MIN_DATED_TIME_S for report in reports):
        return False
    last_times: dict[tuple[str, str], float] = {}
    intervals_s = []
    for report in reports:
        if interval_s := report.time - last_times.get(
            link := (report.tag, report.anchor), report.time
        ):
            intervals_s.append(interval_s)
        last_times[link] = report.time
    return len(intervals_s) >= _MIN_INTERVAL_COUNT and median(intervals_s) > _MAX_REPORT_INTERVAL_S


def _are_spreadsheet_days(times: set[float]) -> bool:
    """Return whether `times` are serial dates of this century, too dense to be seconds."""
    min_time, max_time = min(times, default=0), max(times, default=0)
    return (
        len(times) > 2
        and 36_526 < min_time < 73_051
        and max_time - min_time < 0.0005 * (len(times) - 1)
    )
