"""Key-level diffs of TOML documents, used to merge concurrent edits of different entries."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from blepos.storage.edits.toml_editor import KeyPath, TomlEditor, parse_toml

Diff = dict[KeyPath, Any]  # the new value at each changed path; None means removed

_COLLECTIONS = ("anchors", "zones", "floors", "tags", "people")  # absent is the same as empty
# The keys that identify a table of each array. Its index does not, since a removal shifts it.
_IDENTITY_KEYS = {"walls": ("line", "floor"), "doors": ("at", "floor"), "serial": ("port",)}
_PLAN_TRANSFORM_KEYS = {"metres_per_pixel", "origin_pixel"}
_COORDINATE_KEYS = {"x", "y", "polygon", "line", "at", *_PLAN_TRANSFORM_KEYS}


def compute_diff(old_text: str, new_text: str) -> Diff:
    """Return the outermost values that differ from `old_text` to `new_text`.

    In a key path, a table of an array is represented by its identity, not its index.
    """
    old, new = (_index_tables(parse_toml(text)) for text in (old_text, new_text))
    return dict(_iter_changes(old, new, ()))


def has_conflict(ours: Diff, theirs: Diff) -> bool:
    """Return whether `ours` conflicts with the concurrent diff `theirs`.

    It does if both change one value, or if `ours` has coordinates and `theirs` changes the origin
    or scale of a plan.
    """
    if any(key_path[-1] in _PLAN_TRANSFORM_KEYS for key_path in theirs) and any(
        _COORDINATE_KEYS & {key_path[-1], *(value if isinstance(value, dict) else ())}
        for key_path, value in ours.items()
    ):
        return True
    return any(
        key_path[:length] in other_diff
        for diff, other_diff in ((ours, theirs), (theirs, ours))
        for key_path in diff
        for length in range(1, len(key_path) + 1)
    )


def apply_diff(text: str, diff: Diff, source_text: str) -> str:
    """Return `text` with `diff` applied. Entries and their comments come from `source_text`."""
    editor, source = TomlEditor(text), TomlEditor(source_text)
    for key_path, value in sorted(diff.items(), key=lambda item: item[1] is not None):
        if key_path in (("history",), ("learning",)):  # their settings remain as comments
            editor.set_table_enabled(str(key_path[0]), value is not None)
        elif value is None:
            editor.remove_key(_resolve_identity(key_path, editor))
        elif key_path[0] in _IDENTITY_KEYS and len(key_path) > 2:  # its index may differ
            editor.set_value(_resolve_identity(key_path, editor), value)
        else:
            editor.copy_entry(source, _resolve_identity(key_path, source))
    return editor.text


def _iter_changes(old: Any, new: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from _iter_changes(old.get(key), new.get(key), (*key_path, key))
    elif old != new:
        yield key_path, new


def _index_tables(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` with every collection present, and arrays of tables keyed by identity."""
    arrays = {key: _index_array(key, data.get(key, [])) for key in _IDENTITY_KEYS}
    return {key: {} for key in _COLLECTIONS} | data | arrays


def _index_array(key: str, tables: Any) -> Any:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        return tables  # validation reports it
    counts, indexed_tables = Counter[str](), {}
    for table in tables:
        identity = repr([table.get(name) for name in _IDENTITY_KEYS[key]])
        counts[identity] += 1
        indexed_tables[f"{identity} {counts[identity]}"] = table
    return indexed_tables


def _resolve_identity(key_path: KeyPath, editor: TomlEditor) -> KeyPath:
    """Return `key_path` with the identity of an array's table replaced by its index in `editor`."""
    if (key := str(key_path[0])) not in _IDENTITY_KEYS or len(key_path) < 2:
        return key_path
    return key, [*_index_array(key, editor.get(key))].index(key_path[1]), *key_path[2:]
