"""The `--config` option of the commands that maintain an installation."""

import argparse
import os
from pathlib import Path

from blepos.storage.default_paths import CONFIG_NAME

_SERVICE_DIRECTORY = Path("/var/lib/blepos")  # created by systemd/install.sh


def add_config_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help=f"a {CONFIG_NAME}, or its directory (the one here, else in {_SERVICE_DIRECTORY})",
    )


def resolve_config_path(options: argparse.Namespace) -> Path:
    """Return the configuration file's path; `--config` may name the file or its directory.

    The default is the file in the working directory, or else that of the systemd service.
    """
    path: Path | None = options.config
    if not path:
        is_service = not Path(CONFIG_NAME).exists() and os.path.lexists(_SERVICE_DIRECTORY)
        return (_SERVICE_DIRECTORY if is_service else Path()) / CONFIG_NAME
    is_directory = path.is_dir() or not (path.suffix or path.exists())
    return path / CONFIG_NAME if is_directory else path
