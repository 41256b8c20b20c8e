"""The history's file and limits, which still apply while `[history]` is switched off."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from blepos.errors import InputError
from blepos.storage.config import Config, HistoryConfig
from blepos.storage.toml import read_text
lazy from blepos.storage.edits.toml_editor import TomlEditor
lazy from blepos.storage.edits.versions import write_private_file

SETTINGS_NAME = "history.json"  # the last `[history]` in use, unless it had only defaults


def resolve_history_settings(config: Config, config_path: Path) -> HistoryConfig:
    """Return `config.history`, or else the settings with which the history was last recorded."""
    if config.history:
        return config.history
    candidates = [
        replace(settings, file=str(config_path.parent / settings.file))
        for settings in [*_iter_previous_settings(config_path), HistoryConfig()]
    ]
    return next((c for c in candidates if Path(c.file).is_file()), candidates[-1])


def store_history_settings(settings: HistoryConfig, directory: Path) -> None:
    """Store `settings` in the configuration `directory`, for `resolve_history_settings`."""
    path, file = directory / SETTINGS_NAME, Path(settings.file).absolute()
    with suppress(ValueError):
        file = file.relative_to(directory.absolute())
    data = msgspec.json.encode(settings := replace(settings, file=str(file)))
    if settings == HistoryConfig():
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != data:
        write_private_file(path, data)


def get_purge_interval_s(settings: HistoryConfig) -> float:
    """Return the interval between deletions of expired data: an hour per day kept, up to one."""
    return min(settings.keep_days, 1) * 3600


def _iter_previous_settings(config_path: Path) -> Iterator[HistoryConfig]:
    """Yield the stored settings, then those of a table that the web UI has commented out."""
    with suppress(OSError, ValueError):
        data = (config_path.parent / SETTINGS_NAME).read_bytes()
        yield msgspec.json.decode(data, type=HistoryConfig)
    with suppress(OSError, ValueError, InputError):
        if "#off" in (text := read_text(config_path)):
            (editor := TomlEditor(text)).set_table_enabled("history", True)
            yield msgspec.convert(editor.get("history"), HistoryConfig)
