"""`blepos restore`: restore an installation from a backup."""

import argparse
import sys
from pathlib import Path

from blepos.cli.installation_options import add_config_argument, resolve_config_path
from blepos.errors import InputError
from blepos.storage.backup.restore import stage_backup
from blepos.storage.files import reject_special_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="from `blepos backup`, or from the page")
    add_config_argument(parser)
    parser.add_argument(
        "--force", action="store_true", help="set aside an installation that is there already"
    )


def main(options: argparse.Namespace) -> None:
    path = resolve_config_path(options)
    reject_special_file(options.file)
    with options.file.open("rb") as file:
        (directory := path.parent.absolute()).mkdir(0o700, parents=True, exist_ok=True)
        with stage_backup(file, str(options.file), path) as backup:
            if (conflicts := backup.list_conflicts()) and not options.force:
                raise InputError(
                    f"{directory}: has {', '.join(conflicts)} already; "
                    "give --force to set that aside, or --config another directory"
                )
            if backup.is_in_use():
                raise InputError(f"{directory}: blepos is running there; stop it, or use its page")
            missing_files, previous_directory = backup.list_missing_files(), backup.install_files()
    for line in [
        f"Restored into {directory}. Start blepos, or restart it.",
        *[f"What was there is in {previous_directory}; remove that once all is well."]
        * bool(previous_directory),
        *(f"The broker's settings name {path}, which is not here now." for path in missing_files),
    ]:
        print(line, file=sys.stderr)
