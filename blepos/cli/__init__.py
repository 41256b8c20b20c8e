"""The `blepos` command. Each subcommand is a module that defines `add_arguments` and `main`."""

import argparse
import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn
lazy from importlib.metadata import version

from blepos.errors import InputError
lazy from blepos.core.identity import redact_secrets

COMMANDS = {
    "demo": "watch simulated tags being positioned; needs no hardware",
    "run": "the service: from anchors to positions on MQTT",
    "container": "the image's entry point: `run` and its page, also as a Home Assistant add-on",
    "replay": "turn a recording into positions",
    "train": "make a model from surveys, or from the anchors' coordinates",
    "questions": "list the times of a recording whose room would teach training the most",
    "import": "turn ESPresense-companion's config.yaml into a site and a configuration",
    "history": "where tags were: at a time, their visits, time in each zone, their paths",
    "backup": "save a whole installation in one file",
    "restore": "put a backup back, here or on a new machine",
    "evaluate": "compare positioning methods on held-out data",
    "plan": "predict the error of a layout of anchors, and where more should go",
    "survey": "record a tag's levels at known places, for training",
    "doctor": "listen, then say what is wrong and what to do",
    "anchors": "list the rig's anchors, or set their clocks, filter or mode",
    "record": "save what the inputs receive",
    "export": "write a survey or recording in the original logger's or the authors' form",
    "simulate": "a coordinator and its anchors on a pseudo-terminal, or receivers on MQTT",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` (default: `sys.argv[1:]`) and return the exit code.

    The code is 0 on success, 2 for invalid input, 1 for a system error and 130 after SIGINT or
    SIGTERM.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    # The matrices are small: more BLAS threads would only busy-wait and increase idle memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # reports create no cycles; frequent collection costs 10%
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # cleans up temporary files
    try:
        options = _build_parser(arguments).parse_args(arguments)
        options.main(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        return _report_error(str(error), 2)
    except FileNotFoundError as error:
        return _report_error(f"{error.filename}: no such file or folder; check the path", 2)
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        return _report_error(
            f"{error.filename}: {error.strerror}; check the path and its permissions", 2
        )
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # stdout has no filename
            output_name = error.filename or "standard output"
            return _report_error(
                f"{output_name}: {error.strerror}; make room, or write elsewhere", 1
            )
        return _report_error(
            f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
        )
    except MemoryError:
        return _report_error(
            "out of memory; give it less to read, or run it on a larger machine", 1
        )
    return 0


class _RedactingArgumentParser(argparse.ArgumentParser):
    """An argument parser that redacts keys and passwords from its error messages."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_secrets(message))


def _build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser, importing only the module of the subcommand named in `arguments`."""
    parser = _RedactingArgumentParser(prog="blepos", description="BLE indoor positioning.")
    if "--version" in arguments[:1]:
        parser.add_argument("--version", action="version", version=f"blepos {version('blepos')}")
    else:
        parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # importing the other subcommands would slow start-up
            module = import_module(f"blepos.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(main=module.main)
    return parser


def _report_error(message: str, exit_code: int) -> int:
    """Print `message`, redacted, to standard error and return `exit_code`."""
    print(f"blepos: {redact_secrets(message)}", file=sys.stderr)
    return exit_code
