"""Human-readable output: tables, and counts of dropped input."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence

lazy from rich.console import Console
lazy from rich.table import Table

from blepos.core.ids import escape_control_characters

_DROP_REASON_NOTES = {"not_heard": " (antennas that missed a packet; a few are normal)"}
_CONSOLE_WIDTH = 100_000  # prevents wrapping, so that `grep` matches whole rows


def describe_dropped(dropped: Counter[str]) -> list[str]:
    """Return one line that summarises the counts in `dropped`, or none if all are zero."""
    counts = [
        f"{reason} {count:,}{_DROP_REASON_NOTES.get(reason, '')}"
        for reason, count in sorted((+dropped).items())
    ]
    return [f"Dropped: {', '.join(counts)}"] if counts else []


def format_table(rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Format `rows` as an aligned table, whose header is the first row.

    The first `text_columns` columns are left-aligned, and the rest are right-aligned.
    """
    heading, *body = rows
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(heading):
        table.add_column(title, justify="left" if index < text_columns else "right")
    if body:  # rich renders one row of multi-line cells much faster than many rows
        table.add_row(
            *("\n".join(map(escape_control_characters, cells)) for cells in zip(*body, strict=True))
        )
    buffer = io.StringIO()
    Console(file=buffer, width=_CONSOLE_WIDTH, markup=False, emoji=False, color_system=None).print(
        table
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
