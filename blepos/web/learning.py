"""The web UI's Train tab: training, model selection and background learning."""

import asyncio
from contextlib import suppress
from typing import Literal

import msgspec

from blepos.application.workspace import Workspace
from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.learning.scheduler import LearningScheduler, RestoreRequest
from blepos.service.learning.trainer import Trainer
from blepos.web.hooks import WebHooks


class StartTrainingRequest(msgspec.Struct):
    """A request to train a model. A `method` of None selects the default."""

    method: Literal["forest", "zones"] | None = None


class TrainTab(Component):
    """The routes and state of the Train tab. At most one training task runs at a time."""

    component_name = "training UI"

    def __init__(
        self,
        installation: Installation,
        hooks: WebHooks,
        workspace: Workspace,
        trainer: Trainer,
        learning: LearningScheduler,
    ) -> None:
        self._installation, self._feed, self._workspace = installation, hooks.feed, workspace
        self._trainer, self._learning = trainer, learning
        self._training_task: asyncio.Task[None] | None = None
        self._models_stale = asyncio.Event()
        self.handle_reload()
        trainer.on_progress = learning.on_status = self._publish_status
        hooks.server.add_json_route("train/start", StartTrainingRequest, self._start_training)
        hooks.server.add_json_route("train/stop", dict, self._stop_training)
        hooks.server.add_json_route("train/restore", RestoreRequest, self._restore_model)
        hooks.server.add_json_route("learning/now", dict, learning.train_now)
        hooks.server.add_json_route("learning/forget", dict, learning.delete_sample)
        self._feed.update_state(training=None, training_fault=None, learning=None)

    def handle_reload(self) -> None:
        self._models_stale.set()
        model = self._installation.model
        self._feed.update_state(
            model_zones=[zone_info.zone for zone_info in model.list_zones()] if model else []
        )
        self._feed.update_state(model_has_survey=bool(model and model.has_survey))

    async def run(self) -> None:
        try:
            while await self._models_stale.wait():
                self._models_stale.clear()
                with suppress(OSError):  # a save is moving the files, and will trigger a refresh
                    self._feed.update_state(
                        models=await asyncio.to_thread(self._trainer.registry.list_models)
                    )
        finally:
            await self._stop_training()

    async def _start_training(self, request: StartTrainingRequest) -> None:
        self._reject_if_training()
        self._training_task = asyncio.create_task(self._run_training(request.method))
        self._feed.update_state(training_fault=None)
        self._publish_status()

    async def _stop_training(self, _: object = None) -> None:
        if task := self._training_task:
            task.cancel()
            await asyncio.wait([task])
        self._training_task = None
        self._publish_status()

    async def _restore_model(self, request: RestoreRequest) -> None:
        self._reject_if_training()
        await self._learning.restore_model(request)

    async def _run_training(self, method: str | None) -> None:
        """Train a model with `method`, and publish the model list and any error."""
        trainer, learning = self._trainer, self._learning
        try:
            await learning.stop_training()
            await self._workspace.ensure_site_file()
            survey_files = await asyncio.to_thread(trainer.list_survey_files)
            learning.record_training_result(
                await trainer.train_model(survey_files, method, await learning.write_sample())
            )
        except (InputError, OSError, ValueError, msgspec.DecodeError) as error:
            self._feed.update_state(training_fault=str(error))
        finally:
            with suppress(OSError):  # publish the new model in the frame that ends the progress
                self._feed.update_state(models=trainer.registry.list_models())
            self._training_task = None
            self._publish_status()

    def _reject_if_training(self) -> None:
        if self._training_task:
            raise InputError("training is under way; wait for it, or stop it")

    def _publish_status(self) -> None:
        progress = self._training_task and (self._trainer.progress or {"stage": "Starting"})
        self._feed.update_state(training=progress, learning=self._learning.status)
