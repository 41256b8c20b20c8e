"""`blepos import`: convert ESPresense-companion's config.yaml to a site and a configuration."""

import argparse
import shlex
from pathlib import Path

import tomlkit

from blepos.errors import InputError
from blepos.storage.companion import MAX_BYTES, convert_companion_config, describe_tracked_devices
from blepos.storage.config import read_config
from blepos.storage.default_paths import CONFIG_NAME, MODEL_NAME, PASSWORD_NAME, SITE_NAME
from blepos.storage.edits.versions import write_private_file
from blepos.storage.files import reject_special_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="config.yaml", help="ESPresense-companion's configuration")
    add(
        "--output",
        type=Path,
        default=Path(),
        metavar="DIR",
        help=f"the folder for {SITE_NAME} and {CONFIG_NAME} (the present one)",
    )


def main(options: argparse.Namespace) -> None:
    reject_special_file(options.file)
    with options.file.open("rb") as file:
        imported = convert_companion_config(file.read(MAX_BYTES + 1), str(options.file))
    output_directory, site = options.output, imported.site
    texts = {
        SITE_NAME: imported.site_toml,
        **({PASSWORD_NAME: imported.password + "\n"} if imported.password else {}),
        CONFIG_NAME: tomlkit.dumps({"model": MODEL_NAME, "site": SITE_NAME} | imported.config),
    }
    files = {output_directory / name: text.encode() for name, text in texts.items()}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise InputError(f"{path}: exists already; move it, or give another --output")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, data in files.items():
        write_private_file(path, data)
    print(f"Wrote {', '.join(map(str, files))}.")
    print(
        f"Floors: {len(site.floor_names)}. Rooms: {len(site.zones)}. Nodes: {len(site.anchors)}. "
        f"Tags: {len(imported.config.get('tags', ()))}."
    )
    print(describe_tracked_devices(read_config(output_directory / CONFIG_NAME).settings))
    if imported.notes:
        print("\nNot carried over as it was:", *imported.notes, sep="\n  ")
    site_path, model, config = (
        shlex.quote(str(output_directory / name)) for name in (SITE_NAME, MODEL_NAME, CONFIG_NAME)
    )
    print(f"\nNext:\n  blepos train --site {site_path} --output {model}")
    print(f"  blepos run --config {config} --web")
