"""Earlier versions of a file, stored in its sibling directory `history`."""

import os
import re
from pathlib import Path

from blepos.storage.files import write_atomically

_PRIVATE_MODE = 0o600  # a configuration can contain IRKs


class VersionStore:
    """Numbered versions of the file at `path`. The first and the last `retained_count` are kept.

    Versions are numbered instead of timestamped because a Raspberry Pi's clock can step.
    """

    def __init__(self, path: Path, retained_count: int) -> None:
        self.path, self._retained_count = path, retained_count
        self._directory = path.parent / "history"
        self._name_pattern = re.compile(rf"{re.escape(path.stem)}\.(\d+){re.escape(path.suffix)}")

    def list_versions(self) -> dict[int, Path]:
        """Return the path of each version by version number, oldest first."""
        matches = (
            (self._name_pattern.fullmatch(file.name), file) for file in self._directory.glob("*")
        )
        return dict(sorted((int(match[1]), file) for match, file in matches if match))

    def save_version(self, data: bytes) -> Path:
        """Store `data` as a new version unless it equals the last one, and return its path."""
        versions = self.list_versions()
        last_number = max(versions, default=0)
        if last_number and versions[last_number].read_bytes() == data:
            return versions[last_number]
        self._directory.mkdir(0o700, exist_ok=True)
        version_path = self._directory / f"{self.path.stem}.{last_number + 1:04}{self.path.suffix}"
        write_private_file(version_path, data)
        for expired_path in [*versions.values(), version_path][1 : -self._retained_count]:
            expired_path.unlink()
        return version_path

    def replace_file(self, data: bytes) -> None:
        """Save the file's current content as a version, then replace it with `data`."""
        if self.path.exists():
            self.save_version(self.path.read_bytes())
        write_private_file(self.path, data)


def write_private_file(path: Path, data: bytes) -> None:
    """Atomically write `data` to `path`.

    A new file gets mode 0600. An existing file keeps its mode, and symlinks to it remain valid.
    """
    with write_atomically(path.resolve()) as file:
        os.fchmod(file.fileno(), path.stat().st_mode & 0o777 if path.exists() else _PRIVATE_MODE)
        file.write(data)
