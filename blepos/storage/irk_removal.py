"""Removes the IRKs of removed tags from the earlier versions of a configuration file."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from blepos.core.identity import derive_irk_id, is_raw_irk_id, parse_irk
from blepos.storage.config import Config, TagConfig
from blepos.storage.edits.versions import VersionStore
from blepos.storage.files import rewrite_atomically
lazy from blepos.storage.edits.toml_editor import TomlEditor, parse_toml

type IdPredicate = Callable[[Collection[str]], bool]

# A quoted string or a bare word that is long enough to be a key, also in a comment.
_KEY_CANDIDATE = re.compile(r"""(?<=["'])[\w+/=:, -]{22,}(?=["'])|[\w+/=]{22,}""")
_IRK_PREFIX = re.compile(r"(?i)\birk\W*$")


def build_removal_predicate(config: Config) -> IdPredicate:
    """Return a predicate that is true for the ids of a tag whose IRK `config` does not have."""
    key_ids = {derive_irk_id(tag.irk_bytes) for tag in config.tags.values() if tag.irk_bytes}
    return key_ids.isdisjoint


def remove_irks(config_path: Path, is_removed: IdPredicate, include_current: bool = False) -> None:
    """Apply `redact_irks` to the earlier versions of `config_path`, and optionally to that file."""
    paths = [*VersionStore(config_path, 0).list_versions().values()]
    for path in paths + [config_path] * include_current:
        with suppress(FileNotFoundError):  # a concurrent save may delete an old version
            if (
                data := redact_irks(original_data := path.read_bytes(), is_removed)
            ) != original_data:
                with rewrite_atomically(path) as file:
                    file.write(data)


def redact_irks(data: bytes, is_removed: IdPredicate) -> bytes:
    """Return the configuration file `data` without the IRKs of tags whose ids match `is_removed`.

    Such a tag keeps its hashed id, so that the file remains valid.
    """
    encoding = json.detect_encoding(data)
    original_text = text = data.decode(encoding, "replace")
    if "irk" not in text.lower():
        return data
    removed_key_ids = set()
    with suppress(ValueError, RecursionError):  # an invalid file is redacted as plain text only
        tags = msgspec.convert(parse_toml(text).get("tags", {}), dict[str, TagConfig])
        for name, tag in tags.items():
            if tag.irk_bytes and is_removed(tag.ids):
                removed_key_ids.add(derive_irk_id(tag.irk_bytes))
                editor = TomlEditor(text)
                if not tag.id or is_raw_irk_id(tag.id):
                    editor.set_value(("tags", name, "id"), tag.ids[0])
                editor.remove_key(("tags", name, "irk"))
                text = editor.text

    def redact_match(match: re.Match[str]) -> str:
        with suppress(ValueError):
            key_id = derive_irk_id(parse_irk(match[0]))
            is_labelled = is_raw_irk_id(match[0]) or _IRK_PREFIX.search(
                text, max(match.start() - 20, 0), match.start()
            )
            if key_id in removed_key_ids or (is_labelled and is_removed([key_id])):
                return key_id
        return match[0]

    text = _KEY_CANDIDATE.sub(redact_match, text)
    return data if text == original_text else text.encode(encoding)
