"""Snapshots, integrity checks and archived copies of a history database."""

from collections.abc import Collection
from contextlib import closing, suppress
from glob import escape
from itertools import count
from pathlib import Path

from blepos.errors import InputError
from blepos.storage.history.schema import (
    SIDECAR_SUFFIXES,
    CorruptHistoryError,
    open_database,
    translate_errors,
)
from blepos.storage.history.writer import HistoryWriter

PRE_RESTORE_DIRECTORY = "before-restore-{}"  # holds the files that a restore displaced


def delete_tags_from_copies(path: Path, directory: Path, ids: Collection[str]) -> list[Path]:
    """Delete the tags `ids` from the archived copies that `list_archived_copies` returns.

    Returns the copies that are too corrupt to modify, and so may still contain those tags.
    """
    corrupt_copies = []
    for copy_path in list_archived_copies(path, directory):
        try:
            with closing(HistoryWriter(copy_path)) as writer:
                writer.delete_tags(ids)
        except InputError:
            corrupt_copies.append(copy_path)
    return corrupt_copies


def write_snapshot(path: Path, copy_path: Path) -> None:
    """Write a consistent single-file copy of the database at `path` to `copy_path`."""
    with translate_errors(path), closing(open_database(path)) as db:
        copy_path.touch(0o600)
        db.execute("VACUUM INTO ?", [str(copy_path)])


def check_integrity(path: Path) -> None:
    with translate_errors(path), closing(open_database(path)) as db:
        if (result := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise CorruptHistoryError(path, result)


def quarantine_database(path: Path) -> Path:
    """Rename the corrupt database at `path` and its sidecar files, and return the new path."""
    candidates = (path.with_name(f"{path.name}.damaged-{n}") for n in count(1))
    quarantine_path = next(candidate for candidate in candidates if not candidate.exists())
    for suffix in ("", *SIDECAR_SUFFIXES):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{quarantine_path}{suffix}")
    return quarantine_path


def list_archived_copies(path: Path, directory: Path) -> list[Path]:
    """Return the quarantined and pre-restore copies of the database at `path`.

    `directory` is the configuration directory.
    """
    name, restore_pattern = escape(path.name), PRE_RESTORE_DIRECTORY.format("*")
    return [
        *path.parent.glob(f"{name}.damaged-*[0-9]"),
        *directory.glob(f"{restore_pattern}/**/{name}"),
        *directory.glob(f"{restore_pattern}/**/{name}.damaged-*[0-9]"),
    ]


def delete_database(path: Path) -> None:
    """Delete the database at `path` and its sidecar files."""
    for suffix in ("", *SIDECAR_SUFFIXES):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
