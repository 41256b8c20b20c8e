"""The file in which the service keeps its tags' and people's state across a restart."""

from collections.abc import Collection
from pathlib import Path

import msgspec
import structlog

from blepos.core.snapshot import Snapshot
from blepos.storage.files import rewrite_atomically

STATE_NAME_PATTERN = "tag-state*.json"  # a worker substitutes its shard index for *

log = structlog.get_logger()


def read_state(path: Path) -> Snapshot:
    """Return the snapshot at `path`, or an empty one if the file is missing or invalid."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Snapshot)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, RecursionError) as error:
        log.warning("ignoring an invalid state file", file=str(path), cause=str(error))
    return Snapshot()


def write_private_file(path: Path, data: bytes) -> None:
    """Replace the file at `path` with `data`, readable only by its owner."""
    with rewrite_atomically(path) as file:
        file.write(data)


def delete_tags_from_state(directory: Path, ids: Collection[str]) -> None:
    """Delete the tags `ids`, and the people located by them, from the files in `directory`."""
    for path in directory.glob(STATE_NAME_PATTERN):
        snapshot = read_state(path)
        if names := {snapshot.tags.pop(id).name for id in ids if id in snapshot.tags}:
            snapshot.activities = {n: a for n, a in snapshot.activities.items() if n not in names}
            snapshot.people = {n: p for n, p in snapshot.people.items() if p.tag not in names}
            write_private_file(path, msgspec.json.encode(snapshot))
