"""Optimistic concurrency control and undo for files that are edited in the web UI."""

import secrets
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from blepos.application.errors import ConflictError
from blepos.storage.edits.toml_syntax import KeyPath
from blepos.storage.survey.relabel import LabelTransform
lazy from blepos.storage.edits.diff import apply_diff, compute_diff, has_conflict
lazy from blepos.storage.edits.site import relabel_site
lazy from blepos.storage.edits.toml_editor import TomlEditor

_MAX_ENTRIES = 100


class TextChange(NamedTuple):
    """The contents of a file before and after a save, and the entries that it renamed."""

    before: str
    after: str
    moves: tuple[tuple[KeyPath, KeyPath], ...] = ()  # old path, new path


class Change(NamedTuple):
    """One save. Undo saves its inverse, and redo undoes that inverse."""

    files: dict[Path, TextChange]
    relabel: LabelTransform | None = None
    removed_entries: tuple[int, ...] = ()  # survey entries removed with a floor or a site
    removed_model: bytes | None = None  # a model that became incompatible with the site
    is_new_site: bool = False  # invalidates all surveyed coordinates


class ChangeLog:
    """Bounded caches of recent file versions and of recent saves."""

    def __init__(self) -> None:
        self._texts_by_version: dict[str, str] = {}
        self._changes_by_id: dict[str, Change] = {}

    def register_version(self, text: str) -> str:
        """Store `text` and return its version id, a content hash."""
        return _insert_bounded(self._texts_by_version, sha256(text.encode()).hexdigest()[:16], text)

    def check_conflict(self, text_change: TextChange, base_version: str) -> None:
        """Raise if `base_version` is unknown, or `text_change` overlaps a change made since."""
        base_text = self._texts_by_version.get(base_version)
        if base_text is None or has_conflict(
            compute_diff(text_change.before, text_change.after),
            compute_diff(base_text, text_change.before),
        ):
            raise ConflictError(
                "that has been changed elsewhere meanwhile; look again, then repeat it"
            )

    def add(self, change: Change) -> str:
        """Store `change` and return the id by which it can be undone."""
        return _insert_bounded(self._changes_by_id, secrets.token_hex(8), change)

    def remove_change(self, id: str) -> None:
        self._changes_by_id.pop(id, None)

    def list_ids(self) -> list[str]:
        """Return the ids of the changes that can be undone."""
        return [*self._changes_by_id]

    def get(self, id: str) -> Change:
        if id not in self._changes_by_id:
            raise ConflictError(
                "that is too long ago to take back; the folder `history` has the file"
            )
        return self._changes_by_id[id]


@cache
def get_change_log(directory: Path) -> ChangeLog:
    """Return the log for `directory`. It is cached, so it survives a restart of the daemon."""
    return ChangeLog()


def invert_change(change: Change, current_texts: dict[Path, str]) -> Change:
    """Return the inverse of `change` relative to `current_texts`, preserving later saves.

    Raise ConflictError if a later save conflicts with it.
    """
    relabel = change.relabel and change.relabel.inverse
    files = {
        path: _invert_text_change(text_change, current_texts[path], relabel)
        for path, text_change in change.files.items()
    }
    return change._replace(files=files, relabel=relabel)


def _invert_text_change(
    change: TextChange, text: str, relabel: LabelTransform | None
) -> TextChange:
    """Return the change of the current `text` that reverts `change`, whose inverse is `relabel`.

    Renames are reverted first, so that they also apply to entries that were edited or added later.
    The remainder is a three-way merge.
    """
    moves = tuple((new_path, old_path) for old_path, new_path in reversed(change.moves))
    if text == change.after:
        return TextChange(text, change.before, moves)
    conflict = ConflictError("that has been changed elsewhere since, so it stays as it is")
    base, current = TomlEditor(change.after), TomlEditor(text)
    for source_path, target_path in moves:
        if base.get(*target_path) is None:  # else the save reused the path, and this is no rename
            if current.get(*source_path) is None or current.get(*target_path) is not None:
                raise conflict
            base.move_key(source_path, target_path)
            current.move_key(source_path, target_path)
    if relabel:
        relabel_site(base, relabel)
        relabel_site(current, relabel)
    remainder = compute_diff(base.text, change.before)
    if has_conflict(remainder, compute_diff(base.text, current.text)):
        raise conflict
    return TextChange(text, apply_diff(current.text, remainder, change.before), moves)


def _insert_bounded[T](entries: dict[str, T], key: str, value: T) -> str:
    """Insert `value` as the newest of `entries`, evict the oldest if full, and return `key`."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > _MAX_ENTRIES:
        del entries[next(iter(entries))]
    return key
