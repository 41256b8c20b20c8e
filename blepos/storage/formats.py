"""The header line of blepos's own file formats, which gives the file type and version."""

from pathlib import Path
from typing import BinaryIO, NamedTuple

from blepos.errors import InputError


class FileFormat(NamedTuple):
    """A file type, and the newest format version that this release reads and writes."""

    kind: str
    version: int

    @property
    def magic(self) -> bytes:
        return f"blepos {self.kind} ".encode()

    @property
    def header(self) -> bytes:
        return b"%s%d\n" % (self.magic, self.version)

    def read_header(self, file: BinaryIO, path: Path) -> bool:
        """Read the first line of `file`, and return whether it is a header of this file type.

        Raises `InputError`, naming `path`, if the file has a newer format version.
        """
        line = file.readline(64)
        version = line.removeprefix(self.magic).strip()
        if line.startswith(self.magic) and version.isdigit() and int(version) > self.version:
            raise InputError(
                f"{path}: a {self.kind} of format {int(version)}, from a newer version of blepos; "
                f"this one reads up to format {self.version}, so upgrade it"
            )
        return line in (self._replace(version=v + 1).header for v in range(self.version))


MODEL_FORMAT = FileFormat("model", 3)
CAPTURE_FORMAT = FileFormat("capture", 3)

CALIBRATION_NAME_PATTERN = "calibration*.json"  # a worker substitutes its shard index for *
