"""Keeps the history consistent in a backup that the Supervisor makes while the service runs.

The Supervisor copies files one by one, so its copy of a live database may be corrupt. A snapshot is
therefore written before the backup, and replaces the database after a restore. The database itself
is not excluded from backups, because a stopped add-on's hooks do not run.

A marker file, which `backup_exclude` in config.yaml omits, identifies a snapshot that was not
restored but left by an interrupted backup.
"""

import shutil
from pathlib import Path

import structlog

from blepos.errors import InputError
from blepos.storage.history.maintenance import write_snapshot
from blepos.storage.history.schema import SIDECAR_SUFFIXES

SNAPSHOT_NAME, MARKER_NAME = ".history-snapshot", ".backup-in-progress"

log = structlog.get_logger()


def begin_backup(directory: Path, history_path: Path) -> None:
    """Write a snapshot of the database at `history_path`, if there is one, into `directory`."""
    end_backup(directory)
    if not history_path.exists():
        return
    (directory / MARKER_NAME).touch()
    try:
        write_snapshot(history_path, directory / SNAPSHOT_NAME)
    except InputError as error:  # an invalid history must not prevent the backup of other files
        end_backup(directory)
        log.warning("the history is backed up without a snapshot", cause=str(error))
    except BaseException:
        end_backup(directory)
        raise


def end_backup(directory: Path) -> None:
    """Delete the snapshot in `directory`."""
    for name in (SNAPSHOT_NAME, MARKER_NAME):
        (directory / name).unlink(missing_ok=True)


def install_restored_snapshot(directory: Path, history_path: Path) -> None:
    """Replace the database at `history_path` with the snapshot in `directory`, if restored."""
    if (directory / SNAPSHOT_NAME).exists() and not (directory / MARKER_NAME).exists():
        for suffix in SIDECAR_SUFFIXES:
            Path(f"{history_path}{suffix}").unlink(missing_ok=True)
        shutil.move(directory / SNAPSHOT_NAME, history_path)
    end_backup(directory)
