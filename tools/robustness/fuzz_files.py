"""Fuzz targets that produce no positions: typed, imported, edited and restored input."""

import io
import tomllib
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from blepos.api import History
from blepos.storage.backup.restore import stage_backup
from blepos.storage.companion import convert_companion_config
from blepos.storage.edits.toml_editor import TomlEditor, parse_toml
from blepos.storage.history.times import parse_time
from blepos.storage.sample.schema import SAMPLE_FORMAT, read_sample
from blepos.storage.tables.header import ColumnNames

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests/formats"
TEMPORARY_DIRECTORY = TemporaryDirectory()
INPUT_PATH = Path(TEMPORARY_DIRECTORY.name, "input")
COMPANION_SEED = b"""
mqtt: {host: broker.lan, port: 1883, username: me, password: secret}
away_timeout: 120
floors:
  - id: ground
    name: Ground
    bounds: [[0, 0, 0], [8, 6, 2.5]]
    rooms: [{name: Hall, points: [[0, 0], [4, 0], [4, 6], [0, 6]]}]
nodes: [{name: Hall, point: [1, 1, 2], floors: [ground], enabled: true}]
devices: [{id: "tile:c1aabbccdd01", name: Keys}, {name: "*"}]
"""
ARGUMENT_SEEDS = [
    b"yesterday 14:00",
    b"2 hours ago",
    b"2026-10-25T02:30+02:00",
    b"last monday",
    b"17e8",
]
ARGUMENT_SEEDS += [b"time,anchor,,rssi", b"sensor=anchor,azimuth="]


def fuzz_companion_config(data: bytes) -> None:
    convert_companion_config(data, "config.yaml")


def fuzz_arguments(data: bytes) -> None:
    with suppress(ValueError):
        ColumnNames.parse(data.decode(errors="replace"))
    parse_time(data.decode(errors="replace"), 1.8e9)


def fuzz_toml_edits(data: bytes) -> None:
    """Check that editing valid TOML produces valid TOML that matches the editor's data."""
    try:
        parse_toml(text := data.decode())
    except UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError:
        return
    editor = TomlEditor(text)
    if isinstance(editor.data.get("anchors", {}), dict):
        editor.set_value(("anchors", "a new one"), {"x": 1.0, "y": 2.0})
        editor.remove_key(("anchors", next(iter(editor.data["anchors"]))))
    assert "nan" in text or parse_toml(editor.text) == editor.data


def fuzz_backups(data: bytes) -> None:
    """Restore `data` as a whole archive, or as an entry name and content added to a valid one."""
    file = io.BytesIO(data)
    if not data.startswith(b"PK"):
        name, _, content = data.partition(b"\0")
        with zipfile.ZipFile(FORMATS / "backup-1.zip") as valid_archive:
            files = {entry: valid_archive.read(entry) for entry in valid_archive.namelist()}
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for entry, entry_content in (
                files | {name.decode(errors="replace") or "x": content}
            ).items():
                archive.writestr(entry, entry_content)
    with TemporaryDirectory(dir=TEMPORARY_DIRECTORY.name) as parent_directory:
        (site_directory := Path(parent_directory, "site")).mkdir()
        with stage_backup(file, "backup.zip", site_directory / "blepos.toml"):
            assert list(Path(parent_directory).iterdir()) == [site_directory]


def generate_backup_seeds() -> Iterator[bytes]:
    yield (FORMATS / "backup-1.zip").read_bytes()
    with zipfile.ZipFile(FORMATS / "backup-1.zip") as valid_archive:
        yield from (
            name.encode() + b"\0" + valid_archive.read(name)[:4000]
            for name in valid_archive.namelist()
        )


def fuzz_histories(data: bytes) -> None:
    """Query a valid history patched by `data`: two bytes of offset and one of value per edit."""
    content = bytearray((FORMATS / "history-1.db").read_bytes())
    for offset in range(0, len(data) - 2, 3):
        content[int.from_bytes(data[offset : offset + 2]) % len(content)] = data[offset + 2]
    INPUT_PATH.write_bytes(content)
    history = History(INPUT_PATH)
    for rows in (history.visits(), history.dwell(), history.track(), history.at(1.8e9)):
        list(rows)


def fuzz_samples(data: bytes) -> None:
    INPUT_PATH.write_bytes(SAMPLE_FORMAT.header + zlib.crc32(data).to_bytes(4, "little") + data)
    read_sample(INPUT_PATH)


def generate_sample_seeds() -> Iterator[bytes]:
    yield (FORMATS / "learning-1.sample").read_bytes()[len(SAMPLE_FORMAT.header) + 4 :]


TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], Iterator[bytes]]]] = {
    "companion": (fuzz_companion_config, lambda: iter([COMPANION_SEED])),
    "typed": (fuzz_arguments, lambda: iter(ARGUMENT_SEEDS)),
    "edits": (fuzz_toml_edits, lambda: iter([(ROOT / "models/demo/site.toml").read_bytes()])),
    "backups": (fuzz_backups, generate_backup_seeds),
    "histories": (fuzz_histories, lambda: iter([b"\x1f\xf0\x00", b"\x2f\xe0\x07\x3f\xf8\x01"])),
    "samples": (fuzz_samples, generate_sample_seeds),
}
