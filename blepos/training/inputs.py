"""The description of a training run, and the reading of its inputs into one `Dataset`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import Struct

from blepos.core.ids import find_equivalent_name
from blepos.core.site import Site
from blepos.storage.dataset import Dataset, concatenate_datasets
from blepos.storage.recordings import list_visible_files
from blepos.storage.sample.reader import read_unlabelled_data
from blepos.storage.survey.directory import get_entry_kind
from blepos.storage.survey.reader import read_labelled_data
from blepos.storage.tables.events import read_answers, read_motion_events
from blepos.storage.tables.header import ColumnNames
from firmware_protocol import NOT_HEARD_DBM


class TrainingRequest(Struct, frozen=True, kw_only=True):
    """The inputs and options of one training run."""

    surveys: Sequence[Path] = ()  # files or directories of labelled readings
    recordings: Sequence[Path] = ()  # files or directories of unlabelled readings
    labels: Path | None = None  # a table of answers about the recordings
    motion: Path | None = None  # a table of motion sensor states, on the recordings' clock
    site: Path | None = None
    tags: Sequence[str] = ()  # if not empty, all other tags are excluded
    columns: ColumnNames | None = None
    method: str | None = None  # None selects the method that suits the labels and the site
    seed: int = 0
    reference: Path | None = None  # the model in use, to compare the new one with


class TrainingObserver:
    """Receives the progress and the warnings of a training run. This base class discards them."""

    def track_progress[T](self, stage: str, items: Sequence[T]) -> Iterable[T]:
        """Return an iterable over `items`, which are the units of work of `stage`."""
        return items

    def report_skipped_input(self, ignored: list[str], dropped: Counter[str]) -> None:
        """Receive the inputs that were `ignored`, with reasons, and the `dropped` counts."""


def read_dataset(
    request: TrainingRequest, site: Site, observer: TrainingObserver | None = None
) -> Dataset | None:
    """Return the surveys and recordings of `request`, or None if it names neither.

    The data set's `anchor_offsets_db` have been subtracted from its readings.
    """
    progress = partial((observer or TrainingObserver()).track_progress, "Reading")
    arguments = site, progress, request.tags, request.columns
    answer_paths, survey_paths = [], []
    for path in request.surveys:
        files = list_visible_files(path) if path.is_dir() else [path]
        answer_files = [file for file in files if get_entry_kind(file.name) == "answer"]
        answer_paths += answer_files
        if not answer_files or answer_files != files:
            survey_paths.append(path)
    parts = [read_labelled_data(survey_paths, *arguments).to_dataset()] if survey_paths else []
    if request.recordings or answer_paths:
        answers = read_answers(request.labels, site) if request.labels else []
        motion = read_motion_events(request.motion, site) if request.motion else []
        parts.append(
            read_unlabelled_data(request.recordings, *arguments, answers, answer_paths, motion)
        )
    if not parts:
        return None
    _subtract_stated_offsets(dataset := concatenate_datasets(parts))
    return _match_motion_zones(dataset, site)


def _subtract_stated_offsets(dataset: Dataset) -> None:
    rssi_dbm = dataset.readings.rssi_dbm
    for index, key in enumerate(dataset.anchors):
        if offset_db := dataset.anchor_offsets_db.get(key):
            rows = dataset.readings.anchor == index
            rssi_dbm[rows] = (rssi_dbm[rows] - offset_db).clip(min=NOT_HEARD_DBM + 1)


def _match_motion_zones(dataset: Dataset, site: Site) -> Dataset:
    """Return `dataset` with its sensors' zones spelt as in `site` or its labels, if known there.

    Home Assistant sends an area's name, which can differ from the zone's in its punctuation.
    """
    zones = [anchor.zone for anchor in site.anchors.values()]
    zones += [zone.zone for zone in dataset.zones] + [answer.zone for answer in dataset.answers]
    known_names = [*site.zones, *filter(None, zones)]
    names = {
        name: name if name in known_names else find_equivalent_name(known_names, name) or name
        for name in {event.zone for event in dataset.motion}
    }
    return replace(dataset, motion=[e._replace(zone=names[e.zone]) for e in dataset.motion])
