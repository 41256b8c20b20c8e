"""Streams reports from a recording in constant memory, detecting its format by content."""

import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Buffer, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from blepos.core.identity import IdentityResolver
from blepos.core.records import CLOCK_RESET_S, OTHER_ANCHORS, Input, MotionEvent, Report, Status
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.receivers.captured import InitialState, decode_initial_state
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import DecodedInput
from blepos.receivers.motion import MotionSensors
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.storage.capture import read_capture
from blepos.storage.files import MAX_COMPRESSION_RATIO, reject_special_file
from blepos.storage.formats import CAPTURE_FORMAT
from blepos.storage.recording_date import RecordingDate, apply_date
from blepos.storage.tables.header import ColumnNames
from blepos.storage.tables.reader import NotARecordingError, read_table
from firmware_protocol.messages import MAGIC

_PEEK_BYTES = 1 << 18
_FRAME_SIGNATURE = b"=" + MAGIC
_SIZE_ALLOWANCE_BYTES = 1_000_000
_BATCH_SIZE = 8192
_DUMP_READ_BYTES = 1 << 14  # the messages of one read stay in the CPU cache
_BACKUP_SUFFIX = re.compile(r"(~|\.(bak|orig|tmp|part|zip|tar|tgz|tar\.gz))$", re.IGNORECASE)
_MIN_DOWNTIME_S = 30.0  # between two captures; a running service writes at least every 10 s


def read_reports(
    path: Path,
    site: Site | None,
    dropped: Counter[str],
    identities: IdentityResolver | None = None,
    columns: ColumnNames | None = None,
) -> Iterator[Report]:
    """Return the reports at `path` in file order. `site` resolves anchor names."""
    inputs = _read_file(path, site, dropped, identities or IdentityResolver(), columns)
    return (report for report in inputs if isinstance(report, Report))


def read_inputs(
    path: Path,
    site: Site | None,
    dropped: Counter[str],
    identities: IdentityResolver | None = None,
    columns: ColumnNames | None = None,
    anchors: Collection[str] = (),
    date: RecordingDate = None,
) -> Iterator[list[Input]]:
    """Return batches of pipeline inputs in arrival order, including a capture's statuses.

    `path` is a file, or a directory of captures or of other recordings. `anchors` holds the model's
    anchor keys. `date` dates a recording whose clock has no date.
    """
    identities = identities or IdentityResolver()

    def read_dated_file(file_path: Path) -> Iterator[Input]:
        inputs = _read_file(file_path, site, dropped, identities, columns, anchors)
        return apply_date(inputs, file_path, date)

    if not path.is_dir():
        inputs = read_dated_file(path)
    elif _list_captures(path):
        inputs = _read_capture_directory(
            path, InputDecoder(site, identities, dropped, anchors), dropped
        )
    else:
        inputs = _read_directory(path, read_dated_file, dropped)
    return batch_reports(normalize_arrivals(inputs, path))


def read_decoded_inputs(
    path: Path, intake: InputDecoder, dropped: Counter[str]
) -> Iterator[DecodedInput]:
    """Yield every record of the capture at `path`, decoded by `intake`."""
    with open_recording(path) as file:
        yield from map(intake.decode_record, read_capture(file, path, dropped))


def read_captured_motion(path: Path) -> Iterator[MotionEvent]:
    """Yield the motion events of the recording at `path`. Only a capture can hold any."""
    decoder = InputDecoder(None, IdentityResolver(), Counter())
    with open_recording(path) as file:
        is_capture = file.peek().startswith(CAPTURE_FORMAT.magic)
        for record in read_capture(file, path, Counter()) if is_capture else ():
            if record.kind == MotionSensors.code and (
                event := decoder.decode_record(record).motion
            ):
                yield event


def read_initial_state(path: Path) -> InitialState:
    """Return the service's state at the start of the capture, or directory, at `path`."""
    path = next(iter(_list_captures(path)), path) if path.is_dir() else path
    if not path.is_file():  # a pipe can be read only once
        return InitialState()
    with open_recording(path) as file:
        is_capture = file.peek().startswith(CAPTURE_FORMAT.magic)
        first_record = next(read_capture(file, path, Counter()), None) if is_capture else None
        return decode_initial_state(first_record) if first_record else InitialState()


def _list_captures(directory: Path) -> list[Path]:
    return sorted([*directory.glob("[!.]*.capture"), *directory.glob("[!.]*.capture.gz")])


def _read_directory(
    directory: Path, read_file: Callable[[Path], Iterator[Input]], dropped: Counter[str]
) -> Iterator[Input]:
    """Yield the inputs of the recordings below `directory`, in the natural order of their names."""
    recording_count = 0
    for path in sorted(list_visible_files(directory), key=_get_natural_sort_key):
        try:
            if is_backup_file(path):
                raise NotARecordingError
            yield from read_file(path)
            recording_count += 1
        except NotARecordingError:
            dropped["other_files"] += 1
    if not recording_count:
        raise InputError(f"{directory}: holds no recordings; give a log, a table or a capture")


def _get_natural_sort_key(path: Path) -> list[str | float]:
    """Return a key that sorts `dist.2.5m` before `dist.10m`."""
    pieces = re.split(r"(\d+(?:\.\d+)?)", str(path))
    return [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files below `directory`, except hidden ones and those in hidden directories."""
    visible_paths = (
        path
        for path in directory.rglob("*")
        if not any(name.startswith(".") for name in path.relative_to(directory).parts)
    )
    return sorted(path for path in visible_paths if path.is_file())


def is_backup_file(path: Path) -> bool:
    """Return whether `path` is a backup copy or an archive, whose readings would count twice."""
    return bool(_BACKUP_SUFFIX.search(path.name))


def _read_capture_directory(
    directory: Path, intake: InputDecoder, dropped: Counter[str]
) -> Iterator[Input]:
    """Yield the inputs of the captures in `directory`, with anchors offline during downtime."""
    known_anchors, last_arrival = {OTHER_ANCHORS}, math.inf
    for path in _list_captures(directory):
        for index, decoded in enumerate(read_decoded_inputs(path, intake, dropped)):
            now = decoded.record.arrival
            if index == 0 and now - last_arrival > _MIN_DOWNTIME_S:
                yield from (Status(last_arrival, key, False) for key in sorted(known_anchors))
                if decoded.record.data and not decoded.traits.is_forwarded:
                    # Capture format 1 has no connection events.
                    yield from (Status(now, key, None) for key in sorted(known_anchors))
            known_anchors.update(status.anchor for status in decoded.statuses)
            yield from decoded.inputs
            last_arrival = now


def _read_file(
    path: Path,
    site: Site | None,
    dropped: Counter[str],
    identities: IdentityResolver,
    columns: ColumnNames | None,
    anchors: Collection[str] = (),
) -> Iterator[Input]:
    """Return the inputs of the recording at `path`, which is opened on first use."""

    def read_batches() -> Iterator[Iterable[Input]]:
        with open_recording(path) as file:
            head = file.peek()
            if head.startswith(CAPTURE_FORMAT.magic):
                intake = InputDecoder(site, identities, dropped, anchors)
                for record in read_capture(file, path, dropped):
                    yield intake.decode_record(record).inputs
            elif _FRAME_SIGNATURE in head:
                rig = RigStreamDecoder(dropped, site)
                while data := file.read(_DUMP_READ_BYTES):
                    reports = rig.extract_reports(rig.decode_messages(data), None)
                    yield identities.resolve_reports(reports)
            else:
                # Read here, so that `open_recording` translates the errors of a gzip file.
                rows = read_table(file, path, site, dropped, columns)
                yield from batch_reports(identities.resolve_reports(rows))

    return chain.from_iterable(read_batches())  # resumes the generator once per batch


def is_raw_recording(path: Path) -> bool:
    """Return whether `path` is a capture or serial dump, which contains every tag in range."""
    with open_recording(path) as file:
        return file.peek().startswith(CAPTURE_FORMAT.magic) or _FRAME_SIGNATURE in file.peek()


@contextmanager
def open_recording(path: Path) -> Iterator[io.BufferedReader[Any]]:
    reject_special_file(path)
    with io.BufferedReader(io.FileIO(str(path)), _PEEK_BYTES) as file:
        try:
            is_gzip = file.peek().startswith(b"\x1f\x8b")
            yield io.BufferedReader(_BoundedGzipFile(file, path), _PEEK_BYTES) if is_gzip else file
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(f"{path}: the gzip file is damaged ({error}); copy it again") from None


class _BoundedGzipFile(gzip.GzipFile):
    """A gzip reader that raises `InputError` above `MAX_COMPRESSION_RATIO`."""

    def __init__(self, file: io.BufferedReader[Any], path: Path) -> None:
        super().__init__(fileobj=file)
        self._compressed_file, self._path = file, path
        self._decompressed_bytes = -_SIZE_ALLOWANCE_BYTES

    def readinto(self, buffer: Buffer) -> int:
        """`io.BufferedReader` calls this method, and never `read`."""
        # A pipe has no file position, so its compression ratio is not checked.
        if (
            self._compressed_file.seekable()
            and self._decompressed_bytes > MAX_COMPRESSION_RATIO * self._compressed_file.tell()
        ):
            raise InputError(
                f"{self._path}: unpacks to over {MAX_COMPRESSION_RATIO} times its size, "
                "which no recording "
                "does; if it is one, gunzip it first"
            )
        self._decompressed_bytes += (byte_count := super().readinto(buffer))
        return byte_count


def batch_reports[T: Input](reports: Iterable[T]) -> Iterator[list[T]]:
    reports = iter(reports)
    while batch := list(islice(reports, _BATCH_SIZE)):
        yield batch


def normalize_arrivals[T: Input](reports: Iterable[T], path: Path) -> Iterator[T]:
    """Yield `reports` with non-decreasing arrival times, except at clock resets.

    A backward step of up to `CLOCK_RESET_S` is a late report, and a larger one is a reset. Raises
    `InputError` if the resets indicate that the file at `path` is not sorted by time.
    """
    now = run_start = -math.inf
    first_anchor, has_several_anchors, restart_count = "", False, 0
    for report in reports:
        if (arrival := report.arrival) == now:  # the most frequent case
            pass
        elif arrival < now - CLOCK_RESET_S or now == -math.inf:
            restart_count += now != -math.inf and (now == run_start or not has_several_anchors)
            if restart_count > 1:
                raise InputError(f"{path}: its rows are not in order of time; sort them by time")
            now = run_start = arrival
            first_anchor, has_several_anchors = report.anchor, False
        elif arrival > now:
            now = arrival
        else:
            report.arrival = now
        if not has_several_anchors:
            has_several_anchors = report.anchor != first_anchor
        yield report
