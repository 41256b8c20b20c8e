"""The learning sample file: a header line with the format version, a CRC-32, and MessagePack."""

import fcntl
import math
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from blepos.core.records import MAX_ANTENNAS, MAX_VALID_RSSI_DBM, MotionEvent
from blepos.core.site import Anchor
from blepos.errors import InputError
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.files import write_atomically
from blepos.storage.formats import FileFormat
from blepos.storage.sample.segment import SEGMENT_DURATION_S, Segment
from firmware_protocol import NOT_HEARD_DBM

SAMPLE_FORMAT = FileFormat("sample", 2)
SAMPLE_NAME = "learning.sample"  # in the configuration directory
MAX_SAMPLE_BYTES = 50_000_000

LinkRssi = dict[str, dict[str, float]]  # anchor-to-anchor RSSI, by transmitter and then receiver


class StoredSample(
    msgspec.Struct,
    rename={
        "segments": "stretches",
        "last_training_time": "trained",
        "deletion_times": "forgotten",
        "relocation_times": "restated",
    },
):
    """The contents of the learning sample file."""

    segments: list[Segment] = []
    changes: list[AnchorChange] = []  # oldest first
    anchors: dict[str, Anchor] = {}  # by key: the anchors as last read from the site
    relocation_times: dict[str, float] = {}  # by key: when the site file last moved the anchor
    links_dbm: LinkRssi = {}
    last_training_time: float = 0.0  # when the service last trained on this sample
    deletion_times: dict[str, float] = {}  # by tag id, to filter the service's unwritten segments
    # Since format 2:
    motion: list[MotionEvent] = []  # those near the segments, in time order
    confirmed_time: float | None = None  # of the RetentionClock


class CorruptSampleError(InputError):
    """The sample file fails its checksum or validation."""


def is_sample_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SAMPLE_FORMAT.read_header(file, path)


def read_sample(path: Path) -> StoredSample:
    """Read and validate the sample at `path`. Raises `CorruptSampleError` if it is invalid."""
    with path.open("rb") as file:
        has_valid_header, checksum = (
            SAMPLE_FORMAT.read_header(file, path),
            int.from_bytes(file.read(4), "little"),
        )
        payload = file.read(min(path.stat().st_size, MAX_SAMPLE_BYTES))
    try:
        if not has_valid_header or zlib.crc32(payload) != checksum:
            raise ValueError("its checksum is wrong")
        sample = msgspec.msgpack.decode(payload, type=StoredSample)
        if not all(map(_is_valid_segment, sample.segments)):
            raise ValueError("a segment is invalid")
        times = [sample.confirmed_time or 0, *(event.time for event in sample.motion)]
        if not all(map(math.isfinite, times)):
            raise ValueError("a time is invalid")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptSampleError(f"{path}: the sample is damaged ({error}); remove it") from None
    return sample


def write_sample(path: Path, sample: StoredSample) -> None:
    """Atomically write `sample` to `path` with mode 0600, since it is location data."""
    payload = msgspec.msgpack.encode(sample)
    owner = (path if path.exists() else path.parent).stat()
    with write_atomically(path) as file:
        os.fchmod(file.fileno(), 0o600)
        if os.geteuid() == 0:  # under sudo, keep the file accessible to the service
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(SAMPLE_FORMAT.header + zlib.crc32(payload).to_bytes(4, "little"))
        file.write(payload)


@contextmanager
def edit_sample(path: Path) -> Iterator[StoredSample]:
    """Yield the sample at `path` under an exclusive lock, and write it back afterwards.

    A write replaces the locked file, so locking is retried if `path` was replaced during the wait.
    """
    while True:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield (sample := read_sample(path) if path.stat().st_size else StoredSample())
                return write_sample(path, sample)


def delete_tag_from_sample(config_directory: Path, tag_id: str) -> None:
    """Delete `tag_id` from the sample in `config_directory`, and from a running service's copy."""
    if (path := config_directory / SAMPLE_NAME).exists():
        with edit_sample(path) as sample:
            sample.segments = [segment for segment in sample.segments if segment.tag != tag_id]
            sample.deletion_times[tag_id] = time.time()


def _is_valid_segment(segment: Segment) -> bool:
    readings = segment.readings
    after_s, dbm = readings["after_s"], readings["dbm"]
    return bool(
        segment.reading_count
        and all(map(math.isfinite, [segment.start, *segment.offsets_db.values()]))
        and all(0 <= seconds < math.inf for seconds in segment.mean_over_s)
        and readings["anchor"].max() < len(segment.anchors) == len(segment.mean_over_s)
        and readings["antenna"].max() < MAX_ANTENNAS
        and ((dbm > NOT_HEARD_DBM - 1) & (dbm <= MAX_VALID_RSSI_DBM)).all()
        and (np.diff(after_s, prepend=0, append=3 * SEGMENT_DURATION_S) >= 0).all()
    )
