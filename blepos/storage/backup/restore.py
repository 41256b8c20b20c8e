"""Restores a backup: extracts and validates it in a staging directory, then installs it."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile

import msgspec

from blepos.core.ids import escape_control_characters
from blepos.errors import InputError
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.storage.backup.manifest import (
    FORMAT_VERSION,
    HISTORY_NAME,
    MANIFEST_NAME,
    Manifest,
    list_managed_paths,
)
from blepos.storage.config import Config, WebConfig, read_config
from blepos.storage.default_paths import CONFIG_NAME, TOKEN_NAME, apply_default_paths
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.files import (
    MAX_COMPRESSION_RATIO,
    attribute_errors_to,
    guard_temporary_files,
    sync_directory,
)
from blepos.storage.history import maintenance
from blepos.storage.history.schema import SIDECAR_SUFFIXES, has_writer
from blepos.storage.locks import is_directory_in_use
from blepos.storage.toml import read_text, read_toml_dict

MAX_FILES = 100_000

_MAX_MANIFEST_BYTES = 20_000_000
_SIZE_ALLOWANCE_BYTES = 50_000_000
_CORRUPTION_ERRORS = BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError


class StagedBackup:
    """A validated backup, extracted to a hidden subdirectory of the configuration directory."""

    def __init__(self, staging_directory: Path, config_path: Path, manifest: Manifest) -> None:
        self._staging_directory, self._directory, self._config_path = (
            staging_directory,
            config_path.parent,
            config_path,
        )
        self._history_name = manifest.history or HISTORY_NAME
        self._config = config = apply_default_paths(
            read_config(staging_directory / CONFIG_NAME), staging_directory
        )
        for path in (config.model, config.site, config.history and config.history.file):
            if path and not self._contains_path(path):
                raise InputError(f"it names {path}, which is outside its directory")
        config.load_site_and_model()
        if manifest.history:
            maintenance.check_integrity(staging_directory / manifest.history)

    def list_missing_files(self) -> list[Path]:
        """Return the files that the MQTT settings name, and that the restore does not provide."""
        return [path for path in self._list_mqtt_files() if not self._will_exist(path)]

    def preserve_access_settings(self, running_config: Config) -> list[str]:
        """Keep the settings of `running_config` that the web UI needs to stay reachable.

        Used for a restore from the web UI. Returns messages about other settings that are kept.
        """
        config, notes, preserved_keys = self._config, [], ["web"]
        current_files = {running_config.mqtt.password_file, running_config.mqtt.key_file}
        current_files |= {running_config.mqtt.ca_file, running_config.mqtt.cert_file}
        external_files = [
            p for p in self._list_mqtt_files() if not p.is_relative_to(self._directory)
        ]
        if self.list_missing_files() or not current_files.issuperset(map(str, external_files)):
            preserved_keys.append("mqtt")
            notes.append("The backup lacks its broker's password, so the broker here stays.")
        if not config.has_inputs:
            preserved_keys += ["serial", *MQTT_RECEIVER_TYPES]
        if config.record and not self._contains_path(config.record):
            preserved_keys.append("record")
        path, current_path = self._staging_directory / CONFIG_NAME, self._config_path
        editor, current_settings = (
            TomlEditor(read_text(path)),
            read_toml_dict(current_path) if current_path.exists() else {},
        )
        for key in (key for key in preserved_keys if editor.get(key) != current_settings.get(key)):
            editor.remove_key((key,))
            if isinstance(value := current_settings.get(key), list):
                for table in value:
                    editor.append_table(key, table)
            else:
                editor.set_value((key,), value)
        _write_private_file(path, editor.text.encode())
        web = running_config.web or WebConfig()
        token_files = filter(None, [web.token_file, web.read_token_file])
        for token_file in (self._directory / TOKEN_NAME, *map(Path, token_files)):
            if token_file.is_relative_to(self._directory):
                self._preserve_file(token_file)
        return notes

    def list_conflicts(self) -> list[str]:
        """Return the names of the existing entries that the restore displaces.

        This includes managed files that the backup lacks, so that existing data such as a survey
        cannot mix with restored data.
        """
        names = {
            path.name
            for path in [*self._staging_directory.iterdir(), *list_managed_paths(self._directory)]
        }
        names = names - {CONFIG_NAME} | {self._config_path.name}
        for history_name in {self._history_name, HISTORY_NAME}:
            names |= {
                f"{history_name}{suffix}".partition("/")[0] for suffix in ("", *SIDECAR_SUFFIXES)
            }
        return sorted(name for name in names if os.path.lexists(self._directory / name))

    def is_in_use(self) -> bool:
        """Return whether a service or a replay is using the configuration directory."""
        return is_directory_in_use(self._directory) or any(
            has_writer(self._directory / name) for name in (self._history_name, HISTORY_NAME)
        )

    def install_files(self) -> Path | None:
        """Move the staged files into the configuration directory, rolling back on failure.

        Nothing is deleted. Returns the directory that holds the displaced files, or None if there
        were none.
        """
        directory, conflicts = self._directory, self.list_conflicts()
        candidates = (
            directory / maintenance.PRE_RESTORE_DIRECTORY.format(number) for number in count(1)
        )
        displaced_directory = next(path for path in candidates if not os.path.lexists(path))
        (self._staging_directory / CONFIG_NAME).rename(
            self._staging_directory / self._config_path.name
        )
        if conflicts:
            displaced_directory.mkdir(0o700)
        if os.geteuid() == 0:  # under sudo, keep the files accessible to the service
            owner = directory.stat()
            for path in [
                *self._staging_directory.rglob("*"),
                *[displaced_directory] * bool(conflicts),
            ]:
                os.chown(path, owner.st_uid, owner.st_gid)
        moves = [(directory / name, displaced_directory / name) for name in conflicts]
        moves += [(path, directory / path.name) for path in self._staging_directory.iterdir()]
        with sync_directory(directory), ExitStack() as rollback:
            for source, destination in moves:
                source.rename(destination)
                rollback.callback(destination.rename, source)
            rollback.pop_all()
        return displaced_directory if conflicts else None

    def _contains_path(self, path: str) -> bool:
        return Path(os.path.normpath(path)).is_relative_to(self._staging_directory)

    def _list_mqtt_files(self) -> list[Path]:
        """Return the paths that the MQTT credential files will have after the restore."""
        mqtt = self._config.mqtt
        configured_paths = filter(
            None, [mqtt.password_file, mqtt.key_file, mqtt.ca_file, mqtt.cert_file]
        )
        return [
            Path(os.path.normpath(self._directory / path.relative_to(self._staging_directory)))
            if path.is_relative_to(self._staging_directory)
            else path
            for path in map(Path, configured_paths)
        ]

    def _will_exist(self, path: Path) -> bool:
        is_in_backup = (
            path.is_relative_to(self._directory)
            and (self._staging_directory / path.relative_to(self._directory)).exists()
        )
        return is_in_backup or os.path.exists(path)  # noqa: PTH110  # Path.exists can raise

    def _preserve_file(self, path: Path) -> None:
        """Make the existing file at `path` survive the restore."""
        (staged_path := self._staging_directory / path.relative_to(self._directory)).unlink(
            missing_ok=True
        )
        if (
            path.exists()
            and staged_path.parent != self._staging_directory
            and staged_path.parent.exists()
        ):
            _write_private_file(staged_path, path.read_bytes())  # its parent directory is replaced


@contextmanager
def stage_backup(file: BinaryIO, name: str, config_path: Path) -> Iterator[StagedBackup]:
    """Extract and validate the backup in `file`. `name` identifies it in error messages.

    Existing files in the configuration directory are unchanged until `install_files` is called.
    """
    config_path = Path(os.path.normpath(config_path.absolute()))
    staging_directory = config_path.with_name(f".restore.{os.getpid()}.part")
    with guard_temporary_files(config_path.with_name("restore")):
        staging_directory.mkdir(0o700)
        try:
            with attribute_errors_to(config_path.parent):
                manifest = _extract_archive(file, name, staging_directory)
            try:
                backup = StagedBackup(staging_directory, config_path, manifest)
            except (InputError, FileNotFoundError, IsADirectoryError) as error:
                cause = str(error).replace(f"{staging_directory}/", "")
                raise InputError(f"{name}: not restored, as it would not run: {cause}") from None
            yield backup
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def is_backup(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return MANIFEST_NAME in archive.namelist()
    except _CORRUPTION_ERRORS:
        return False


def _extract_archive(file: BinaryIO, name: str, staging_directory: Path) -> Manifest:
    """Extract the backup in `file` to `staging_directory`, and return its manifest."""
    try:
        with ZipFile(file) as archive:
            manifest = _read_manifest(archive, name)
            total_bytes = sum(member.file_size for member in archive.infolist())
            if total_bytes > _SIZE_ALLOWANCE_BYTES + MAX_COMPRESSION_RATIO * file.seek(
                0, os.SEEK_END
            ):
                raise ValueError(f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size")
            if total_bytes > shutil.disk_usage(staging_directory).free:
                raise InputError(f"{name}: needs {total_bytes / 1e6:,.0f} MB; free some disk space")
            for member in manifest.files:
                for directory in reversed(Path(member).parents):
                    (staging_directory / directory).mkdir(0o700, exist_ok=True)
                with (
                    archive.open(member) as source,
                    _create_private_file(staging_directory / member) as output_file,
                ):
                    shutil.copyfileobj(source, output_file)
            return manifest
    except (*_CORRUPTION_ERRORS, msgspec.DecodeError, FileExistsError, IsADirectoryError) as error:
        raise InputError(
            f"{name}: not a whole backup of blepos "
            f"({escape_control_characters(str(error))[:200]}); "
            "copy it again, or make another with `blepos backup`"
        ) from None


def _read_manifest(archive: ZipFile, name: str) -> Manifest:
    """Return the manifest of `archive`, after validating its version and the member names."""
    names = archive.namelist()
    if MANIFEST_NAME not in names or archive.getinfo(MANIFEST_NAME).file_size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"it has no {MANIFEST_NAME}")
    if any(member.header_offset < 0 for member in archive.infolist()):
        raise ValueError("its start is missing")
    manifest = msgspec.json.decode(archive.read(MANIFEST_NAME), type=Manifest)
    if manifest.format > FORMAT_VERSION:
        raise InputError(
            f"{name}: a backup of format {manifest.format}, from a newer version of blepos; "
            f"this one reads up to format {FORMAT_VERSION}, so upgrade it"
        )
    if len(names) > MAX_FILES:
        raise ValueError(f"it has over {MAX_FILES:,} files")
    for member in names:
        parts = member.split("/")
        if member[:1] == "." or {"", ".", ".."} & set(parts):
            raise ValueError(f"{member!r} would be hidden, or outside the directory")
    required_names = {CONFIG_NAME, manifest.history or CONFIG_NAME}
    if sorted(names) != sorted(
        {*manifest.files, *required_names, MANIFEST_NAME}
    ) or required_names - {*manifest.files}:
        raise ValueError("its files are not those that it lists")
    return manifest


@contextmanager
def _create_private_file(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        os.fchmod(file.fileno(), 0o600)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_private_file(path: Path, data: bytes) -> None:
    with _create_private_file(path) as file:
        file.write(data)
