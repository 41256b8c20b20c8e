"""Validation of user-entered names, and renaming of the TOML entries keyed by them."""

import unicodedata

from blepos.errors import InputError
from blepos.storage.edits.toml_editor import KeyPath, TomlEditor

MAX_NAME_CHARACTERS = 100


def validate_name(name: str) -> str:
    """Return `name` with normalised whitespace, or raise `InputError` if it is invalid."""
    name = " ".join(name.split())
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or any(
        unicodedata.category(character) == "Cc" for character in name
    ):
        raise InputError(f"a name has 1 to {MAX_NAME_CHARACTERS} printable characters; change it")
    return name


def resolve_entry(editor: TomlEditor, group: str, name: str, previous_name: str | None) -> KeyPath:
    """Return the key path of the entry `name` in the table `group`.

    If `previous_name` is given, that entry is renamed to `name` first. Otherwise `name` must be
    new.
    """
    entries = editor.get(group) or {}
    if previous_name is not None and previous_name not in entries:
        raise InputError(f"{previous_name!r} is no longer there; look again")
    if name != previous_name and name in entries:
        raise InputError(f"the name {name!r} is taken; choose another")
    if previous_name is not None and name != previous_name:
        editor.move_key((group, previous_name), (group, name))
    return group, name
