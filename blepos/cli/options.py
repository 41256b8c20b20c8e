"""Argument types that several commands share."""

import argparse
import math
from collections.abc import Callable

from blepos.storage.tables.header import ColumnNames


def parse_non_negative_float(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 0.5")


def parse_positive_float(text: str) -> float:
    if number := parse_non_negative_float(text):
        return number
    raise argparse.ArgumentTypeError("must be more than 0")


def parse_non_negative_int(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def make_coordinates_parser(value_count: int) -> Callable[[str], list[float]]:
    """Return an argparse type that parses `value_count` comma-separated values in metres."""

    def parse_coordinates(text: str) -> list[float]:
        try:
            numbers = [float(field) for field in text.split(",")]
            if len(numbers) == value_count and all(abs(number) <= 1e7 for number in numbers):
                return numbers
        except ValueError:
            pass
        example = ",".join(["0", "1.5", "12", "8"][:value_count])
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {value_count} numbers, such as {example}"
        )

    return parse_coordinates


def add_columns_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=_parse_column_names,
        metavar="LIST",
        help="names a table's columns in order (time,anchor,tag,rssi), or renames some of its "
        "header's (sensor=anchor,t=time_ms); an empty name passes a column over",
    )


def _parse_column_names(text: str) -> ColumnNames:
    try:
        return ColumnNames.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
