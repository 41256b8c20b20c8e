"""`blepos train`: train a model from surveys, unlabelled data or the site alone."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from blepos.cli.formatting import describe_dropped
from blepos.cli.options import add_columns_argument, parse_non_negative_int
from blepos.cli.survey_options import parse_parameter, track_progress
from blepos.errors import InputError
from blepos.storage.files import check_overwrite_allowed, write_atomically
from blepos.storage.formats import MODEL_FORMAT
from blepos.storage.model_file import write_model
from blepos.storage.training_result import TrainingMessage
from blepos.training.inputs import TrainingObserver, TrainingRequest
from blepos.training.train import TRAINERS, train_model
lazy from blepos.research.polak_training import train_polak_forest


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `create_request` reads, which `blepos questions` shares."""
    add = parser.add_argument
    add("surveys", nargs="*", type=Path, metavar="SURVEY", help="a table, or a folder of logs")
    add(
        "--learn",
        action="append",
        default=[],
        type=Path,
        metavar="RECORDING",
        help="also learn from this recording of daily life, or this folder of them; repeats",
    )
    add("--labels", type=Path, metavar="FILE", help="answers about --learn: tag,from,to,zone")
    add("--motion", type=Path, metavar="FILE", help="events during --learn: time,sensor,zone,state")
    add("--site", type=Path, help="the site's TOML file; a survey of zones alone needs none")
    add("--tag", action="append", default=[], metavar="ID", help="use only this tag; repeats")
    add_columns_argument(parser)
    add(
        "--seed",
        type=parse_non_negative_int,
        default=0,
        help="the same input and seed give the same model",
    )


def create_request(options: argparse.Namespace) -> TrainingRequest:
    """Return the request that the input arguments in `options` describe."""
    return TrainingRequest(
        surveys=options.surveys,
        recordings=options.learn,
        labels=options.labels,
        motion=options.motion,
        site=options.site,
        tags=options.tag,
        columns=options.columns,
        seed=options.seed,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="MODEL", help="the model file to write")
    add(
        "--method",
        choices=[*TRAINERS, "polak-forest"],
        help="forest gives coordinates, and zones gives zones alone: the survey decides, or else "
        "the site. polak-forest is that of Polak et al. (2021), which knows only surveyed places",
    )
    add(
        "--param",
        action="append",
        default=[],
        type=parse_parameter,
        metavar="NAME=VALUE",
        help="of polak-forest, such as trees=240",
    )
    add(
        "--compare",
        type=Path,
        metavar="MODEL",
        help="also say whether the new model is at least as good as this one, on the same data",
    )
    add("--json", action="store_true", help="print the progress and the result as JSON Lines")


def main(options: argparse.Namespace) -> None:
    is_polak = options.method == "polak-forest"
    if options.param and not is_polak:
        raise InputError("--param: only polak-forest has parameters; leave it out")
    request = msgspec.structs.replace(
        create_request(options), method=options.method, reference=options.compare
    )
    observer = ConsoleObserver(options.json)
    trainer = partial(train_polak_forest, dict(options.param)) if is_polak else None
    check_overwrite_allowed(options.output, MODEL_FORMAT.magic, "a model")
    with write_atomically(options.output) as file:
        model, result = train_model(request, observer, trainer)
        write_model(model, file)
    size_mb = options.output.stat().st_size / 1e6
    heading = f"Wrote {options.output}: {len(model.anchors)} anchors, {size_mb:.1f} MB."
    if options.json:
        result.lines = [heading, *result.lines, *observer.warnings]
        _print_json(TrainingMessage(result=result))
    else:
        print(heading, *result.lines, sep="\n")


class ConsoleObserver(TrainingObserver):
    """Prints warnings and progress to standard error; progress is JSON Lines if `is_json`."""

    def __init__(self, is_json: bool = False) -> None:
        self.warnings: list[str] = []
        self._is_json = is_json

    def track_progress[T](self, stage: str, items: Sequence[T]) -> Iterable[T]:
        return (_print_json_progress if self._is_json else track_progress)(stage, items)

    def report_skipped_input(self, ignored: list[str], dropped: Counter[str]) -> None:
        lines = [*(f"Ignored {reason}" for reason in ignored), *describe_dropped(dropped)]
        self.warnings += lines
        sys.stderr.writelines(f"{line}\n" for line in lines)


def _print_json_progress[T](stage: str, items: Sequence[T]) -> Iterator[T]:
    """Iterate over `items`, printing the progress of `stage` as JSON Lines."""
    for completed_count in range(len(items) + 1):
        _print_json(TrainingMessage(stage, completed_count, len(items)))
        yield from items[completed_count : completed_count + 1]


def _print_json(line: TrainingMessage) -> None:
    print(msgspec.json.encode(line).decode(), flush=True)
