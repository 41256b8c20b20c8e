"""Tests of model files, capture files and atomic writes."""

import io
import math
import os
import pickle
import zlib
from collections import Counter

import msgspec
import pytest

from blepos.errors import InputError
from blepos.receivers.inputs import Record
from blepos.storage import model_file
from blepos.storage.capture import CaptureWriter, RotatingCaptureWriter, read_capture
from blepos.storage.files import write_atomically
from blepos.storage.formats import MODEL_FORMAT
from blepos.storage.model_file import read_model, write_model
from tests.support import DEMO_MODEL, ROOT

RECORDS = [Record(1.5 + number, 0, bytes([number + 1]) * 20, number % 2) for number in range(5)]


def read_records(path, dropped):
    with path.open("rb") as file:
        return list(read_capture(file, path, dropped))


@pytest.fixture
def capture(tmp_path):
    writer = CaptureWriter(tmp_path / "a.capture")
    for record in RECORDS:
        writer.write(record)
    writer.close()
    return tmp_path / "a.capture"


def test_model_file_round_trips(demo_model, tmp_path):
    with write_atomically(tmp_path / "copy") as file:
        write_model(demo_model, file)
    copy = read_model(tmp_path / "copy")
    assert pickle.dumps(copy.forest) == pickle.dumps(demo_model.forest)
    assert repr(copy) == repr(demo_model)


def test_model_with_any_flipped_bit_is_rejected(tmp_path):
    write_model(read_model(ROOT / "tests/formats/zones-1.model"), written := io.BytesIO())
    with (tmp_path / "bad.model").open("wb", buffering=0) as file:
        for bit in range(8 * written.tell()):
            flipped = bytearray(written.getvalue())
            flipped[bit // 8] ^= 1 << bit % 8
            if flipped.startswith((b"blepos model 1\n", b"blepos model 2\n")):
                continue  # another valid version number, before an intact model
            os.pwrite(file.fileno(), flipped, 0)
            with pytest.raises(InputError, match=r"bad\.model"):
                read_model(tmp_path / "bad.model")


def edit_model_array(content, section, key, edit):
    """Return the model file `content` with `edit` applied to the array at `section` and `key`."""
    model = msgspec.msgpack.decode(zlib.decompress(content[len(MODEL_FORMAT.header) :]))
    model[section][key] = edit(*model[section][key])
    return MODEL_FORMAT.header + zlib.compress(msgspec.msgpack.encode(model))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: b"", "not a blepos model"),
        (lambda content: pickle.dumps(print), "not a blepos model"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:], "damaged"),
        (lambda content: b"blepos model 9" + content[14:], "newer version"),
        (lambda content: MODEL_FORMAT.header + zlib.compress(bytes(10**7 + 1)), "over 10 MB"),
        (
            lambda w: edit_model_array(
                w, "forest", "children", lambda t, s, d: (t, s, bytes(len(d)))
            ),
            "has a cycle",
        ),
        (
            lambda w: edit_model_array(
                w, "radio", "level_error_db", lambda t, s, d: (t, [1], d[:8])
            ),
            "damaged",
        ),
        (lambda w: edit_model_array(w, "forest", "roots", lambda t, s, d: ("|O", s, d)), "damaged"),
        (lambda w: MODEL_FORMAT.header + zlib.compress(bytes(10**7 - 1)), "250 times"),
        (
            lambda w: edit_model_array(
                w, "forest", "feature", lambda t, s, d: (t, s, d[:-2] + b"zz")
            ),
            "feature is out of range",
        ),
        (
            lambda w: edit_model_array(
                w, "patches", "prior", lambda t, s, d: (t, s, bytes(len(d)))
            ),
            "prior is out of range",
        ),
        (
            lambda w: edit_model_array(
                w, "forest", "roots", lambda t, s, d: (t, [s[0] * 999], d * 999)
            ),
            "trees is over the limit",
        ),
    ],
)
def test_corrupt_model_is_rejected_with_file_name_and_cause(tmp_path, monkeypatch, corrupt, cause):
    monkeypatch.setattr(model_file, "MAX_DECOMPRESSED_BYTES", 10**7)
    (tmp_path / "bad.model").write_bytes(corrupt(DEMO_MODEL.read_bytes()))
    with pytest.raises(InputError, match=f"bad.model.*{cause}"):
        read_model(tmp_path / "bad.model")


def test_failed_atomic_write_keeps_original_and_removes_temporary_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("padding", [0, 4096])
def test_truncated_capture_yields_all_complete_records(capture, padding):
    content = capture.read_bytes()
    record_bytes = (len(content) - content.index(b"\n") - 1) // len(RECORDS)
    for truncated_bytes in range(1, 2 * record_bytes):
        capture.write_bytes(content[:-truncated_bytes] + bytes(padding))
        assert (
            read_records(capture, dropped := Counter())
            == RECORDS[: -truncated_bytes // record_bytes]
        )
        assert dropped["cut_ending"] == bool(padding or truncated_bytes % record_bytes)


def test_corruption_inside_capture_raises_input_error(capture):
    capture.write_bytes(capture.read_bytes().replace(b"\2\2\2", b"\2\0\2", 1))
    with pytest.raises(InputError, match="damaged at byte"):
        read_records(capture, Counter())


def test_capture_with_nan_time_is_rejected(tmp_path):
    (writer := CaptureWriter(tmp_path / "a")).write(Record(math.nan, 0, b""))
    writer.close()
    with pytest.raises(InputError, match="byte 17 is no time"):
        read_records(tmp_path / "a", Counter())


def test_capture_writer_rejects_existing_file(capture):
    with pytest.raises(InputError, match="exists already"):
        CaptureWriter(capture)
    assert read_records(capture, Counter()) == RECORDS


def test_rotation_retains_newest_captures_and_unrelated_files(capture):
    captures = RotatingCaptureWriter(capture.parent, max_file_bytes=1000, max_files=3)
    written = [Record(1000.0 - number, 0, b"x" * 100) for number in range(100)]
    for record in written:
        captures.write(record)
    captures.close()
    files = sorted(capture.parent.glob("0*"))
    retained_records = [record for file in files for record in read_records(file, Counter())]
    assert 2000 < sum(file.stat().st_size for file in files) <= 3000
    assert retained_records == written[-len(retained_records) :]
    assert capture.exists()
