"""Deletes tags from all files in which an installation stores where they were."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from blepos.core.identity import normalize_identity
from blepos.core.method import Calibration
from blepos.errors import InputError
from blepos.storage.capture import delete_tags_from_capture, list_rotated_captures
from blepos.storage.config import Config
from blepos.storage.default_paths import SURVEY_NAME
from blepos.storage.files import rewrite_atomically
from blepos.storage.formats import CALIBRATION_NAME_PATTERN
from blepos.storage.history import maintenance
from blepos.storage.history.journal import PERSON_PREFIX
from blepos.storage.history.reader import read_history
from blepos.storage.history.schema import CorruptHistoryError
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.irk_removal import remove_irks
from blepos.storage.sample.schema import (
    SAMPLE_NAME,
    CorruptSampleError,
    delete_tag_from_sample,
    read_sample,
)
from blepos.storage.saved_state import delete_tags_from_state
from blepos.storage.survey.labels import delete_tag_labels
from blepos.storage.toml import suggest_name


def resolve_stored_tags(
    tags: Collection[str], config: Config, config_path: Path, history_path: Path
) -> dict[str, str]:
    """Return the name, by id, of each tag that `tags` denotes in `config` or in stored data.

    An item of `tags` is a tag's name or id, or the name of a person, who stands for their tags.
    Raises `InputError` if one is unknown.
    """
    stored_ids: dict[str, list[str]] = {tag: [] for tag in tags}
    known_names, listed_names = {*config.tags, *config.people}, config.settings.names
    for path in [history_path, *maintenance.list_archived_copies(history_path, config_path.parent)]:
        if path.exists():
            with suppress(CorruptHistoryError), read_history(path) as reader:
                known_names.update(reader.list_tag_names())
                for tag in tags:
                    stored_ids[tag] += reader.find_tag_ids(tag)
    names_by_id: dict[str, str] = {}
    for tag, ids in stored_ids.items():
        ids = [id.split("/", 2)[2] if id.startswith(PERSON_PREFIX) else id for id in ids]
        if tag not in config.tags and (
            person := config.people.get(tag.removeprefix(PERSON_PREFIX))
        ):
            ids += map(config.resolve_tag_id, person.tags)
        elif (id := config.resolve_tag_id(tag)) in listed_names or (
            not ids and _is_recorded(id, config, config_path.parent)
        ):
            ids.append(id)
        if not ids:
            raise InputError(
                f"nothing is kept of {normalize_identity(tag)!r}; {suggest_name(tag, known_names)}"
            )
        names_by_id |= {id: listed_names.get(id, id) for id in ids}
    return names_by_id


def delete_tags_from_history(path: Path, ids: Collection[str]) -> None:
    """Delete the tags `ids` from the history at `path`, which no other process may be writing.

    A corrupt database is quarantined, so that `delete_tag_files` reports it.
    """
    try:
        if path.exists():
            with closing(HistoryWriter(path)) as writer:
                writer.delete_tags(ids)
    except CorruptHistoryError:
        maintenance.quarantine_database(path)


def delete_tag_files(
    names_by_id: Mapping[str, str],
    config: Config,
    config_path: Path,
    history_path: Path,
    captures: Iterable[Path],
) -> list[str]:
    """Delete the tags in `names_by_id` from every file but the history at `history_path`.

    `captures` are the service's closed captures. Returns a message for each file that is too
    corrupt to modify.
    """
    directory, ids = config_path.parent, names_by_id.keys()
    corrupt_paths = maintenance.delete_tags_from_copies(history_path, directory, ids)
    unlisted_ids = ids - config.settings.names.keys()
    displaced_directories = directory.glob(maintenance.PRE_RESTORE_DIRECTORY.format("*"))
    for data_directory in [directory, *displaced_directories]:
        try:
            for id in ids:
                delete_tag_from_sample(data_directory, id)
        except CorruptSampleError:
            corrupt_paths.append(data_directory / SAMPLE_NAME)
        _delete_tag_gains(data_directory, ids)
        delete_tag_labels(data_directory / SURVEY_NAME, ids)
        delete_tags_from_state(data_directory, ids)
        remove_irks(
            data_directory / config_path.name,
            lambda tag_ids: not unlisted_ids.isdisjoint(tag_ids),
            include_current=data_directory != directory,
        )
    for path in captures:
        try:
            delete_tags_from_capture(path, ids)
        except FileNotFoundError:  # rotation has deleted it
            pass
        except InputError:
            corrupt_paths.append(path)
    return [f"{path} is too damaged to change; remove it." for path in corrupt_paths]


def list_service_captures(config: Config) -> list[Path]:
    """Return the captures that the service of `config` has recorded."""
    return list_rotated_captures(Path(config.record)) if config.record else []


def _delete_tag_gains(directory: Path, ids: Collection[str]) -> None:
    for path in directory.glob(CALIBRATION_NAME_PATTERN):
        with suppress(ValueError, RecursionError):  # the service ignores an invalid file too
            calibration = msgspec.json.decode(path.read_bytes(), type=Calibration)
            if [calibration.tag_gains.pop(id) for id in ids if id in calibration.tag_gains]:
                with rewrite_atomically(path) as file:
                    file.write(msgspec.json.encode(calibration))


def _is_recorded(id: str, config: Config, directory: Path) -> bool:
    """Return whether the learning sample or a capture holds the tag `id`."""
    with suppress(FileNotFoundError, CorruptSampleError):
        if any(segment.tag == id for segment in read_sample(directory / SAMPLE_NAME).segments):
            return True
    encoded_id = msgspec.msgpack.encode(id)
    return any(encoded_id in path.read_bytes() for path in list_service_captures(config))
