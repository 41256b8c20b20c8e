"""Parsing and formatting of human-readable times."""

import re
from datetime import date, datetime, time, timedelta

from blepos.errors import InputError
from blepos.storage.tables.cells import MAX_TIME_S

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_UNITS_S = {"second": 1, "sec": 1, "s": 1, "minute": 60, "min": 60, "m": 60, "hour": 3600}
_UNITS_S |= {"h": 3600, "day": 86_400, "d": 86_400, "week": 604_800, "w": 604_800}
_NUMBER = re.compile(r"-?\d{1,15}(\.\d*)?")
_RELATIVE_TIME = re.compile(rf"(\d{{1,6}}(?:\.\d+)?|an?) ?({'|'.join(_UNITS_S)})s? ago")
_DAY = re.compile(rf"\b(today|yesterday|(?:last )?(?:{'|'.join(_WEEKDAYS)})|\d{{4}}-\d\d-\d\d)\b")
_TIME_OF_DAY = re.compile(r"(?:at )?(\d\d?)(?:[:.](\d\d)(?::(\d\d))?)? ?(am|pm)?")
_NAMED_TIMES = {"": "0:00", "midnight": "0:00", "noon": "12:00"}


def parse_time(text: str, now: float) -> float:
    """Return Unix time from ISO 8601, `yesterday 14:00`, `2 hours ago` or a number of seconds.

    Relative times are resolved against the Unix time `now`.
    """
    normalized_text = " ".join(text[:100].lower().split())
    try:
        if normalized_text == "now":
            return now
        if relative_match := _RELATIVE_TIME.fullmatch(normalized_text):
            return validate_time(
                now - float(relative_match[1].strip("an") or 1) * _UNITS_S[relative_match[2]]
            )
        if _NUMBER.fullmatch(normalized_text) and not re.fullmatch(r"20\d{6}", normalized_text):
            return validate_time(float(normalized_text))
        try:
            timestamp = datetime.fromisoformat(re.sub(r" (?=[+-]\d)", "", normalized_text.upper()))
        except ValueError:
            timestamp = _parse_natural_time(normalized_text, date.fromtimestamp(now))
        return to_unix_time(timestamp)
    except ValueError, OverflowError:
        raise InputError(
            f"{text[:100]!r} is not a time; write one as 2025-03-30T14:00, 'yesterday 14:00', "
            "'monday 2pm' or '2 hours ago'"
        ) from None


def to_unix_time(timestamp: datetime) -> float:
    """Convert `timestamp` to Unix time. A naive value is local time.

    Raises `InputError` for a naive value that a daylight saving transition skips or repeats.
    """
    fold_0_time, fold_1_time = (timestamp.replace(fold=fold).timestamp() for fold in (0, 1))
    # Midnight is always accepted, so that a day has a start even if the transition is then.
    if timestamp.tzinfo or fold_0_time == fold_1_time or timestamp.time() == time.min:
        return validate_time(timestamp.timestamp())
    if fold_0_time > fold_1_time:
        raise InputError(f"{timestamp} never came, as the clocks went forward; give another time")
    raise InputError(
        f"{timestamp} came twice, as the clocks went back; write "
        f"{format_iso_time(fold_0_time)} or {format_iso_time(fold_1_time)}"
    )


def validate_time(seconds: float) -> float:
    if not -MAX_TIME_S / 2 < seconds < MAX_TIME_S:
        raise InputError(f"the time {seconds:.0f} is out of range; give Unix time in seconds")
    return seconds


def format_iso_time(seconds: float, separator: str = "T") -> str:
    """Format the Unix time `seconds` as local ISO 8601 with its UTC offset."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(separator, "seconds")


def _parse_natural_time(normalized_text: str, today: date) -> datetime:
    day = today
    if not normalized_text:
        raise ValueError
    if day_match := _DAY.search(normalized_text):
        day, normalized_text = (
            _parse_day(day_match[1], today),
            normalized_text.replace(day_match[1], "", 1).strip(" ,"),
        )
    if not (
        time_match := _TIME_OF_DAY.fullmatch(
            _NAMED_TIMES.get(normalized_text.removeprefix("at "), normalized_text)
        )
    ):
        raise ValueError
    hour, minute, second = (int(number or 0) for number in time_match.groups()[:3])
    if time_match[4]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (time_match[4] == "pm")
    if (hour, minute, second) == (24, 0, 0):
        day, hour = day + timedelta(1), 0
    return datetime.combine(day, time(hour, minute, second))


def _parse_day(name: str, today: date) -> date:
    """Return the date for `name`. A weekday is its latest occurrence; `last` excludes `today`."""
    if (weekday := name.removeprefix("last ")) in _WEEKDAYS:
        latest = today - timedelta(weekday != name)
        return latest - timedelta((latest.weekday() - _WEEKDAYS.index(weekday)) % 7)
    if name in ("today", "yesterday"):
        return today - timedelta(name == "yesterday")
    return date.fromisoformat(name)
