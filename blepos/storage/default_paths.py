"""The default names of a site's files in the configuration directory."""

from pathlib import Path

from msgspec import structs

from blepos.core.method import Model
from blepos.core.site import Site
from blepos.storage.config import Config

CONFIG_NAME, SITE_NAME, MODEL_NAME, SURVEY_NAME = "blepos.toml", "site.toml", "site.model", "survey"
PASSWORD_NAME, TOKEN_NAME = "mqtt.password", "web.token"
QUESTION_HISTORY_NAME = "questions.json"


class _UntrainedConfig(Config):
    """A configuration whose `model` path does not exist yet. The web UI will create it."""

    def load_site_and_model(self) -> tuple[Site | None, Model | None]:
        return Config.load_site_and_model(structs.replace(self, model=None))


def is_untrained(config: Config) -> bool:
    """Return whether `config` has no model file, so any model derives from the anchors' zones."""
    return not config.model or isinstance(config, _UntrainedConfig)


def apply_default_paths(config: Config, directory: Path) -> Config:
    """Return `config` with unset site and model paths defaulted to existing files in `directory`.

    The web UI creates these files. A configured model file is allowed to be missing.
    """
    if not config.site and (directory / SITE_NAME).exists():
        config.site = str(directory / SITE_NAME)
    if not config.model and (directory / MODEL_NAME).exists():
        config.model = str(directory / MODEL_NAME)
    is_missing = config.model and not Path(config.model).exists()
    return _UntrainedConfig(**structs.asdict(config)) if is_missing else config
