"""Capture files: raw input with arrival times. Each read is one checksummed record."""

import io
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from blepos.errors import InputError
from blepos.receivers.captured import remove_tags_from_record
from blepos.receivers.inputs import RIG_CODE, Record
from blepos.receivers.registry import RECEIVER_TYPES_BY_CODE
from blepos.storage.files import rewrite_atomically
from blepos.storage.formats import CAPTURE_FORMAT
from blepos.storage.tables.cells import MAX_TIME_S

MAX_RECORD_BYTES = 1 << 20

_CHECKSUM = struct.Struct("<I")
_RECORD_HEADER = struct.Struct("<dHI")  # arrival, source, length
_PREFIX_BYTES = _CHECKSUM.size + _RECORD_HEADER.size
# A source below this value is a port index, and one above it is a receiver type code. A record with
# this source holds another source and whether that connected or disconnected.
_CONNECTION_SOURCE = 0xFF00
_CONNECTION_EVENT = struct.Struct("<H?")


class CaptureWriter:
    """Appends records to a new capture file. Unbuffered, so a killed process loses no data."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("xb", buffering=0)
        except FileExistsError:
            raise InputError(f"{path}: exists already; choose another name, or remove it") from None
        self.size = 0
        try:
            self._append_bytes(CAPTURE_FORMAT.header)
        except OSError:
            self._file.close()
            path.unlink()
            raise

    def write(self, record: Record) -> None:
        self._append_bytes(_encode_record(record))

    def _append_bytes(self, data: bytes) -> None:
        """Append all of `data`, or none of it if the write fails.

        A partial record would corrupt the records written once the disk has free space again.
        """
        try:
            written_bytes = self._file.write(data)
            while written_bytes < len(data):
                written_bytes += self._file.write(data[written_bytes:])
        except OSError:
            self._file.truncate(self._file.seek(self.size))
            raise
        self.size += written_bytes

    def close(self) -> None:
        self._file.close()


class RotatingCaptureWriter:
    """Writes capture files of up to `max_file_bytes` in `directory`, deleting the oldest.

    Their total size is limited to `max_file_bytes` × `max_files`.
    """

    def __init__(
        self, directory: Path, max_file_bytes: int = 16_000_000, max_files: int = 16
    ) -> None:
        self._directory, self._max_file_bytes, self._max_files = (
            directory,
            max_file_bytes,
            max_files,
        )
        self._writer: CaptureWriter | None = None

    def write(self, record: Record, make_first_record: Callable[[], Record] | None = None) -> None:
        """Append `record`, starting a new file if the current one is full.

        `make_first_record` returns the first record of a new file, which makes the file
        self-contained.
        """
        if (
            not self._writer
            or self._writer.size + _PREFIX_BYTES + len(record.data) > self._max_file_bytes
        ):
            self.close()
            self._writer = CaptureWriter(self._rotate_files(record.arrival))
            if make_first_record:
                self._writer.write(make_first_record())
        self._writer.write(record)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _rotate_files(self, now: float) -> Path:
        """Delete the oldest captures that exceed the size limit, and return the next file's
        path.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        # Use sequence numbers, because a Raspberry Pi's clock can be wrong by years at boot.
        existing_paths = list_rotated_captures(self._directory)
        sequence_number = int(existing_paths[-1].name[:8]) + 1 if existing_paths else 1
        # Limit the total size, not the count, or a few restarts would evict days of data.
        remaining_bytes = self._max_file_bytes * (self._max_files - 1)
        for path in reversed(existing_paths):
            if (
                remaining_bytes := remaining_bytes
                - max(path.stat().st_size, self._max_file_bytes // 100)
            ) < 0:
                path.unlink()
        start_time = datetime.fromtimestamp(now, UTC)
        return self._directory / f"{sequence_number:08}-{start_time:%Y%m%dT%H%M%S}Z.capture"


def list_rotated_captures(directory: Path) -> list[Path]:
    """Return the files that a `RotatingCaptureWriter` has written in `directory`, oldest first."""
    return sorted(directory.glob("[0-9]" * 8 + "-*Z.capture"))


def delete_tags_from_capture(path: Path, ids: Collection[str]) -> None:
    """Rewrite the service's closed capture at `path` without the tags `ids`, if it holds any."""
    data = path.read_bytes()
    if any(id.encode() in data for id in ids):
        with rewrite_atomically(path) as file:
            file.write(data[: len(CAPTURE_FORMAT.header)])
            for record in read_capture(io.BytesIO(data), path, Counter()):
                with suppress(ValueError):  # replay skips an undecodable record too
                    if remainder := remove_tags_from_record(record, ids):
                        file.write(_encode_record(remainder))


def _encode_record(record: Record) -> bytes:
    source, data = record.port if record.kind == RIG_CODE else record.kind, record.data
    if record.connected is not None:
        source, data = _CONNECTION_SOURCE, _CONNECTION_EVENT.pack(source, record.connected)
    body = _RECORD_HEADER.pack(record.arrival, source, len(data)) + data
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def read_capture(file: BinaryIO, path: Path, dropped: Counter[str]) -> Iterator[Record]:
    """Yield the records in `file`, counting skipped ones in `dropped`.

    A truncated last record is skipped. Other corruption raises `InputError`, which names `path`.
    """
    if not CAPTURE_FORMAT.read_header(file, path):
        raise InputError(f"{path}: the capture's first line is damaged; copy it again")
    offset = len(CAPTURE_FORMAT.header)
    while prefix := file.read(_PREFIX_BYTES):
        header = prefix[_CHECKSUM.size :].ljust(_RECORD_HEADER.size, b"\0")
        arrival, source, length = _RECORD_HEADER.unpack(header)
        data = file.read(length) if length <= MAX_RECORD_BYTES else b""
        if prefix[: _CHECKSUM.size] != _CHECKSUM.pack(zlib.crc32(header + data)):
            # After a power failure, a file is truncated or ends in zero bytes.
            if file.read(MAX_RECORD_BYTES).strip(b"\0"):
                raise InputError(f"{path}: the capture is damaged at byte {offset}; copy it again")
            dropped["cut_ending"] += 1
            return
        if not abs(arrival) < MAX_TIME_S:
            raise InputError(
                f"{path}: the capture's time at byte {offset} is no time; record again"
            )
        offset += len(prefix) + length
        record = Record(arrival, source, data)
        if source == _CONNECTION_SOURCE and length == _CONNECTION_EVENT.size:
            (record.kind, record.connected), record.data = _CONNECTION_EVENT.unpack(data), b""
        if record.kind < _CONNECTION_SOURCE:
            record.kind, record.port = RIG_CODE, record.kind
        if record.kind in RECEIVER_TYPES_BY_CODE:
            yield record
        else:
            dropped["foreign_message"] += 1
