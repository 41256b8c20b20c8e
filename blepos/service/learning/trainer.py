"""Runs one training at a time on the files in the configuration directory, and activates models."""

import asyncio
import io
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import structs

from blepos.application.model_registry import ModelMetadata, ModelRegistry, RegisteredModel
from blepos.application.workspace import Workspace
from blepos.errors import InputError
from blepos.service.installation import Installation
from blepos.service.learning import process
from blepos.storage.advice import Advice, AdviceRequest
from blepos.storage.dataset import LabelInterval
from blepos.storage.default_paths import MODEL_NAME, SITE_NAME, SURVEY_NAME
from blepos.storage.model_file import write_model
from blepos.storage.recordings import list_visible_files
from blepos.storage.sample.schema import SAMPLE_NAME
from blepos.storage.training_result import TrainingMessage
lazy from blepos.storage.edits.site import format_site_toml  # tomlkit would increase idle memory

# In the configuration directory. The name is fixed, so that a killed run's files can be found.
_TEMPORARY_DIRECTORY_NAME = ".training"


class Trainer:
    """Trains models from the files of `workspace`, and registers and activates them there."""

    def __init__(self, installation: Installation, workspace: Workspace) -> None:
        self._installation, self._workspace = installation, workspace
        self.survey_path = workspace.survey_path.absolute()
        self.sample_path = workspace.directory.absolute() / SAMPLE_NAME
        self.progress: TrainingMessage | None = None
        self.on_progress: Callable[[], None] = lambda: None
        self._lock = asyncio.Lock()
        self._temporary_path = workspace.directory.absolute() / _TEMPORARY_DIRECTORY_NAME
        if not installation.config.node:  # otherwise another process may be using it
            shutil.rmtree(self._temporary_path, ignore_errors=True)

    @property
    def model_path(self) -> Path:
        return self._workspace.model_path

    @property
    def registry(self) -> ModelRegistry:
        return self._workspace.model_registry

    @property
    def site_crc(self) -> int:
        return zlib.crc32(msgspec.json.encode(self._installation.site))

    def list_survey_files(self) -> list[str]:
        return [
            str(file.relative_to(self.survey_path)) for file in list_visible_files(self.survey_path)
        ]

    async def train_model(
        self,
        survey: list[str],
        method: str | None,
        use_unlabelled_data: bool,
        should_activate: Callable[[ModelMetadata], bool] | None = None,
    ) -> ModelMetadata:
        """Train on the files named in `survey`, activate the model, and return its metadata.

        Passing `should_activate` marks the run as automatic; the model is then activated only if it
        returns true.
        """
        async with self._lock:
            try:
                self._set_progress(TrainingMessage("Starting"))
                site_crc = self.site_crc
                with self._create_temporary_directory() as directory:
                    survey_paths, site_path = self._prepare_inputs(survey, directory)
                    output = directory / MODEL_NAME
                    arguments = [*survey_paths, "--output", output]
                    arguments += ["--site", site_path] if site_path else []
                    arguments += ["--method", method] if method else []
                    arguments += ["--learn", self.sample_path] if use_unlabelled_data else []
                    if should_activate and self.model_path.exists():
                        arguments += ["--compare", self.model_path.absolute()]
                    result = await process.run_training_process(
                        arguments, directory, self._set_progress
                    )
                    metadata = ModelMetadata(
                        **structs.asdict(result), survey=survey, site_crc=site_crc
                    )
                    metadata.by_itself = bool(should_activate)
                    if not should_activate or should_activate(metadata):
                        # Shield the activation, since its thread cannot be cancelled.
                        await asyncio.shield(
                            self._register_and_activate(output.read_bytes(), metadata)
                        )
                return metadata
            finally:
                self._set_progress(None)

    async def request_advice(self, survey: list[str], candidates: list[LabelInterval]) -> Advice:
        """Return the advice on `candidates`, given the sample and the files named in `survey`."""
        async with self._lock:
            with self._create_temporary_directory() as directory:
                survey_paths, site_path = self._prepare_inputs(survey, directory)
                request = AdviceRequest(
                    survey_paths, [str(self.sample_path)], site_path, candidates
                )
                return await process.run_advice_process(request, directory)

    async def reinstate_model(self, entry: RegisteredModel) -> None:
        """Activate `entry` as the newest model, so that it does not count as a user's restore."""
        if entry.result and (path := self.registry.get_model_path(entry.number or 0)):
            await self._register_and_activate(path.read_bytes(), entry.result)

    async def restore_model(self, number: int | None = None) -> None:
        """Activate the registered model `number`, by default the one that the active model
        replaced.
        """
        if number is None:
            active_entry = await asyncio.to_thread(self.registry.get_active_model)
            number = active_entry.result.replaced if active_entry and active_entry.result else None
        if not (file := self.registry.get_model_path(number or 0)):
            raise InputError("that model is no longer kept, or there was none; train again")
        await self._workspace.activate_model(file)

    @contextmanager
    def _create_temporary_directory(self) -> Iterator[Path]:
        shutil.rmtree(self._temporary_path, ignore_errors=True)
        self._temporary_path.mkdir(0o700)
        try:
            yield self._temporary_path
        finally:
            shutil.rmtree(self._temporary_path, ignore_errors=True)

    def _prepare_inputs(self, survey: list[str], directory: Path) -> tuple[list[str], str | None]:
        """Return the survey paths for the files named in `survey`, and the site file's path.

        Those that do not exist are created in `directory`.
        """
        # Pass a directory, since only there are stray files skipped.
        survey_path = self.survey_path
        if survey != self.list_survey_files():
            survey_path = directory / SURVEY_NAME
            for name in survey:
                (survey_path / name).parent.mkdir(parents=True, exist_ok=True)
                (survey_path / name).symlink_to(self.survey_path / name)
        survey_paths = [str(survey_path)] if survey else []
        if path := self._installation.config.site:
            return survey_paths, str(Path(path).absolute())
        if site := self._installation.site:  # it is embedded in the model
            (directory / SITE_NAME).write_text(format_site_toml(site), "utf-8")
            return survey_paths, str(directory / SITE_NAME)
        return survey_paths, None

    async def _register_and_activate(self, model_bytes: bytes, metadata: ModelMetadata) -> None:
        def register_model() -> Path:
            registry, current_model = self.registry, self._installation.model
            if current_model and not self.model_path.exists():
                # Derived from the site, and never saved.
                write_model(current_model, file := io.BytesIO())
                registry.activate_model(
                    registry.add_model(file.getvalue(), ModelMetadata(kind="zones", survey=[]))
                )
            return registry.add_model(model_bytes, metadata)

        await self._workspace.activate_model(await asyncio.to_thread(register_model))

    def _set_progress(self, progress: TrainingMessage | None) -> None:
        self.progress = progress
        self.on_progress()
