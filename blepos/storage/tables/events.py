"""Reads the tables of answers (`--labels`) and of motion sensor events (`--motion`)."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from operator import attrgetter
from pathlib import Path

from blepos.core.ids import normalize_name
from blepos.core.records import MotionEvent, ZoneInfo
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.dataset import LabelInterval
from blepos.storage.recordings import open_recording
from blepos.storage.survey.zones import ZoneNameResolver
from blepos.storage.tables.cells import parse_id, parse_label, parse_tag, parse_time
from blepos.storage.tables.header import get_base_name
from blepos.storage.tables.reader import MAX_TITLE_LINES, SEPARATORS, LineReader, format_error

MAX_ANSWERS = 10_000
MAX_MOTION_ROWS = 1_000_000

# Each column's name, and its aliases.
_ANSWER_COLUMNS = frozendict(
    {"tag": "device", "from": "start starttime", "to": "end endtime", "zone": "room area"}
)
_MOTION_COLUMNS = frozendict(
    time="timestamp datetime lastchanged", sensor="entity", zone="room area", state="status"
)
_STATES = frozendict.fromkeys(["on", "true", "1", "1.0", "detected"], True) | frozendict.fromkeys(
    ["off", "false", "0", "0.0", "clear", "unavailable", "unknown"], False
)

type _Units = Mapping[str, float | None]  # in seconds, by column


def read_answers(path: Path, site: Site) -> list[LabelInterval]:
    """Return the rows of the labels table at `path`. `site` gives the spelling of its zones."""
    parse_zone = _create_zone_parser(path, site)

    def parse_row(units: _Units, tag: str, start: str, end: str, zone: str) -> LabelInterval:
        start_s, end_s = parse_time(start, units["from"]), parse_time(end, units["to"])
        if end_s < start_s:
            raise ValueError(f"`to` is {end.strip()!r}, which is before `from`")
        return LabelInterval(parse_tag(tag), start_s, end_s, parse_zone(zone))

    return [*dict.fromkeys(_read_rows(path, _ANSWER_COLUMNS, parse_row, MAX_ANSWERS))]


def read_motion_events(path: Path, site: Site) -> list[MotionEvent]:
    """Return the rows of the motion table at `path`, in time order, except those with no state."""
    parse_zone = _create_zone_parser(path, site)
    parse_sensor = cache(lambda text: normalize_name(parse_id(" ".join(text.split()), "sensor")))

    def parse_row(
        units: _Units, time: str, sensor: str, zone: str, state: str
    ) -> MotionEvent | None:
        if not (state := state.strip()):
            return None
        if (is_on := _STATES.get(state.lower())) is None:
            raise ValueError(f"state is {state!r}, not on or off")
        if not (zone_name := parse_zone(zone)):
            raise ValueError("the zone is empty")
        return MotionEvent(parse_time(time, units["time"]), parse_sensor(sensor), zone_name, is_on)

    events = filter(None, _read_rows(path, _MOTION_COLUMNS, parse_row, MAX_MOTION_ROWS))
    return sorted(events, key=attrgetter("time"))


def _create_zone_parser(path: Path, site: Site) -> Callable[[str], str | None]:
    """Return a function from a cell to the canonical zone name, or to None if it is empty."""
    resolver = ZoneNameResolver(site)

    @cache
    def parse_zone(text: str) -> str | None:
        zone = parse_label(1.0, "", "", "", text)
        if not isinstance(zone, ZoneInfo):
            return None
        return resolver.zones[resolver.add_zone(zone, path)].zone

    return parse_zone


def _read_rows[Row](
    path: Path, columns: Mapping[str, str], parse_row: Callable[..., Row], max_row_count: int
) -> Iterator[Row]:
    """Yield `parse_row(units, *cells)` for each row, with the cells in the order of `columns`."""
    with (
        open_recording(path) as file,
        io.TextIOWrapper(file, json.detect_encoding(file.peek()), newline="") as text,
    ):
        lines = LineReader(text)
        try:
            header, separator, indices = _find_header(lines, path, columns)
            pairs = zip(columns, indices, strict=True)
            units = {column: get_base_name(header[index])[1] for column, index in pairs}
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            for row_count, fields in enumerate(rows, start=1):
                if row_count > max_row_count:
                    raise InputError(f"{path}: over the limit of {max_row_count:,} rows; trim it")
                # Files concatenated with `cat` repeat the header.
                if not "".join(fields).strip() or fields[1:] == header[1:]:
                    continue
                if "".join(fields[len(header) :]).strip():
                    raise ValueError(f"{len(fields)} columns, where the header has {len(header)}")
                fields += [""] * len(header)  # spreadsheets omit trailing empty cells
                yield parse_row(units, *[fields[index] for index in indices])
        except UnicodeDecodeError:
            raise InputError(f"{path}: not text in UTF-8; save it as CSV UTF-8") from None
        except (ValueError, csv.Error) as error:
            cause = format_error(error, 250)
            raise InputError(
                f"{path}, line {lines.line_number}: {cause}; correct it there"
            ) from None


def _find_header(
    lines: LineReader, path: Path, columns: Mapping[str, str]
) -> tuple[list[str], str, list[int]]:
    """Return the header's fields, its separator, and the index of each of `columns` in it."""
    for line in islice(lines, MAX_TITLE_LINES):
        for separator in SEPARATORS:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [get_base_name(field)[0] for field in fields]
            matches = [
                [name for name in (column, *aliases.split()) if name in names]
                for column, aliases in columns.items()
            ]
            if all(matches):
                if duplicates := [match[0] for match in matches if names.count(match[0]) > 1]:
                    raise ValueError(f"two columns are called {duplicates[0]!r}")
                return fields, separator, [names.index(match[0]) for match in matches]
    raise InputError(f"{path}: has no header with the columns {','.join(columns)}; add one")
