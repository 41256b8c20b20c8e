"""`blepos doctor`: listen to the inputs, then print diagnostics and remedies."""

import argparse
import asyncio
import logging
import sys

import msgspec

from blepos.cli.options import parse_positive_float
from blepos.cli.service_options import (
    add_config_arguments,
    add_input_arguments,
    load_config_from_options,
)
from blepos.core.ids import escape_control_characters
from blepos.logs import configure_logging
from blepos.receivers.diagnostics import Diagnostic, format_count
from blepos.service.doctor.collection import collect_observations
from blepos.service.doctor.diagnosis import diagnose_observations
from blepos.storage.config import Config
from blepos.storage.toml import read_toml_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--model", help="a model, to be compared with the anchors that are heard")
    add("--tag", help="a tag that should be heard: a name or an id (default: all that are listed)")
    add(
        "--seconds",
        type=parse_positive_float,
        metavar="S",
        help="to listen (12; 70 with --openmqttgateway)",
    )
    add("--json", action="store_true", help="print a line of JSON for each finding")
    add_input_arguments(parser)


def main(options: argparse.Namespace) -> None:
    configure_logging(logging.WARNING)
    config = load_config_from_options(options)
    tag = None if options.tag is None else config.add_tag(options.tag)
    site, model = config.load_site_and_model()
    duration_s = options.seconds or _get_default_duration_s(config)
    print(f"Listening for {duration_s:g} s.", file=sys.stderr)
    observations = asyncio.run(
        collect_observations(config, site, model, duration_s, _is_broker_configured(options))
    )
    diagnostics = list(diagnose_observations(observations, config, site, model, tag))
    problem_count = sum(diagnostic.verdict == "wrong" for diagnostic in diagnostics)
    for diagnostic in diagnostics:
        print(
            msgspec.json.encode(diagnostic._asdict()).decode()
            if options.json
            else _format_diagnostic(diagnostic)
        )
    if not options.json:
        print(
            f"\n{format_count(problem_count, 'problem')} found."
            if problem_count
            else "\nAll is well."
        )
    if problem_count:
        sys.exit(1)


def _get_default_duration_s(config: Config) -> float:
    """Return the longest listening time that any receiver in `config` requires."""
    receivers = *config.serial, *config.mqtt_receivers.values()
    return max((receiver.traits.listen_s for receiver in receivers), default=1.0)


def _is_broker_configured(options: argparse.Namespace) -> bool:
    """Return whether `--mqtt` or the configuration file specifies a broker.

    A `Config` cannot show this, because it has a default broker.
    """
    tables = read_toml_dict(options.config) if options.config else {}
    return bool(options.mqtt) or "mqtt" in tables


def _format_diagnostic(diagnostic: Diagnostic) -> str:
    """Format `diagnostic` for a terminal, removing control characters from untrusted names."""
    status = diagnostic.verdict.upper() if diagnostic.verdict == "wrong" else diagnostic.verdict
    remedy = f"\n{'':6}-> {diagnostic.remedy}" if diagnostic.remedy else ""
    return f"{status:6}{escape_control_characters(diagnostic.cause)}{remedy}"
