"""The `--web` flag."""

import argparse

from msgspec.structs import replace

from blepos.storage.config import Config, WebConfig


def add_web_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--web",
        nargs="?",
        const="",
        metavar="HOST:PORT",
        help=f"{help_text} (at {WebConfig().listen})",
    )


def resolve_web_settings(options: argparse.Namespace, config: Config) -> WebConfig:
    """Return the web settings of `config`, with the address from `--web` if one is given."""
    settings = config.web or WebConfig()
    return replace(settings, listen=options.web or settings.listen)
