"""Lock files that show which process uses an installation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SERVICE_LOCK_NAME = ".{}.running"  # formatted with the name of the configuration file


def is_locked(lock_path: Path) -> bool:
    """Return whether a process holds an exclusive lock on `lock_path`."""
    try:
        with lock_path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def hold_lock(lock_path: Path) -> Iterator[None]:
    """Lock `lock_path` exclusively, or raise BlockingIOError. The file is removed afterwards."""
    with os.fdopen(os.open(lock_path, os.O_CREAT | os.O_RDONLY, 0o600), "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # This raises only for another holder. Otherwise `is_locked` is probing: wait for it.
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


@contextmanager
def hold_service_lock(config_path: Path | None) -> Iterator[None]:
    """Mark the service of `config_path` as running, unless its directory is read-only."""
    with ExitStack() as stack:
        if config_path:
            with suppress(OSError):
                stack.enter_context(hold_lock(_get_service_lock_path(config_path)))
        yield


def is_service_running(config_path: Path) -> bool:
    """Return whether a service is running with the configuration file `config_path`."""
    return is_locked(_get_service_lock_path(config_path))


def is_directory_in_use(directory: Path) -> bool:
    """Return whether a service is running with any configuration file in `directory`."""
    return any(map(is_locked, directory.glob(_SERVICE_LOCK_NAME.format("*"))))


def _get_service_lock_path(config_path: Path) -> Path:
    return config_path.with_name(_SERVICE_LOCK_NAME.format(config_path.name))
