"""Loads and reloads the service's configuration, site and model."""

import asyncio
from collections.abc import Callable
from itertools import count
from pathlib import Path

import structlog

from blepos.core.method import Model
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.service.mqtt.broker import Broker
from blepos.storage.config import Config

_RESTART_DELAY_S = 0.3  # lets the response to the restart request be sent first

log = structlog.get_logger()


class Installation:
    """The current configuration, site and model. The constructor raises if a file is invalid.

    `load_config` is called at construction and at each reload. `config_path` is where the web UI
    saves the configuration; the service's other files are in the same directory.
    """

    def __init__(self, load_config: Callable[[], Config], config_path: Path | None = None) -> None:
        self._load_config, self.config_path = load_config, config_path
        self.config = load_config()
        self.site, self.model = self.config.load_site_and_model()
        self.on_reload: Callable[[], None] = lambda: None
        self.before_restart: Callable[[], None] = lambda: None
        self._reload_counter, self._lock = count(1), asyncio.Lock()
        self._restart_requested = asyncio.Event()

    @property
    def anchors(self) -> list[str]:
        """The model's anchor keys, or an empty list if there is no model."""
        return self.model.anchors if self.model else []

    async def reload_files(self, *, allow_missing_model: bool = False) -> None:
        """Reload all files and call `on_reload`. On InputError, the current state is unchanged.

        It is an error if the loaded model's file no longer exists, unless `allow_missing_model` is
        true.
        """
        async with self._lock:
            config, site, model = await asyncio.to_thread(self._load_files)
            model_path = config.model or self.config.model
            if model_path and self.model and not (model or allow_missing_model):
                raise InputError(f"{model_path}: no such model is there now; check `model`")
            if restart_required_keys := config.revert_restart_required_settings(self.config):
                log.warning("some changes need a restart", keys=restart_required_keys)
            self.config, self.site, self.model = config, site, model
            self.on_reload()
            log.info("reloaded", model=config.model, number=next(self._reload_counter))

    async def request_restart(self, before_restart: Callable[[], None] = lambda: None) -> None:
        """Request a restart, to apply settings that a reload cannot change.

        The files are validated first; on InputError, the service continues unchanged.
        `before_restart` is called after every component has stopped and before the files are read
        again.
        """
        await asyncio.to_thread(self._load_files)
        self.before_restart = before_restart
        self._restart_requested.set()

    async def wait_for_restart_request(self) -> None:
        await self._restart_requested.wait()
        await asyncio.sleep(_RESTART_DELAY_S)

    def _load_files(self) -> tuple[Config, Site | None, Model | None]:
        try:
            Broker((config := self._load_config()).mqtt)
            return config, *config.load_site_and_model()
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}; check the path") from None
