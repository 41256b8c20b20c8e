"""Creates a backup. The service may be running at the time."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
from msgspec.structs import replace

from blepos.errors import InputError
from blepos.storage.backup.manifest import (
    FORMAT_VERSION,
    HISTORY_NAME,
    MANIFEST_NAME,
    VERSIONS_DIRECTORY_NAME,
    Manifest,
    list_managed_paths,
)
from blepos.storage.config import Config, HistoryConfig
from blepos.storage.default_paths import (
    CONFIG_NAME,
    MODEL_NAME,
    PASSWORD_NAME,
    QUESTION_HISTORY_NAME,
    SITE_NAME,
    TOKEN_NAME,
)
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.files import guard_temporary_files
from blepos.storage.history import maintenance
from blepos.storage.history.schema import SIDECAR_SUFFIXES, CorruptHistoryError
from blepos.storage.history.settings import SETTINGS_NAME, resolve_history_settings
from blepos.storage.irk_removal import build_removal_predicate, redact_irks
from blepos.storage.model_file import read_model
from blepos.storage.saved_state import STATE_NAME_PATTERN
from blepos.storage.site import read_site
from blepos.storage.toml import read_text

_MAX_ATTEMPTS = 5
_EXTERNAL_DIRECTORY = "outside"  # holds files from outside the configuration directory
# By config key.
_DEFAULT_FILE_NAMES = {"site": SITE_NAME, "model": MODEL_NAME, "file": HISTORY_NAME}
_HISTORY_SIDECAR_SUFFIXES = *SIDECAR_SUFFIXES, ".lock", ".damaged-"
_BACKUP_SUFFIXES = ".zip", ".backup"
# Runtime state that blepos uses, but that would be stale in a restored backup.
_TRANSIENT_FILE_PATTERNS = STATE_NAME_PATTERN, QUESTION_HISTORY_NAME
_URL_CREDENTIALS = re.compile(r"(\w+://)([^:]*):.*@")
_MAX_LISTED_FILES = 10


def write_backup(
    file: BinaryIO,
    config_path: Path,
    load_config: Callable[[], Config],
    output_path: Path,
    *,
    include_secrets: bool,
    include_unused: bool = False,
) -> list[str]:
    """Write a ZIP backup to `file`, and return messages that list the excluded files.

    `include_secrets` adds the password, key and token files that are in the configuration
    directory, and `include_unused` adds files that blepos does not use. `output_path` is the final
    path of `file`. The backup restarts if the files change while it is being written.
    """
    for _ in range(_MAX_ATTEMPTS):
        contents = _BackupContents(config_path, load_config(), include_secrets, include_unused)
        file.truncate(file.seek(0))
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            try:
                for name, source in contents.files.items():
                    _add_member(archive, name, source)
            except FileNotFoundError:
                continue
            if (
                contents.fingerprint
                != _BackupContents(
                    config_path, load_config(), include_secrets, include_unused
                ).fingerprint
            ):
                continue
            notes = contents.describe_exclusions()
            if history_name := contents.history_name:
                try:
                    _add_history(archive, history_name, contents.history_path, output_path)
                except CorruptHistoryError:
                    _add_member(archive, name := f"{history_name}.damaged-1", contents.history_path)
                    history_name, notes = (
                        None,
                        [*notes, f"The history is damaged; saved as {name}."],
                    )
                except InputError as error:
                    history_name, notes = None, [*notes, f"The history is left out: {error}"]
            manifest = Manifest(
                FORMAT_VERSION, round(time.time()), archive.namelist(), history_name
            )
            _add_member(archive, MANIFEST_NAME, msgspec.json.encode(manifest))
            return notes
    raise InputError(f"{config_path.parent}: its files keep changing; try again in a moment")


def _add_history(archive: ZipFile, name: str, path: Path, output_path: Path) -> None:
    """Add a snapshot of the history database at `path` to `archive` as `name`.

    The snapshot is named like a temporary file of `output_path`, so that the next backup deletes
    one left by a killed process.
    """
    snapshot_path = output_path.with_name(f".{output_path.name}.0{os.getpid()}.part")
    with guard_temporary_files(output_path):
        try:
            maintenance.write_snapshot(path, snapshot_path)
            _add_member(archive, name, snapshot_path)
        finally:
            snapshot_path.unlink(missing_ok=True)


def _add_member(archive: ZipFile, name: str, source: Path | bytes) -> None:
    if isinstance(source, bytes):
        archive.writestr(name, source)
    else:
        archive.write(source, name)
    archive.getinfo(name).external_attr = 0o100600 << 16  # mode 0600, even with another unzip tool


class _BackupContents:
    """The files to back up, by archive member name.

    A file outside the configuration directory is included, and references to it are rewritten.
    """

    def __init__(
        self, config_path: Path, config: Config, include_secrets: bool, include_unused: bool
    ) -> None:
        self.files: dict[str, Path | bytes] = {}
        self._directory = directory = config_path.parent
        self._config_path, self._config = config_path, config
        self._version_prefix = f"{VERSIONS_DIRECTORY_NAME}/{config_path.stem}."
        history_settings = resolve_history_settings(config, config_path)
        self.history_path = Path(history_settings.file)
        text = read_text(config_path) if config_path.exists() else ""
        editor, mqtt = TomlEditor(text), config.mqtt

        token_file = config.web.token_file if config.web else None
        read_token_file = config.web.read_token_file if config.web else None
        secret_files = [mqtt.password_file, mqtt.key_file, token_file, read_token_file]
        self._excluded_secrets = [
            Path(p)
            for p in secret_files
            if p and not (include_secrets and self._get_relative_name(Path(p)))
        ]
        if include_secrets and not token_file:
            self._add_path(directory / TOKEN_NAME, TOKEN_NAME)
        for key_path, path in [
            (["model"], config.model),
            (["site"], config.site),
            (["mqtt", "ca_file"], mqtt.ca_file),
            (["mqtt", "cert_file"], mqtt.cert_file),
            (["mqtt", "password_file"], mqtt.password_file),
            (["mqtt", "key_file"], mqtt.key_file),
            (["web", "token_file"], token_file),
            (["web", "read_token_file"], read_token_file),
        ]:
            if path and Path(path) not in self._excluded_secrets:
                self._add_path(Path(path), self._assign_member_name(editor, key_path, Path(path)))
        if config.history:
            history_name = self._assign_member_name(editor, ["history", "file"], self.history_path)
        else:
            history_name = self._get_relative_name(self.history_path) or HISTORY_NAME
        if (history_settings := replace(history_settings, file=history_name)) != HistoryConfig():
            self.files[SETTINGS_NAME] = msgspec.json.encode(history_settings)
        self.history_name = history_name if self.history_path.exists() else None
        self._add_plan_images()
        for path in (config.model, config.site):
            if path and (
                name := self._get_relative_name(
                    versions_directory := Path(path).parent / VERSIONS_DIRECTORY_NAME
                )
            ):
                self._add_path(versions_directory, name)
        for entry in chain(
            list_managed_paths(directory), self._iter_unused_paths() if include_unused else ()
        ):
            self._add_path(entry, entry.name)
        if not include_secrets:
            self._redact_url_password(editor)
        self._redact_removed_irks()
        self.files[CONFIG_NAME] = editor.text.encode()
        model_and_site_paths = [
            Path(p) for p in (config.model, config.site) if p and Path(p).exists()
        ]
        self.fingerprint = (
            text,
            list(self.files),
            [path.stat().st_mtime_ns for path in model_and_site_paths],
        )

    def describe_exclusions(self) -> list[str]:
        unused_names = [path.name for path in self._iter_unused_paths()]
        unused_names[_MAX_LISTED_FILES:] = ["and more"] * (len(unused_names) > _MAX_LISTED_FILES)
        return [
            *(f"Left out, as a secret: {path}" for path in self._excluded_secrets),
            *[f"Left out, as blepos does not use them: {', '.join(unused_names)}"]
            * bool(unused_names),
        ]

    def _get_relative_name(self, path: Path) -> str | None:
        """Return `path` relative to the configuration directory, or None if outside or hidden.

        Under systemd the directory is reached through a symlink, so both of its paths are tried.
        """
        for normalize in (os.path.abspath, os.path.realpath):
            with suppress(ValueError):
                name = Path(normalize(path)).relative_to(normalize(self._directory)).as_posix()
                return None if name.startswith(".") else name
        return None

    def _assign_member_name(self, editor: TomlEditor, key_path: list[str], path: Path) -> str:
        """Return the member name for `path`, and make the setting at `key_path` refer to it."""
        name = self._get_relative_name(path) or f"{_EXTERNAL_DIRECTORY}/{key_path[-1]}/{path.name}"
        if (
            os.path.normpath(editor.get(*key_path) or _DEFAULT_FILE_NAMES.get(key_path[-1], ""))
            != name
        ):
            editor.set_value(tuple(key_path), name)
        return name

    def _add_path(self, path: Path, name: str, ancestors: frozenset[Path] = frozenset()) -> None:
        """Add the file or directory tree at `path` as `name`, following symlinks.

        `ancestors` holds the resolved parent directories, to stop symlink cycles.
        """
        if path.is_file() and not self._is_history_file(path):
            self.files.setdefault(name, path)
        elif path.is_dir() and (resolved_path := path.resolve()) not in ancestors:
            for child in sorted(path.iterdir()):
                if not child.match(".*.part"):
                    self._add_path(child, f"{name}/{child.name}", ancestors | {resolved_path})

    def _add_plan_images(self) -> None:
        """Add the floor plan images, renaming those that would be hidden or outside the archive."""
        if not (site_source := self._config.site or self._config.model):
            return
        try:
            site = (
                read_site(Path(site_source))
                if self._config.site
                else read_model(Path(site_source)).site
            )
        except InputError, FileNotFoundError:  # an invalid file must not block the backup
            return
        name = next(name for name, source in self.files.items() if source == Path(site_source))
        plans = {("floors", floor, "plan"): entry.plan for floor, entry in site.floors.items()}
        renamed_images = {}
        for index, (key_path, plan) in enumerate((plans | {("plan",): site.plan}).items()):
            if not plan:
                continue
            member_name = os.path.normpath(Path(name).parent / plan.image)
            if member_name.startswith((".", "/")):
                renamed_images[key_path] = f"plan-{index}-{Path(plan.image).name}"
                member_name = os.path.normpath(Path(name).parent / renamed_images[key_path])
            self._add_path(Path(site_source).parent / plan.image, member_name)
        if renamed_images and self._config.site:
            editor = TomlEditor(read_text(Path(site_source)))
            for key_path, image in renamed_images.items():
                editor.set_value((*key_path, "image"), image)
            self.files[name] = editor.text.encode()

    def _redact_removed_irks(self) -> None:
        """Redact the versions of the configuration, as the service may not have done so yet."""
        is_removed = build_removal_predicate(self._config)
        for name, source in self.files.items():
            if name.startswith(self._version_prefix) and isinstance(source, Path):
                with suppress(FileNotFoundError):  # the backup then restarts
                    self.files[name] = redact_irks(source.read_bytes(), is_removed)

    def _redact_url_password(self, editor: TomlEditor) -> None:
        """Replace a password in `mqtt.url` with a `password_file` setting.

        Earlier versions of the configuration may contain the password, so they are excluded.
        """
        self.files = {
            name: f for name, f in self.files.items() if not name.startswith(self._version_prefix)
        }
        if credentials := _URL_CREDENTIALS.match(url := editor.get("mqtt", "url") or ""):
            credential_settings = {
                "username": unquote(credentials[2]),
                "password_file": PASSWORD_NAME,
            }
            editor.set_value(
                ("mqtt",), {"url": credentials[1] + url[credentials.end() :]} | credential_settings
            )

    def _is_history_file(self, path: Path) -> bool:
        """Return whether `path` is the history database or one of its sidecar files.

        The database is copied through SQLite, never as a plain file.
        """
        resolved_path, history_path = os.path.realpath(path), os.path.realpath(self.history_path)
        return resolved_path == history_path or resolved_path.startswith(
            tuple(history_path + suffix for suffix in _HISTORY_SIDECAR_SUFFIXES)
        )

    def _iter_unused_paths(self) -> Iterator[Path]:
        """Yield the entries of the configuration directory that blepos does not use."""
        included_names = {name.partition("/")[0] for name in self.files} | {self._config_path.name}
        for path in sorted(self._directory.iterdir()):
            is_managed = path.match(
                maintenance.PRE_RESTORE_DIRECTORY.format("*")
            ) or self._is_history_file(path)
            is_managed = (
                is_managed or path in self._excluded_secrets or str(path) == self._config.record
            )
            if not (
                is_managed
                or path.name in included_names
                or path.name[0] == "."
                or path.suffix in _BACKUP_SUFFIXES
                or any(map(path.match, _TRANSIENT_FILE_PATTERNS))
            ):
                yield path
