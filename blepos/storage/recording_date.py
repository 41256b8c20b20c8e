"""Dates the recordings whose clock gives only a time of day or an uptime, as the rig's does."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time
from itertools import chain
from pathlib import Path
from typing import Final, Literal

from blepos.core.records import Input, Report

MIN_DATED_TIME_S = 946_684_800  # the year 2000
MODIFICATION_DATE: Final = "modified"

# The Unix time at which the recording's clock read zero; `modified` for the start of the day on
# which the file was last written; or None for a date in the file's name.
type RecordingDate = float | Literal["modified"] | None

_DATE_IN_NAME = re.compile(r"(?<!\d)(20\d\d)([-_.]?)(\d\d)\2(\d\d)(?!\d)")


def apply_date(inputs: Iterator[Input], path: Path, date: RecordingDate) -> Iterator[Input]:
    """Return `inputs`, read from `path`, shifted to `date` unless they have dates already."""
    if (first_input := next(inputs, None)) is None:
        return inputs
    inputs = chain([first_input], inputs)
    if first_input.arrival >= MIN_DATED_TIME_S or not (origin_s := _find_origin_s(path, date)):
        return inputs
    return _shift_inputs(inputs, origin_s)


def _find_origin_s(path: Path, recording_date: RecordingDate) -> float | None:
    if recording_date == MODIFICATION_DATE:
        return _get_midnight_s(date.fromtimestamp(path.stat().st_mtime))
    if recording_date is not None:
        return recording_date
    for name in path.name, path.absolute().parent.name:
        for year, _, month, day in _DATE_IN_NAME.findall(name):
            with suppress(ValueError):
                return _get_midnight_s(date(int(year), int(month), int(day)))
    return None


def _get_midnight_s(day: date) -> float:
    return datetime.combine(day, time.min).timestamp()


def _shift_inputs(inputs: Iterator[Input], offset_s: float) -> Iterator[Input]:
    for input in inputs:
        input.arrival += offset_s
        if isinstance(input, Report):
            input.time += offset_s
        else:
            input.until += offset_s
        yield input
