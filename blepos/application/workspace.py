"""The site, configuration and model files. Each save is validated, written, then reloaded."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tomllib import TOMLDecodeError
from typing import Protocol

from blepos.application.change_log import (
    Change,
    TextChange,
    get_change_log,
    invert_change,
)
from blepos.application.errors import ConflictError, IncompatibleModelError, SurveyActiveError
from blepos.application.model_registry import ModelRegistry
from blepos.core.method import Model
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.logs import call_isolated
from blepos.storage.config import Config, derive_site_model, read_config
from blepos.storage.default_paths import MODEL_NAME, SITE_NAME, SURVEY_NAME, is_untrained
from blepos.storage.edits.validation import validate_edit
from blepos.storage.edits.versions import VersionStore, write_private_file
from blepos.storage.model_file import read_model
from blepos.storage.site import read_site
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.relabel import LabelTransform, commit_relabelling, stage_relabelling
from blepos.storage.toml import read_text
lazy from blepos.storage.edits.diff import compute_diff
lazy from blepos.storage.edits.site import format_site_toml
lazy from blepos.storage.edits.toml_editor import TomlEditor

MAX_FILE_VERSIONS = 500

# A change to any other configuration key requires a restart.
_RELOADABLE_KEYS = (
    "tags",
    "track_unlisted",
    "away_after_s",
    "not_home_after_s",
    "people",
    "history",
    "learning",
    "site",
    "model",
)
_DEFAULT_SITE_TOML = '# The place. The page keeps your comments when it saves.\nname = "My site"\n'
_DEFAULT_CONFIG_TOML = "# The service. The page keeps your comments when it saves.\n"


class Edit(Protocol):
    """A modification of a TOML document, which may also require labels to be changed."""

    def apply(self, editor: TomlEditor, /) -> LabelTransform | None: ...


class Installation(Protocol):
    """The files as the running service has loaded them."""

    config: Config
    site: Site | None
    model: Model | None

    async def reload_files(self, *, allow_missing_model: bool = False) -> None: ...

    async def request_restart(self) -> None: ...


class Workspace:
    """Serialised, undoable edits of the site, the configuration and the active model.

    Each save returns a change id for `undo_change`. `base_version` is a value from `get_versions`,
    used to detect conflicts. `allow_model_loss` permits a change that deactivates the model.
    """

    def __init__(self, installation: Installation, config_path: Path) -> None:
        self.installation, self.config_path = installation, config_path
        self.directory = config_path.parent
        self.survey_path = self.directory / SURVEY_NAME
        self.survey_is_stale = asyncio.Event()  # set by any code that modifies the survey
        self.is_surveying = False
        self.on_relabel: list[Callable[[LabelTransform], None]] = []  # called in a worker thread
        self._lock, self._change_log = asyncio.Lock(), get_change_log(self.directory)
        if self.site_path.exists():
            commit_relabelling(
                SurveyDirectory(self.survey_path), read_text(self.site_path).encode()
            )

    @property
    def site_path(self) -> Path:
        return Path(self.installation.config.site or self.directory / SITE_NAME)

    @property
    def model_path(self) -> Path:
        return Path(self.installation.config.model or self.directory / MODEL_NAME)

    @property
    def model_registry(self) -> ModelRegistry:
        return ModelRegistry(self.model_path)

    def get_versions(self) -> dict[str, str]:
        """Return the version ids of the site and configuration files."""
        paths = {"site": self.site_path, "config": self.config_path}
        return {
            name: self._change_log.register_version(self._read_text_or_default(path))
            for name, path in paths.items()
        }

    def list_change_ids(self) -> list[str]:
        """Return the ids that `undo_change` accepts."""
        return self._change_log.list_ids()

    async def edit_site(
        self, edit: Edit, base_version: str | None = None, allow_model_loss: bool = False
    ) -> str:
        return await self._commit_change(
            lambda: self._prepare_edit(self.site_path, edit, base_version), allow_model_loss
        )

    async def edit_config(
        self, edit: Edit, base_version: str | None = None, restart: bool = False
    ) -> str:
        return await self._commit_change(
            lambda: self._prepare_edit(self.config_path, edit, base_version), restart=restart
        )

    async def replace_site(self, text: str, edit: Edit, allow_model_loss: bool) -> str:
        """Replace the site with `text`, and apply `edit` to the configuration in the same save."""

        def prepare_change() -> Change:
            site = {self.site_path: TextChange(self._read_text_or_default(self.site_path), text)}
            return Change(site | self._prepare_edit(self.config_path, edit).files, is_new_site=True)

        return await self._commit_change(prepare_change, allow_model_loss)

    async def undo_change(self, change_id: str, allow_model_loss: bool = False) -> str:
        def prepare_change() -> Change:
            original_change = self._change_log.get(change_id)
            return invert_change(
                original_change,
                {path: self._read_text_or_default(path) for path in original_change.files},
            )

        return await self._commit_change(prepare_change, allow_model_loss)

    async def ensure_site_file(self) -> None:
        """Write the site file if it does not exist, since training reads it from disk."""
        if not self.site_path.exists():
            text = self._read_text_or_default(self.site_path)
            await self._commit_change(lambda: Change({self.site_path: TextChange(text, text)}))

    async def activate_model(self, model_path: Path) -> None:
        """Activate the model at `model_path`. Raise InputError if it does not match the site."""

        def activate_in_thread() -> None:
            site = read_site(self.site_path) if self.site_path.exists() else self.installation.site
            if incompatibility := _describe_incompatibility(model_path, site):
                raise InputError(
                    f"that model does not fit the site as it is now: {incompatibility}"
                )
            self.model_registry.activate_model(model_path)
            if self.installation.config.web:  # else the user alone edits the configuration
                self._add_path_to_config("model", self.model_path, MODEL_NAME)

        async with self._lock:
            await asyncio.to_thread(activate_in_thread)
            try:
                await self.installation.reload_files()
            except InputError as error:
                raise InputError(f"saved, but not yet in use: {error}") from None

    async def _commit_change(
        self,
        prepare_change: Callable[[], Change],
        allow_model_loss: bool = False,
        restart: bool = False,
    ) -> str:
        """Write the result of `prepare_change`, reload or restart, and return the change id.

        If the service cannot load the result, the change is reverted and the error is raised.
        """
        async with self._lock:
            try:
                change = await asyncio.to_thread(prepare_change)
            except ConflictError:
                await self.installation.reload_files()  # the file may have been edited externally
                raise
            if config_change := change.files.get(self.config_path):
                restart |= await asyncio.to_thread(self._validate_config_change, config_change)
            if restart:
                self.reject_if_surveying()
            if self.site_path in change.files:
                change = await asyncio.to_thread(self._save_site, change, allow_model_loss)
            change_id = self._change_log.add(change)  # before the reload, which publishes the ids
            try:
                await asyncio.to_thread(self._save_config, change)
                if restart:
                    await self.installation.request_restart()
                else:
                    may_lose_model = change.removed_model or is_untrained(self.installation.config)
                    await self.installation.reload_files(allow_missing_model=bool(may_lose_model))
            except InputError, OSError:
                self._change_log.remove_change(change_id)
                await asyncio.to_thread(self._roll_back, change)
                raise
            return change_id

    def _validate_config_change(self, change: TextChange) -> bool:
        """Return whether `change` requires a restart, or raise InputError if it is invalid."""
        validate_edit(change.before, change.after, self.config_path, read_config)
        diff = compute_diff(change.before, change.after)
        return any(key_path[0] not in _RELOADABLE_KEYS for key_path in diff)

    def _save_config(self, change: Change) -> None:
        if config_change := change.files.get(self.config_path):
            self._write_file(self.config_path, config_change.after)
        if self.site_path in change.files:
            self._add_path_to_config("site", self.site_path, SITE_NAME)

    def _roll_back(self, change: Change) -> None:
        """Revert `change` as far as possible. The caller reports the error that caused this."""
        inverse = invert_change(change, {path: text.after for path, text in change.files.items()})
        with suppress(InputError, OSError):
            if self.site_path in inverse.files:
                self._save_site(inverse, allow_model_loss=False)
        with suppress(InputError, OSError):
            self._save_config(inverse)

    def _read_text_or_default(self, path: Path) -> str:
        if path.exists():
            return read_text(path)
        if path == self.config_path:
            return _DEFAULT_CONFIG_TOML
        return (
            format_site_toml(self.installation.site)
            if self.installation.site
            else _DEFAULT_SITE_TOML
        )

    def _prepare_edit(self, path: Path, edit: Edit, base_version: str | None = None) -> Change:
        """Return the change that `edit` makes to the file at `path`, without writing it."""
        try:
            editor = TomlEditor(before := self._read_text_or_default(path))
        except (TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path}: not valid TOML: {error}; correct it by hand first") from None
        relabel = edit.apply(editor)
        text_change = TextChange(before, editor.text, tuple(editor.moves))
        if base_version:
            self._change_log.check_conflict(text_change, base_version)
        return Change({path: text_change}, relabel)

    def _save_site(self, change: Change, allow_model_loss: bool) -> Change:
        """Write the site, and update the survey and the model to match.

        Return `change` with the survey entries and the model that were removed.
        """
        path, survey = self.site_path, SurveyDirectory(self.survey_path)
        before, after, _ = change.files[path]
        site, previous_site = validate_edit(before, after, path, read_site), self.installation.site
        removed_floors = {*(previous_site.floors if previous_site else ())} - {*site.floors}
        if change.relabel or removed_floors or change.is_new_site:
            self.reject_if_surveying()
        incompatibility = (
            self.installation.model
            and self.model_path.exists()
            and _describe_incompatibility(self.model_path, site)
        )
        if incompatibility and not allow_model_loss:
            raise IncompatibleModelError(incompatibility)
        if incompatibility or not (self.model_path.exists() or change.removed_model):
            derive_site_model(site)  # raises if the next start would
        removed_model = self.model_path.read_bytes() if incompatibility else None
        try:
            if change.relabel:
                stage_relabelling(survey, change.relabel, after.encode())
            if incompatibility:
                # first: the new site and old model would prevent start-up.
                self.model_registry.activate_model(None)
            self._write_file(path, after)
        except OSError:
            if removed_model:
                write_private_file(self.model_path, removed_model)
            raise
        finally:
            commit_relabelling(survey, self._read_text_or_default(path).encode())
        entries = survey.list_entries() if removed_floors or change.is_new_site else []
        invalid_entries = [
            e.number
            for e in entries
            if e.floor in removed_floors or (change.is_new_site and e.positions)
        ]
        for number in invalid_entries:
            survey.undo_entry(number)
        for number in change.removed_entries:
            survey.move_entry(number, destination=survey)
        if change.removed_model and not self.model_path.exists():
            write_private_file(self.model_path, change.removed_model)
            if _describe_incompatibility(self.model_path, site):
                self.model_path.unlink()
        for listener in self.on_relabel if change.relabel else ():
            call_isolated(listener, change.relabel)
        return change._replace(removed_entries=tuple(invalid_entries), removed_model=removed_model)

    def reject_if_surveying(self) -> None:
        if self.is_surveying:
            raise SurveyActiveError

    def _write_file(self, path: Path, text: str) -> None:
        """Replace the file at `path`, in the same encoding, and archive its previous version."""
        encoding = json.detect_encoding(path.read_bytes()) if path.exists() else "utf-8"
        VersionStore(path, MAX_FILE_VERSIONS).replace_file(text.encode(encoding))

    def _add_path_to_config(self, key: str, path: Path, default_name: str) -> None:
        """Set `key` to `default_name` in the configuration, so other commands find the file.

        Do nothing if `key` is already set, or if `path` is not the default, as when a flag gave it.
        """
        if path == self.directory / default_name:
            editor = TomlEditor(self._read_text_or_default(self.config_path))
            if key not in editor.data:
                editor.set_value((key,), default_name)
                self._write_file(self.config_path, editor.text)


def _describe_incompatibility(model_path: Path, site: Site | None) -> str | None:
    """Return why the model at `model_path` is incompatible with `site`, or None."""
    model = read_model(model_path)
    try:
        model.adapt_to_site(site or model.site)
    except ValueError as error:
        return str(error)
    return None
