"""`blepos run`: run the positioning service."""

import argparse
from pathlib import Path

from blepos.async_utils import run_until_stopped
from blepos.cli.components import run_service
from blepos.cli.service_options import (
    add_config_arguments,
    add_input_arguments,
    add_model_arguments,
    load_config_from_options,
)
from blepos.cli.web_options import add_web_argument, resolve_web_settings
from blepos.logs import configure_logging
from blepos.storage.config import Config
from blepos.storage.default_paths import CONFIG_NAME, apply_default_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_model_arguments(parser)
    add_input_arguments(parser)
    add = parser.add_argument
    add("--record", metavar="DIR", help="keep the latest 256 MB of input there, as captures")
    add_web_argument(parser, f"serve the page, which saves beside --config or ./{CONFIG_NAME}")


def main(options: argparse.Namespace) -> None:
    configure_logging()
    path = options.config or (None if options.web is None else Path(CONFIG_NAME))
    run_until_stopped(run_service(lambda: _load_run_config(options, path), path))


def _load_run_config(options: argparse.Namespace, path: Path | None) -> Config:
    """Return the configuration from the file at `path`, if any, overridden by `options`."""
    # Without --config, the file may not exist until the web UI creates it.
    existing_path = path if options.config or (path and path.exists()) else None
    config = load_config_from_options(
        argparse.Namespace(**vars(options) | {"config": existing_path})
    )
    config.record = options.record or config.record
    if options.web is not None:
        config.web = resolve_web_settings(options, config)
    writes_files = config.web or config.learning
    return apply_default_paths(config, path.parent) if path and writes_files else config
