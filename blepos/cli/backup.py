"""`blepos backup`: save an installation in one ZIP file."""

import argparse
import os
import sys
from pathlib import Path

from blepos.cli.installation_options import add_config_argument, resolve_config_path
from blepos.errors import InputError
from blepos.storage.backup.create import write_backup
from blepos.storage.backup.restore import is_backup
from blepos.storage.config import Config, read_config
from blepos.storage.default_paths import apply_default_paths
from blepos.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the ZIP file to write; only you can read it")
    add_config_argument(parser)
    parser.add_argument("--all", action="store_true", help="also the other files in that directory")


def main(options: argparse.Namespace) -> None:
    path, backup_path = resolve_config_path(options), options.file
    if not path.exists():
        raise InputError(f"{path}: there is no such file; give --config the installation's")
    if backup_path.is_file() and backup_path.stat().st_size and not is_backup(backup_path):
        raise InputError(f"{backup_path}: exists and is not a backup; choose another name")

    def load_config() -> Config:
        return apply_default_paths(read_config(path), path.parent)

    with write_atomically(backup_path) as file:
        os.fchmod(file.fileno(), 0o600)
        notes = write_backup(
            file, path, load_config, backup_path, include_secrets=True, include_unused=options.all
        )
    summary = (
        f"Saved {path.parent.absolute()} in {backup_path}, "
        f"{backup_path.stat().st_size / 1e6:,.1f} MB. "
        "It is not encrypted, and may hold keys, passwords and where people were: keep it private."
    )
    print(summary, *notes, sep="\n", file=sys.stderr)
