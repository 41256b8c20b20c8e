"""A lossless syntax tree of a TOML document, in which each comment belongs to one entry.

An entry owns the comments directly above it, inside it and at the end of its line. tomlkit's tree
attaches a comment to whatever precedes it, so it cannot move or remove an entry with its comments.
"""

import re
import tomllib
from collections import Counter
from dataclasses import dataclass, field

KeyPath = tuple[str | int, ...]  # an int is an index into an array

DISABLED_PREFIX = "#off "  # starts each line of a disabled table; no entry owns such a line

_STRING = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{3,5}'
    r"|'''(?:[^']|'(?!''))*+'{3,5}"
    r"""|"(?:[^"\\]|\\.)*+"|'[^']*+'"""
)
_KEY_PART = rf"[ \t]*(?:[\w-]+|{_STRING})"
_KEY = re.compile(rf"{_KEY_PART}(?:[ \t]*\.{_KEY_PART})*")
_HEADER = re.compile(rf"\[\[?({_KEY.pattern})[ \t]*\]\]?")
_EQUALS = re.compile(r"[ \t]*=[ \t]*")
_SCALAR = re.compile(rf"{_STRING}|[^,\]}}#\n]*[^,\]}}#\s]")
_TRIVIA = re.compile(r"(?:[ \t\n]|#.*)*+")
_TRIVIA_BEFORE_COMMA = re.compile(rf"(?:{_TRIVIA.pattern}(?=,))?")
_COMMA = re.compile(",?")
_LINE_END = re.compile(r"(?:[ \t]*(?:#.*)?\n)?")
_OWNED_COMMENT = re.compile(rf"[ \t]*(?!{DISABLED_PREFIX})#.*\n")
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|(#.*)")


@dataclass(eq=False)
class Entry:
    """A key and its value, an element of an array, or a header and its section."""

    keys: KeyPath  # relative to the container; empty for an element and for the root section
    value: Container | str  # a scalar is kept as source text
    key_text: str = ""  # includes the brackets of a header
    separator: str = ""  # the equals sign, or the rest of a header's line
    gap: str = ""  # preceding blank lines and standalone comments
    prefix: str = ""  # the comments directly above, and the indentation
    before_comma: str = ""
    line_end: str = ""  # any comment and the newline, if the entry ends its line

    def render_text(self, comma: str = "") -> str:
        """Return the source text, without `gap`."""
        value = self.value if isinstance(self.value, str) else self.value.render_text()
        head = self.prefix + self.key_text + self.separator
        return head + value + self.before_comma + comma + self.line_end


@dataclass(eq=False)
class Container:
    """The document, the body of a section, an inline table or an array."""

    entries: list[Entry] = field(default_factory=list)
    opening: str = ""  # the bracket, and the rest of its line if no entry follows there
    closing: str = ""  # the trailing comments and the bracket
    has_trailing_comma: bool = False

    @property
    def is_array(self) -> bool:
        return self.opening.startswith("[")

    def render_text(self) -> str:
        """Return the source text."""
        comma_count = len(self.entries) - (not self.has_trailing_comma) if self.opening else 0
        texts = (e.gap + e.render_text("," * (i < comma_count)) for i, e in enumerate(self.entries))
        return self.opening + "".join(texts) + self.closing

    def insert_entry(self, index: int, entry: Entry) -> None:
        """Insert `entry` at `index`, on a line of its own if its neighbours are laid out so."""
        previous_end = self.entries[index - 1].line_end if index else self.opening
        if not self.opening:
            entry.line_end = entry.line_end or "\n"
        elif previous_end.endswith("\n") and not entry.line_end:
            neighbour_prefix = self.entries[max(index - 1, 0)].prefix if self.entries else "  "
            entry.prefix, entry.line_end = neighbour_prefix.rpartition("\n")[2], "\n"
        self.entries.insert(index, entry)
        self._normalize_spacing()

    def remove_entry(self, entry: Entry) -> None:
        """Remove `entry` with its comments. Standalone comments above it remain."""
        del self.entries[index := self.entries.index(entry)]
        has_comments = "#" in entry.gap
        if index == len(self.entries):
            self.closing = entry.gap * has_comments + self.closing
        elif has_comments or not (successor := self.entries[index]).gap:
            self.entries[index].gap = entry.gap + self.entries[index].gap.lstrip("\n")
        elif not any(previous.render_text() for previous in self.entries[:index]):
            successor.gap = successor.gap.lstrip("\n")
        entry.gap = "\n" * bool(entry.gap)
        self._normalize_spacing()

    def _normalize_spacing(self) -> None:
        """Space the entries of a single-line container as `[1, 2]` or `{ a = 1, b = 2 }`."""
        if self.opening and "\n" not in self.render_text():
            padding = " " * (bool(self.entries) and not self.is_array)
            for index, entry in enumerate(self.entries):
                entry.prefix = " " if index else padding
            self.closing = padding + self.closing[-1]


def list_comments(text: str) -> list[str]:
    """Return the comments in the TOML source `text`."""
    return [comment for comment in _STRING_OR_COMMENT.findall(text) if comment]


def parse_document(text: str) -> Container:
    """Return the sections of `text`, which is valid TOML and ends each line with a line feed."""
    return _Parser(text).parse_document()


def parse_value(text: str) -> Container | str:
    """Return the tree of `text`, which is one valid TOML value."""
    return _Parser(text).parse_value()


class _Parser:
    """A recursive-descent parser. It assumes valid input, which tomllib has checked."""

    def __init__(self, text: str) -> None:
        self._text, self._offset = text, 0
        self._table_counts = Counter[KeyPath]()  # for each array of tables

    def parse_document(self) -> Container:
        document = Container([Entry((), body := Container())])
        while True:
            trivia = self._consume_match(_TRIVIA)
            if not (character := self._peek_character()):
                body.closing, document.closing = _split_leading_comments(trivia)
                return document
            gap, prefix = _split_trailing_comments(trivia)
            if character == "[":
                body.closing, gap = _split_leading_comments(gap)
                header = self._consume_match(_HEADER)
                keys, body = self._resolve_header(header), Container()
                section = Entry(keys, body, header, self._consume_match(_LINE_END), gap, prefix)
                document.entries.append(section)
            else:
                body.entries.append(entry := self._parse_pair())
                entry.gap, entry.prefix, entry.line_end = (
                    gap,
                    prefix,
                    self._consume_match(_LINE_END),
                )

    def parse_value(self) -> Container | str:
        if (bracket := self._peek_character()) not in "[{":
            return self._consume_match(_SCALAR)
        self._offset += 1
        container = Container(opening=bracket + self._consume_match(_LINE_END))
        while True:
            trivia = self._consume_match(_TRIVIA)
            if (character := self._peek_character()) in "]}":
                self._offset += 1
                container.closing = trivia + character
                return container
            entry = Entry((), self.parse_value()) if container.is_array else self._parse_pair()
            entry.gap, entry.prefix = _split_trailing_comments(trivia)
            entry.before_comma = self._consume_match(_TRIVIA_BEFORE_COMMA)
            container.has_trailing_comma = bool(self._consume_match(_COMMA))
            entry.line_end = self._consume_match(_LINE_END)
            container.entries.append(entry)

    def _parse_pair(self) -> Entry:
        key_text, separator = self._consume_match(_KEY), self._consume_match(_EQUALS)
        return Entry(_parse_keys(key_text), self.parse_value(), key_text, separator)

    def _resolve_header(self, header: str) -> KeyPath:
        """Return the key path of `header`, with the current index of each array of tables."""
        keys = _parse_keys(header.strip("[]"))
        key_path: KeyPath = ()
        for depth, key in enumerate(keys, start=1):
            key_path += (key,)
            if depth == len(keys) and header.startswith("[["):
                self._table_counts[key_path] += 1
            if count := self._table_counts[key_path]:
                key_path += (count - 1,)
        return key_path

    def _peek_character(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def _consume_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._offset)
        assert match
        self._offset = match.end()
        return match[0]


def _parse_keys(key_text: str) -> KeyPath:
    keys = (part.strip() for part in re.findall(_KEY_PART, key_text))
    return tuple(tomllib.loads(f"k={key}")["k"] if key[0] in "\"'" else key for key in keys)


def _split_trailing_comments(trivia: str) -> tuple[str, str]:
    """Split `trivia` before the comment lines and the indentation at its end."""
    *lines, suffix = trivia.split("\n")
    while lines and _OWNED_COMMENT.match(lines[-1] + "\n"):
        suffix = f"{lines.pop()}\n{suffix}"
    return trivia[: len(trivia) - len(suffix)], suffix


def _split_leading_comments(trivia: str) -> tuple[str, str]:
    """Split `trivia` after the comment lines at its start."""
    offset = 0
    while match := _OWNED_COMMENT.match(trivia, offset):
        offset = match.end()
    return trivia[:offset], trivia[offset:]
