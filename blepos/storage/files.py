"""Atomic writes, file type checks and CSV formula escaping."""

import fcntl
import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from blepos.core.ids import escape_control_characters
from blepos.errors import InputError

MAX_COMPRESSION_RATIO = 250  # real files reach 30, and decompression bombs 1,000

_FORMULA_PREFIX = re.compile(r"[ ']*[=+@-]")


def reject_special_file(path: Path) -> None:
    """Raise `InputError` if `path` is a device, a named pipe or a socket.

    A device may never reach EOF, and opening a named pipe may block forever. An anonymous pipe from
    a shell's `|` or `<(…)` is allowed.
    """
    if path.exists() and not (path.is_file() or path.is_dir()) and path.resolve().exists():
        raise InputError(f"{path}: a device, pipe or socket; give a plain file")


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Set `filename` to `path` on any `OSError` raised in the block.

    A write error otherwise names no file, or only a hidden temporary file.
    """
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        del error.filename2
        raise


class _TemporaryFile(io.FileIO):
    """The file at `temporary_path`, open for writing. Its errors name `path` instead."""

    def __init__(self, temporary_path: Path, path: Path) -> None:
        with attribute_errors_to(path):
            super().__init__(temporary_path, "wb")
        self._path = path

    def write(self, data: Any) -> int:
        with attribute_errors_to(self._path):
            return super().write(data)


@contextmanager
def guard_temporary_files(path: Path) -> Iterator[None]:
    """Delete stale temporary files of `path`, then protect new ones for the rest of the block.

    Writers hold a shared lock on the directory. If an exclusive lock succeeds, no writer is active,
    so every temporary file was left by a killed process.
    """
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}; make it first")
    with sync_directory(path.parent) as directory_fd:
        with suppress(OSError):
            fcntl.flock(directory_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for temporary_path in path.parent.glob(".*.part"):
                if re.fullmatch(rf"\.{re.escape(path.name)}\.\d+\.part", temporary_path.name):
                    shutil.rmtree(
                        temporary_path
                    ) if temporary_path.is_dir() else temporary_path.unlink()
        fcntl.flock(directory_fd, fcntl.LOCK_SH)
        yield


@contextmanager
def sync_directory(path: Path) -> Iterator[int]:
    """Yield a descriptor of the directory `path`, and fsync it when the block succeeds.

    Entries that the block creates or renames then survive a power failure.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
        with attribute_errors_to(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file; give a file's name")
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    with guard_temporary_files(path):
        try:
            with io.BufferedWriter(_TemporaryFile(temporary_path, path)) as file:
                yield file
                file.flush()
                with attribute_errors_to(path):
                    os.fsync(file.fileno())
                    temporary_path.replace(path)
        finally:
            with suppress(OSError):  # on a read-only disk it was never made
                temporary_path.unlink()


@contextmanager
def rewrite_atomically(path: Path) -> Iterator[BinaryIO]:
    """Like `write_atomically`, for a private file that the service must be able to open.

    It gets mode 0600, and under sudo the owner of the file that it replaces, or of its directory.
    """
    owner = (path if path.exists() else path.parent).stat()
    with write_atomically(path) as file:
        os.fchmod(file.fileno(), 0o600)
        if os.geteuid() == 0:
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        yield file


@contextmanager
def write_directory_atomically(path: Path, name_pattern: str) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` only if the block succeeds.

    An existing directory is replaced only if all its files match `name_pattern`.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is a file; give a folder's name")
    if unrelated_path := next(
        (p for p in path.rglob("*") if not (p.is_dir() or p.match(name_pattern))), None
    ):
        raise InputError(
            f"{path}: holds {unrelated_path.name}, which would be lost; choose another name"
        )
    temporary_path, previous_path = (
        path.with_name(f".{path.name}.{os.getpid()}.{suffix}") for suffix in ("part", "old")
    )
    with guard_temporary_files(path), attribute_errors_to(path):
        temporary_path.mkdir()
        try:
            yield temporary_path
            for file in temporary_path.rglob(name_pattern):
                with file.open("rb") as open_file:
                    os.fsync(open_file.fileno())
            if is_replacing := path.exists():
                path.rename(previous_path)
            temporary_path.rename(path)
            if is_replacing:
                shutil.rmtree(previous_path)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def check_overwrite_allowed(path: Path, expected_prefix: bytes, description: str) -> None:
    """Raise `InputError` if the file `path` exists and does not start with `expected_prefix`.

    A command may overwrite its own output format, but never a user's other files.
    """
    if path.is_file():
        with path.open("rb") as file:
            if not expected_prefix.startswith(file.read(len(expected_prefix))):
                raise InputError(f"{path}: exists and is not {description}; choose another name")


def escape_csv_cell(value: object) -> object:
    """Escape a string `value` for CSV, and return any other value unchanged.

    A spreadsheet would evaluate text that starts like a formula, and a carriage return ends a row.
    """
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA_PREFIX.match(value)) + escape_control_characters(value)


def unescape_csv_cell(cell: str) -> str:
    """Strip `cell`, and remove the quote that `escape_csv_cell` puts before a formula."""
    text = cell.strip()
    return text[1:] if text.startswith("'") and _FORMULA_PREFIX.match(text) else text
