"""The model registry: a site's current and earlier models, with their training results."""

import filecmp
from pathlib import Path

import msgspec

from blepos.storage.edits.versions import VersionStore, write_private_file
from blepos.storage.training_result import TrainingResult

MAX_RETAINED_MODELS = 10
MAX_AUTOMATIC_MODELS = 3  # so that automatic retraining does not evict all other models


class ModelMetadata(TrainingResult):
    """A model's training result and provenance, stored as JSON next to the model."""

    survey: list[str] | None = None  # the files in the survey directory that it was trained on
    site_crc: int | None = None
    by_itself: bool = False
    replaced: int | None = None  # the version number of the previously active model


class RegisteredModel(msgspec.Struct):
    """One model in the registry, as sent to the web UI."""

    number: int | None  # None for an active model that was not added through the registry
    time: float
    in_use: bool
    result: ModelMetadata | None
    # The activation time, if it is active although a newer one exists.
    restored: float | None = None


class ModelRegistry:
    """Stores numbered versions of the active model file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path, self._versions = path, VersionStore(path, MAX_RETAINED_MODELS)
        # Exists from `add_model` until the activation, and holds the previous last version number.
        self._marker_path = path.with_name(f".{path.name}.activating")

    def list_models(self) -> list[RegisteredModel]:
        """Return the registered models, newest first."""
        active_version = self._get_active_version()
        unactivated_versions = self._list_unactivated_versions()
        models = [
            RegisteredModel(
                number, file.stat().st_mtime, number == active_version, _read_metadata(file)
            )
            for number, file in self._versions.list_versions().items()
            if number not in unactivated_versions
        ]
        for model in models[:-1]:
            model.restored = self._path.stat().st_mtime if model.in_use else None
        if self._path.exists() and not active_version:
            models.append(RegisteredModel(None, self._path.stat().st_mtime, True, None))
        return models[::-1]

    def get_active_model(self) -> RegisteredModel | None:
        return next((model for model in self.list_models() if model.in_use), None)

    def get_model_path(self, number: int) -> Path | None:
        return self._versions.list_versions().get(number)

    def add_model(self, model: bytes, metadata: ModelMetadata) -> Path:
        """Store `model` and `metadata` as a new version without activating it. Return its path.

        Until it is activated it is not listed, so a failure in between is not taken for a restore.
        """
        self._delete_unactivated_versions()
        self._archive_active_model()
        write_private_file(
            self._marker_path, b"%d" % max(self._versions.list_versions(), default=0)
        )
        metadata.replaced = self._get_active_version()
        automatic_models = [m for m in self.list_models() if m.result and m.result.by_itself]
        for old_model in automatic_models[MAX_AUTOMATIC_MODELS - 1 :]:
            if not old_model.in_use:
                self._versions.list_versions()[old_model.number or 0].unlink()
        active_path = self.get_model_path(metadata.replaced or 0)
        # Identical to the active model.
        if (version_path := self._versions.save_version(model)) == active_path:
            metadata.replaced = (_read_metadata(version_path) or ModelMetadata()).replaced
        write_private_file(_get_metadata_path(version_path), msgspec.json.encode(metadata))
        for path in version_path.parent.glob(f"*{version_path.suffix}.json"):
            if not path.with_suffix("").exists():
                path.unlink()
        return version_path

    def activate_model(self, model: Path | None) -> None:
        """Copy the file `model` to the active model's path. With None, remove the active model."""
        data = model.read_bytes() if model else None
        self._archive_active_model()
        if data is None:
            self._path.unlink(missing_ok=True)
        else:
            write_private_file(self._path, data)
        self._delete_unactivated_versions()

    def _list_unactivated_versions(self) -> dict[int, Path]:
        """Return the versions that `add_model` stored and that were never active."""
        try:
            last_number = int(self._marker_path.read_bytes())
        except FileNotFoundError, ValueError:
            return {}
        versions, active_version = self._versions.list_versions(), self._get_active_version()
        return {n: path for n, path in versions.items() if last_number < n != active_version}

    def _delete_unactivated_versions(self) -> None:
        for path in self._list_unactivated_versions().values():
            path.unlink()
        self._marker_path.unlink(missing_ok=True)

    def _archive_active_model(self) -> None:
        if self._path.exists() and not self._get_active_version():
            self._versions.save_version(self._path.read_bytes())

    def _get_active_version(self) -> int | None:
        versions = self._versions.list_versions() if self._path.exists() else {}
        matching_versions = (
            n for n in reversed(versions) if filecmp.cmp(versions[n], self._path, shallow=False)
        )
        return next(matching_versions, None)


def _get_metadata_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def _read_metadata(model: Path) -> ModelMetadata | None:
    try:
        return msgspec.json.decode(_get_metadata_path(model).read_bytes(), type=ModelMetadata)
    except OSError, msgspec.DecodeError:
        return None
