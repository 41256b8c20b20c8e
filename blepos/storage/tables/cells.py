"""Parsers for single table cells. An invalid cell raises `ValueError` with the cause.

Most cells repeat a recent value, so the results are cached.
"""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache

from blepos.core.identity import normalize_identity
from blepos.core.ids import MAX_ID_CHARACTERS, normalize_anchor_id
from blepos.core.records import MAX_ANTENNAS, Location, ZoneInfo
from blepos.core.site import MAX_COORDINATE_M
from blepos.storage.files import unescape_csv_cell
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.logger import CLOCK, parse_clock

MAX_TIME_S = 1e11  # the year 5138; as milliseconds, 1973
MAX_AVERAGING_WINDOW_S = 600.0
CHANNEL_INDICES = {0: 0, 1: 1, 2: 2, 37: 0, 38: 1, 39: 2}
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,](\d+))?E\+(\d+)", re.IGNORECASE)
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0+")
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null")  # as pandas, R, Excel and SQL write it


def strip_zero_fraction(label: str) -> str:
    """Return `3` for the label `3.0`, as pandas writes an integer column with missing values."""
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(label)) else label


def _is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING_VALUES


def _parse_number(text: str, field_name: str) -> float:
    try:
        if math.isfinite(number := float(text.replace(",", ".").replace("−", "-"))):
            return number
    except ValueError:
        pass
    raise ValueError(f"{field_name} is {text!r}, which is not a number")


@lru_cache(maxsize=256)
def parse_time(text: str, unit_s: float | None = None) -> float:
    """Return seconds from a time of day, an ISO 8601 timestamp or a number of `unit_s`.

    If `unit_s` is None, Unix time in milliseconds or a finer unit is detected by its magnitude.
    """
    text = text.strip()
    if ":" in text and CLOCK.fullmatch(text):
        return parse_clock(text) / 1000
    try:
        number = _parse_number(text, "time")
    except ValueError:
        try:
            timestamp = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(
                f"time is {text!r}, which is neither seconds nor ISO 8601 (2025-03-01T14:05:09.250)"
            ) from None
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
    scientific_match = "+" in text and _SCIENTIFIC_NOTATION.fullmatch(text)
    if scientific_match and len(scientific_match[1] or "") < int(scientific_match[2]):
        raise ValueError(f"time is {text!r}, which a spreadsheet has rounded")
    for units_per_second in (round(1 / unit_s),) if unit_s else (1, 1e3, 1e6, 1e9):
        if -MAX_TIME_S <= (seconds := number / units_per_second) <= MAX_TIME_S:
            return seconds
    raise ValueError(f"time is {text!r}, which is too large to be one")


@lru_cache(maxsize=4096)
def parse_rssi(text: str) -> float:
    """Return the RSSI in dBm, clamped. An empty cell or 100 means that nothing was received."""
    if _is_missing(text):
        return NOT_HEARD_DBM
    rssi_dbm = _parse_number(text, "a level")
    return NOT_HEARD_DBM if rssi_dbm == 100 else max(min(rssi_dbm, 127), NOT_HEARD_DBM)


def is_valid_rssi(text: str) -> bool:
    try:
        parse_rssi(text)
    except ValueError:
        return False
    return True


@lru_cache(maxsize=4096)
def parse_reading(texts: tuple[str, str, str]) -> tuple[int, int, float]:
    """Return the antenna index, channel index and RSSI in `texts`."""
    antenna_text, channel_text, rssi_text = (text.strip() for text in texts)
    if (antenna := _parse_number(antenna_text or "0", "antenna")) not in range(MAX_ANTENNAS):
        raise ValueError(f"antenna is {antenna_text!r}, not 0–{MAX_ANTENNAS - 1}")
    if (channel := _parse_number(channel_text or "0", "channel")) not in CHANNEL_INDICES:
        raise ValueError(f"channel is {channel_text!r}, not 0–2 or 37–39")
    return int(antenna), CHANNEL_INDICES[int(channel)], parse_rssi(rssi_text)


@lru_cache(maxsize=256)
def parse_averaging_window(text: str) -> float:
    if (
        not 0
        <= (seconds := _parse_number(text.strip() or "0", "mean_over_s"))
        <= MAX_AVERAGING_WINDOW_S
    ):
        raise ValueError(f"mean_over_s is {text!r}, not 0–{MAX_AVERAGING_WINDOW_S:g} seconds")
    return seconds


@lru_cache(maxsize=256)
def parse_label(unit_m: float, x: str, y: str, floor: str, zone: str) -> Location | ZoneInfo | None:
    """Return a row's ground truth: its coordinates in metres, else its zone, else None."""
    floor_name = (
        None if not floor or _is_missing(floor) else strip_zero_fraction(unescape_csv_cell(floor))
    )
    if _is_missing(x) and _is_missing(y):
        return None if _is_missing(zone) else ZoneInfo(unescape_csv_cell(zone), floor_name)
    position = Location(_parse_number(x, "x") * unit_m, _parse_number(y, "y") * unit_m, floor_name)
    if max(abs(position.x), abs(position.y)) > MAX_COORDINATE_M:
        raise ValueError(f"x or y is beyond {MAX_COORDINATE_M:g} m")
    return position


@lru_cache(maxsize=4096)
def parse_anchor(text: str) -> str:
    return normalize_anchor_id(parse_id(text, "anchor"))


@lru_cache(maxsize=4096)
def parse_tag(text: str) -> str:
    return normalize_identity(strip_zero_fraction(parse_id(text, "tag")))


def parse_id(text: str, field_name: str) -> str:
    if not (text := unescape_csv_cell(text)):
        raise ValueError(f"the {field_name} is empty")
    if len(text) > MAX_ID_CHARACTERS:
        raise ValueError(
            f"the {field_name} is longer than the limit of {MAX_ID_CHARACTERS} characters"
        )
    if _SCIENTIFIC_NOTATION.fullmatch(text):
        raise ValueError(
            f"the {field_name} {text!r} is an id that a spreadsheet turned into a number"
        )
    return text
