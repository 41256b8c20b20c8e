"""`blepos questions`: list the intervals of a recording whose zone would teach the most."""

import argparse
import sys

import msgspec

from blepos.cli.formatting import format_table
from blepos.cli.options import parse_non_negative_int
from blepos.cli.train import ConsoleObserver, add_input_arguments, create_request
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.history.times import format_iso_time
from blepos.storage.site import read_site
from blepos.training.inputs import read_dataset
lazy from blepos.training.labelling.questions import Question, choose_questions

MAX_QUESTION_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add("--count", type=parse_non_negative_int, default=4, metavar="N", help="4 by default")
    add("--json", action="store_true", help="print JSON Lines, with times in Unix seconds")


def main(options: argparse.Namespace) -> None:
    if not options.learn:
        raise InputError("--learn: the questions are about a recording of daily life; give one")
    if options.count > MAX_QUESTION_COUNT:
        raise InputError(f"--count: over the limit of {MAX_QUESTION_COUNT}; ask in several rounds")
    site, observer = read_site(options.site) if options.site else Site("Home"), ConsoleObserver()
    dataset = read_dataset(create_request(options), site, observer)
    assert dataset
    observer.report_skipped_input(dataset.ignored, dataset.dropped)
    questions = choose_questions(site, dataset, options.count, options.seed)
    if options.json:
        sys.stdout.writelines(f"{_format_json(question)}\n" for question in questions)
    elif questions:
        heading = "tag", "from", "to", "suggested zone", "gain"
        print(format_table([heading, *map(_format_row, questions)], text_columns=4))
    if len(questions) < options.count:
        print("The recording has no other interval to ask about; record more.", file=sys.stderr)


def _format_json(question: Question) -> str:
    times = {"from": round(question.start, 3), "to": round(question.end, 3)}
    fields = {"tag": question.tag, **times, "gain": round(question.gain, 4)}
    if question.suggested_zone:
        fields["suggested_zone"] = question.suggested_zone
    return msgspec.json.encode(fields).decode()


def _format_row(question: Question) -> tuple[str, ...]:
    times = map(format_iso_time, (question.start, question.end))
    return question.tag, *times, question.suggested_zone or "", f"{question.gain:.1%}"
