"""The backup format: the files of the configuration directory, and a manifest that lists them."""

from pathlib import Path

from msgspec import Struct

from blepos.storage.config import HistoryConfig
from blepos.storage.default_paths import MODEL_NAME, SITE_NAME, SURVEY_NAME
from blepos.storage.formats import CALIBRATION_NAME_PATTERN
from blepos.storage.history.settings import SETTINGS_NAME
from blepos.storage.sample.schema import SAMPLE_NAME

FORMAT_VERSION = 1
MANIFEST_NAME = "blepos-backup.json"
HISTORY_NAME = HistoryConfig().file
VERSIONS_DIRECTORY_NAME = "history"

# Files that blepos creates in the configuration directory, even if the configuration omits them.
_MANAGED_FILE_PATTERNS = (
    *(SITE_NAME, MODEL_NAME, SURVEY_NAME, VERSIONS_DIRECTORY_NAME, "plan-*.[pj][np]g"),
    *(SAMPLE_NAME, CALIBRATION_NAME_PATTERN, SETTINGS_NAME, "scanners.json"),
)


class Manifest(Struct):
    """The JSON index of a backup: format version, creation time and member names."""

    format: int
    time: float = 0.0
    files: list[str] = []
    history: str | None = None  # the member of `files` that is the history database


def list_managed_paths(directory: Path) -> list[Path]:
    """Return the files and subdirectories of `directory` that blepos creates."""
    return [path for pattern in _MANAGED_FILE_PATTERNS for path in sorted(directory.glob(pattern))]
