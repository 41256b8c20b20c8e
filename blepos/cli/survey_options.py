"""Parameter parsing and progress output, shared by `train` and `evaluate`."""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import track

_PROGRESS_LINE_INTERVAL_S = 2.0


def parse_parameter(text: str) -> tuple[str, str]:
    """Parse `NAME=VALUE` into the lower-case name and the value."""
    name, equals, value = (field.strip() for field in text.partition("="))
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a value, such as trees=40")
    return name.lower(), value


def track_progress[T](stage: str, items: Sequence[T]) -> Iterable[T]:
    """Iterate over `items`, showing the progress of `stage` on standard error.

    A terminal gets a progress bar, and a file or pipe gets periodic lines.
    """
    console = Console(stderr=True)
    return (
        track(items, stage, console=console)
        if console.is_terminal
        else _print_progress_lines(stage, items)
    )


def _print_progress_lines[T](stage: str, items: Sequence[T]) -> Iterator[T]:
    next_line_time = time.monotonic() + _PROGRESS_LINE_INTERVAL_S
    for completed_count, item in enumerate(items):
        if time.monotonic() >= next_line_time:
            print(f"{stage}: {completed_count} of {len(items)}", file=sys.stderr, flush=True)
            next_line_time = time.monotonic() + _PROGRESS_LINE_INTERVAL_S
        yield item
