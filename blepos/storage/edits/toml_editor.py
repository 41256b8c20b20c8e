"""A TOML editor that preserves layout and line endings, and keeps each comment with its entry."""

import re
import tomllib
from collections.abc import Callable, Iterator
from copy import deepcopy
from difflib import SequenceMatcher
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple, cast

lazy import tomlkit

from blepos.storage.edits.toml_syntax import (
    DISABLED_PREFIX,
    Container,
    Entry,
    list_comments,
    parse_document,
    parse_value,
)
from blepos.storage.edits.toml_syntax import KeyPath as KeyPath

_LINE_END = re.compile(r"\r\n?|\n")
_DISABLED_BLOCK = re.compile(rf"^(?:{DISABLED_PREFIX}.*\n)+", re.MULTILINE)


class _Match(NamedTuple):
    """An `entry` of `container`, with the absolute key paths of both."""

    container: Container
    container_path: KeyPath
    entry: Entry
    key_path: KeyPath
    is_section: bool


class TomlEditor:
    """An editable TOML document, whose tables may have headers, be inline or use dotted keys.

    `text` is always valid TOML. `data` is its parsed content, and must be modified only through the
    methods. `moves` lists the arguments of each call of `move_key`.
    """

    def __init__(self, text: str) -> None:
        self._newline = match[0] if (match := _LINE_END.search(text)) else "\n"
        self.moves: list[tuple[KeyPath, KeyPath]] = []
        self._load_text(_LINE_END.sub("\n", text))
        self._original_text, self._original_rendering = text, self._document.render_text()

    @property
    def text(self) -> str:
        if (text := self._document.render_text()) == self._original_rendering:
            return self._original_text
        return text.replace("\n", self._newline)

    def get(self, *key_path: str | int) -> Any:
        """Return the value at `key_path`, or None if it is absent."""
        try:
            return reduce(lambda value, key: value[key], key_path, cast(Any, self.data))
        except KeyError, IndexError:
            return None

    def set_value(self, key_path: KeyPath, value: Any) -> None:
        """Set `key_path` to `value`. None removes the key, and a dict merges into the table."""
        if value is None:
            self.remove_key(key_path)
        elif isinstance(value, dict):
            if self.get(*key_path) is None:
                self._add_table(key_path)
            for key, item in value.items():
                self.set_value((*key_path, key), item)
        elif (old_value := self.get(*key_path)) != value:
            if entry := self._find_entry(key_path):
                _update_value(entry, old_value, value)
            else:
                self.remove_key(key_path)
                self._insert_pair(key_path, _create_entry(value))
            self._set_data(key_path, value)

    def append_table(self, key: str, table: dict[str, Any]) -> None:
        """Append `table` to the array of tables at `key`."""
        tables, table = self.get(key) or [], {k: v for k, v in table.items() if v is not None}
        if self._find_entry((key,)):
            self.set_value((key,), [*tables, table])
        else:
            self._insert_section(_create_section(key_path := (key, len(tables))))
            self.data[key] = [*tables, {}]
            self.set_value(key_path, table)

    def remove_key(self, key_path: KeyPath) -> None:
        """Remove the entry at `key_path`, with the comments inside it and directly above it."""
        if self.get(*key_path) is None:
            return
        parent_path, matches = key_path[:-1], self._find_definitions(key_path)
        is_field = len(key_path) > 2  # as opposed to a member of a collection such as `tags`
        if is_field and len(matches[0].container_path) < len(parent_path):
            self._keep_implicit_parent(matches, parent_path)
        for match in matches:
            match.container.remove_entry(match.entry)
        if is_field and isinstance(key_path[-1], str):
            del self.get(*parent_path)[key_path[-1]]
        else:  # indices may have shifted, or an implicit parent may have vanished
            self._load_text(self._document.render_text())

    def move_key(self, old_path: KeyPath, new_path: KeyPath) -> None:
        """Move the entry at `old_path`, with its comments, to the unused `new_path`."""
        matches, value = self._find_definitions(old_path), self.get(*old_path)

        def move_entries() -> None:
            for container, container_path, entry, key_path, is_section in matches:
                key_path = new_path + key_path[len(old_path) :]
                if is_section or old_path[:-1] == new_path[:-1]:
                    _set_keys(entry, key_path[len(container_path) :], is_section)
                else:
                    container.remove_entry(entry)
                    self._insert_pair(key_path, entry)

        self.moves.append((old_path, new_path))
        if not self._try_modification(move_entries, new_path, value):
            self.set_value(new_path, value)
            self.remove_key(old_path)
            self._attach_comments(new_path, matches)

    def copy_entry(self, source: TomlEditor, key_path: KeyPath) -> None:
        """Copy the entry at `key_path` from `source`, with its comments and its position.

        An existing value is replaced, but a table of an array is inserted at its index.
        """
        matches, value = source._find_definitions(key_path), source.get(*key_path)
        if isinstance(index := key_path[-1], int):
            target_path: KeyPath = (*key_path[:-1], min(index, len(self.get(*key_path[:-1]) or ())))
        elif (entry := self._find_entry(key_path)) and (original := source._find_entry(key_path)):
            entry.value = deepcopy(original.value)
            self._set_data(key_path, value)
            return
        else:
            self.remove_key(target_path := key_path)
        copy_entries = partial(self._insert_copies, matches, target_path)
        if not self._try_modification(copy_entries, target_path, value):
            if isinstance(index, int):
                self.append_table(str(key_path[0]), value)
            else:
                self.set_value(key_path, value)
            self._attach_comments(target_path, matches)

    def set_table_enabled(self, key: str, enabled: bool) -> None:
        """Add or remove the top-level table `key`. A disabled table is preserved as comments."""
        if enabled and key not in self.data:
            text = self._document.render_text()
            text = _DISABLED_BLOCK.sub(lambda block: _enable_entries(block[0], key), text)
            self._try_modification(partial(self._load_text, text), (key,))
            self.set_value((key,), {})
        elif not enabled and key in self.data:
            for match in self._find_definitions((key,)):
                entry, prefix = match.entry, match.entry.prefix
                entry.prefix = ""
                if self.data[key] or list_comments(prefix + entry.render_text()):
                    entry.gap += prefix + _disable_lines(entry.render_text())
                match.container.remove_entry(entry)
            self._load_text(self._document.render_text())

    def _load_text(self, text: str) -> None:
        text += "\n" * (text[-1:] not in "\n")
        self.data: dict[str, Any] = tomllib.loads(text)
        self._document = parse_document(text)

    def _set_data(self, key_path: KeyPath, value: Any) -> None:
        parent: Any = self.data
        for key in key_path[:-1]:
            parent = parent[key] if isinstance(key, int) else parent.setdefault(key, {})
        parent[key_path[-1]] = deepcopy(value)

    def _try_modification(
        self, modify: Callable[[], None], key_path: KeyPath, value: Any = None
    ) -> bool:
        """Call `modify`, and return whether the result is valid and has `value` at `key_path`.

        If not, as when a header would extend an inline table, the modification is reverted.
        """
        text = self._document.render_text()
        try:
            modify()
            self._load_text(self._document.render_text())
            if value in (None, self.get(*key_path)):
                return True
        except tomllib.TOMLDecodeError:
            pass
        self._load_text(text)
        return False

    def _iter_matches(
        self, key_path: KeyPath, container: Container | None = None, container_path: KeyPath = ()
    ) -> Iterator[_Match]:
        """Yield the entries that contain `key_path`, and the outermost ones that it contains."""
        is_section, container = container is None, container or self._document
        for index, entry in enumerate(container.entries):
            entry_path = container_path + ((index,) if container.is_array else entry.keys)
            if entry_path[: len(key_path)] == key_path[: len(entry_path)]:
                yield _Match(container, container_path, entry, entry_path, is_section)
                if len(entry_path) < len(key_path) and isinstance(entry.value, Container):
                    yield from self._iter_matches(key_path, entry.value, entry_path)

    def _find_definitions(self, key_path: KeyPath) -> list[_Match]:
        """Return the outermost entries that together define the value at `key_path`."""
        return [m for m in self._iter_matches(key_path) if len(m.key_path) >= len(key_path)]

    def _find_entry(self, key_path: KeyPath) -> Entry | None:
        """Return the key-value pair or array element whose path is exactly `key_path`."""
        matches = self._iter_matches(key_path)
        return next((m.entry for m in matches if m.key_path == key_path and not m.is_section), None)

    def _find_container(self, key_path: KeyPath) -> tuple[Container, KeyPath]:
        """Return the innermost container in which `key_path` could be written, and its path."""
        ancestors = [
            (match.entry.value, match.key_path)
            for match in self._iter_matches(key_path)
            if len(match.key_path) < len(key_path) and isinstance(match.entry.value, Container)
        ]
        return max(ancestors, key=lambda ancestor: len(ancestor[1]))

    def _is_defined_by_pairs(self, key_path: KeyPath) -> bool:
        """Return whether the table at `key_path` is inline or dotted, so cannot have a header."""
        return any(not match.is_section for match in self._iter_matches(key_path))

    def _add_table(self, key_path: KeyPath) -> None:
        """Add an empty table at `key_path`: inline if its parent or siblings have no header."""
        parent_path = key_path[:-1]
        siblings = (self.get(*parent_path) or {}).items() if parent_path else ()
        sibling_key = next((key for key, value in siblings if isinstance(value, dict)), None)
        if self._find_container(key_path)[0].opening or (
            sibling_key is not None and self._is_defined_by_pairs((*parent_path, sibling_key))
        ):
            self._insert_pair(key_path, _create_entry({}))
        else:
            self._insert_section(_create_section(key_path))
        self._set_data(key_path, {})

    def _insert_section(self, section: Entry) -> None:
        """Insert `section` before its subtables, else after its last sibling, else at the end."""
        sections = self._document.entries
        depths = [_count_common_keys(other.keys, section.keys) for other in sections]
        if (depth := max(depths)) == len(section.keys):
            index = depths.index(depth)
        else:
            index = len(depths) - depths[::-1].index(depth)
        if len(sections) == 1:  # the comments of a file with no header are not a footer
            section.gap, self._document.closing = self._document.closing + section.gap, ""
        if not any(previous.render_text() for previous in sections[:index]):
            section.gap = section.gap.lstrip("\n")
        sections.insert(index, section)

    def _insert_pair(self, key_path: KeyPath, entry: Entry, index: int | None = None) -> None:
        """Insert `entry` with the key `key_path`: at `index`, or else after its last sibling."""
        parent_path = key_path[:-1]
        if len(self._find_container(key_path)[1]) < len(parent_path):
            if self.get(*parent_path) is None and len(entry.keys) < 2:
                self._add_table(parent_path)
            elif not self._is_defined_by_pairs(parent_path) and len(entry.keys) < 2:
                self._insert_section(_create_section(parent_path))
        container, container_path = self._find_container(key_path)
        _set_keys(entry, key_path[len(container_path) :], is_section=False)
        if not (container_path or container.entries):  # the first key of the root section
            entry.gap, container.closing = container.closing + "\n" * bool(container.closing), ""
            for section in self._document.entries[1:2]:
                section.gap = section.gap or "\n"
        if index is None:
            depths = [_count_common_keys(other.keys, entry.keys) for other in container.entries]
            index = len(depths) - (depths[::-1].index(max(depths)) if depths else 0)
        container.insert_entry(index, entry)

    def _insert_copies(self, matches: list[_Match], target_path: KeyPath) -> None:
        """Insert copies of `matches`, each after the nearest predecessor that also exists here."""
        for source_container, _, original, key_path, is_section in matches:
            entry = deepcopy(original)
            container = self._document if is_section else self._find_container(key_path)[0]
            if container.is_array and isinstance(target_index := target_path[-1], int):
                index = target_index
            else:
                indices = {other.keys: i + 1 for i, other in enumerate(container.entries)}
                preceding = source_container.entries[: source_container.entries.index(original)]
                index = next((indices[e.keys] for e in preceding[::-1] if e.keys in indices), 0)
            if "#" in entry.gap:  # the removal left these comments with the successor
                successor = next(iter(container.entries[index:]), None)
                if successor and successor.gap.startswith(entry.gap):
                    successor.gap = successor.gap[len(entry.gap) :] or "\n" * is_section
                else:
                    entry.gap = "\n"
            if is_section:
                container.entries.insert(index, entry)
            elif container.is_array:
                container.insert_entry(index, entry)
            else:
                self._insert_pair(key_path, entry, index)

    def _keep_implicit_parent(self, matches: list[_Match], parent_path: KeyPath) -> None:
        """Keep the table at `parent_path`, and the comments above it, when `matches` are removed.

        The table has no entry of its own, and is defined only by longer keys.
        """
        first, *others = self._find_definitions(parent_path)
        removed_entries = [match.entry for match in matches]
        if first.entry not in removed_entries:
            return
        heir = next((m.entry for m in others if m.entry not in removed_entries), None)
        if not heir:
            heir = _create_section(parent_path) if first.is_section else _create_entry({})
            _set_keys(heir, parent_path[len(first.container_path) :], first.is_section)
            first.container.insert_entry(first.container.entries.index(first.entry) + 1, heir)
        if not first.is_section and "#" in first.entry.prefix:
            heir.prefix = first.entry.prefix.rstrip(" \t") + heir.prefix

    def _attach_comments(self, key_path: KeyPath, matches: list[_Match]) -> None:
        """Write the comments of `matches` above the line that defines `key_path`."""
        comments = list_comments("".join(match.entry.render_text() for match in matches))
        statements = [m for m in self._iter_matches(key_path) if not m.container.opening]
        entry = max(statements, key=lambda match: len(match.key_path[: len(key_path)])).entry
        entry.prefix = "".join(f"{comment}\n" for comment in comments) + entry.prefix


def parse_toml(text: str) -> dict[str, Any]:
    """Return the data of the TOML document `text`, which may have any line endings."""
    return tomllib.loads(_LINE_END.sub("\n", text))


def _count_common_keys(path: KeyPath, other_path: KeyPath) -> int:
    mismatches = (i for i, (a, b) in enumerate(zip_longest(path, other_path)) if a != b)
    return next(mismatches, len(path))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(k).as_string()} = {_format_value(v)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(tomlkit.item(value).as_string())


def _create_entry(value: Any) -> Entry:
    return Entry((), parse_value(_format_value(value)))


def _create_section(key_path: KeyPath) -> Entry:
    section = Entry((), Container(), separator="\n", gap="\n")
    _set_keys(section, key_path, is_section=True)
    return section


def _set_keys(entry: Entry, keys: KeyPath, is_section: bool) -> None:
    """Give `entry` the relative path `keys`. Its spelling is kept if the path is unchanged."""
    if keys != entry.keys:
        text = ".".join(tomlkit.key(key).as_string() for key in keys if isinstance(key, str))
        if is_section:
            text = f"[[{text}]]" if isinstance(keys[-1], int) else f"[{text}]"
        entry.keys, entry.key_text, entry.separator = keys, text, entry.separator or " = "


def _update_value(entry: Entry, old_value: Any, value: Any) -> None:
    """Change the value of `entry` from `old_value` to `value`.

    If an array's length changes, its elements are aligned, so each comment stays with its element.
    """
    if not (isinstance(array := entry.value, Container) and array.is_array and type(value) is list):
        entry.value = _create_entry(value).value
        return
    opcodes = [("replace", 0, len(value), 0, len(value))]
    if len(value) != len(old_value):
        old_keys, keys = ([*map(_get_alignment_key, items)] for items in (old_value, value))
        opcodes = [*SequenceMatcher(None, old_keys, keys, autojunk=False).get_opcodes()]
    for _, old_start, old_end, start, end in reversed(opcodes):
        elements = zip(array.entries[old_start:old_end], old_value[old_start:old_end], strict=True)
        for offset, (element, item) in enumerate(zip_longest(elements, value[start:end])):
            if element is None:
                array.insert_entry(old_start + offset, _create_entry(item))
            elif item is None:
                array.remove_entry(element[0])
            elif element[1] != item:
                _update_value(element[0], element[1], item)


def _get_alignment_key(value: Any) -> object:
    """Return a hashable form of the array element `value`, in which 1 equals 1.0."""
    if isinstance(value, list):
        return tuple(map(_get_alignment_key, value))
    return repr(value) if isinstance(value, dict) else value


def _disable_lines(text: str) -> str:
    return "".join(f"{DISABLED_PREFIX}{line}\n" for line in text.split("\n")[:-1])


def _enable_entries(block: str, key: str) -> str:
    """Return the disabled lines `block`, with the entries of the table `key` enabled."""
    text = re.sub(f"(?m)^{DISABLED_PREFIX}", "", block)
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # it was edited by hand
        return block
    root, *sections = (document := parse_document(text)).entries
    assert isinstance(root.value, Container)
    parts = [(e.gap + e.render_text(), e.keys[0] == key) for e in (*root.value.entries, *sections)]
    if not any(is_enabled for _, is_enabled in parts):
        return block
    enabled_text = "".join(
        part if is_enabled else _disable_lines(part) for part, is_enabled in parts
    )
    return enabled_text + _disable_lines(root.value.closing + document.closing)
