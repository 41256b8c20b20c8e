"""Random edits and undos of one document, written in random mixtures of TOML's forms."""

import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest
import tomlkit

from blepos.application.change_log import Change, TextChange, invert_change
from blepos.core.site import Wall
from blepos.storage.edits import config, site
from blepos.storage.edits.toml_editor import TomlEditor, parse_toml
from blepos.storage.edits.toml_syntax import Container, list_comments, parse_document

PATH = Path("site.toml")
DATA = {
    "name": "a # b",
    "plan": {"image": "p.png", "metres_per_pixel": 0.1},
    "anchors": {name: {"zone": "hall", "x": n, "y": 1} for n, name in enumerate("abc")},
    "zones": {
        name: {"polygon": [[n, 0], [n + 4, 0], [n + 4, 4], [n, 4]]}
        for n, name in ((0, "hall"), (4, "den"))
    },
    "walls": [{"line": [[n, 10], [n, 14]], "loss_db": 3} for n in range(3)],
    "tags": {name: {"id": name, "away_after_s": 9} for name in ("keys", "cat", "my.phone")},
    "history": {"keep_days": 3, "max_mb": 5},
}
WALLS = [msgspec.convert(wall, Wall) for wall in DATA["walls"]]
# Each edit, the prefixes of the comments that it removes, and the paths that it renames.
EDITS = [
    (config.PutTag('f."]', was="keys"), (), {"tags/keys": 'tags/f."]'}),
    (config.PutTag("dog", id="4"), (), {}),
    (config.PutTag("cat", was="cat", away_after_s=20, owner="Ann"), (), {}),
    (config.RemoveTag("my.phone"), ("tags/my.phone",), {}),
    (config.RemoveTag("keys"), ("tags/keys",), {}),
    (site.PutAnchor("a", x=2, y=3, name="door"), (), {}),
    (site.PutAnchor("d", x=2, y=3), (), {}),
    (site.PutAnchor("b", zone=None), ("anchors/b/zone",), {}),
    (site.RemoveAnchor("c"), ("anchors/c",), {}),
    (site.ReplaceAnchor("a", "n"), (), {"anchors/a": "anchors/n"}),
    (site.PutZone("lobby", was="hall"), (), {"zones/hall": "zones/lobby"}),
    (site.PutZone("den", [(4, 0), (9, 0), (8, 4), (4, 4), (3, 2)], was="den"), (), {}),
    (site.RemoveZone("den"), ("zones/den",), {}),
    (site.PutWall([(7, 7), (8, 8)]), (), {}),
    (site.PutWall([(1, 10), (1, 15)], was=WALLS[1]), (), {}),
    (site.RemoveWall(WALLS[2]), ("walls/2",), {}),
    (site.PutFloor("up", 3, first="down"), (), {"plan": "floors/down/plan"}),
    (site.TransformPlan(scale_factor=2), (), {}),
    (site.RemovePlan(), ("plan",), {}),
]


class DocumentWriter:
    """Writes `DATA` in forms that `rng` selects. Each comment is the path of its entry."""

    def __init__(self, rng):
        self.rng, self.sections = rng, []

    def write_document(self):
        body = self.write_body(DATA, ())
        text = "# standalone\n\n" + body + "".join(self.sections) + "\n# standalone"
        return text.replace("\n", self.rng.choice(["\n", "\r\n"]))

    def write_body(self, table, path):
        lines = []
        for key, value in table.items():
            is_array = isinstance(value, list) and isinstance(value[0], dict)
            if (is_array or isinstance(value, dict)) and self.rng.random() < 0.5:
                for index, item in enumerate(value) if is_array else [(None, value)]:
                    self.write_section(item, (*path, key, index) if is_array else (*path, key))
            else:
                lines += self.write_pairs((key,), value, (*path, key))
        return "".join(f"{above}{pair}{beside}" for above, pair, beside in lines)

    def write_section(self, table, path):
        name = ".".join(json.dumps(key) for key in path if isinstance(key, str))
        header = f"[[{name}]]" if isinstance(path[-1], int) else f"[{name}]"
        above, _, beside = self.add_comments("", path)
        self.sections.append(
            self.rng.choice(["", "\n", "\n# standalone\n\n"]) + above + header + beside
        )
        index = len(self.sections) - 1
        body = self.write_body(table, path)
        self.sections[index] += body

    def write_pairs(self, keys, value, path):
        if isinstance(value, dict) and self.rng.random() < 0.4:  # dotted keys
            items = value.items()
            return [pair for k, v in items for pair in self.write_pairs((*keys, k), v, (*path, k))]
        key_text = ".".join(json.dumps(key) if "." in key else key for key in keys)
        return [self.add_comments(f"{key_text} = {self.write_value(value, path)}", path)]

    def write_value(self, value, path):
        if isinstance(value, dict):
            pairs = [p for k, v in value.items() for p in self.write_pairs((k,), v, (*path, k))]
            if self.rng.random() < 0.7:
                return "{ " + ", ".join(pair for _, pair, _ in pairs) + " }"
            return "{\n" + "".join(f"{a}  {pair},{b}" for a, pair, b in pairs) + "}"
        if isinstance(value, list) and isinstance(value[0], list | dict):
            items = [
                self.add_comments(self.write_value(item, (*path, index)), (*path, index))
                for index, item in enumerate(value)
            ]
            if self.rng.random() < 0.3:
                return "[" + ", ".join(item for _, item, _ in items) + "]"
            return "[\n" + "".join(f"{a}  {item},{b}" for a, item, b in items) + "]"
        return json.dumps(value)

    def add_comments(self, text, path):
        comment = f"# {'/'.join(map(str, path))}\n"
        return self.rng.choice(["", comment]), text, self.rng.choice(["\n", f"  {comment}"])


def list_misplaced_comments(text, renames):
    """Return the comments of `text` that are not above or beside the entry that they name."""

    def iter_comments(container, path):
        for index, entry in enumerate(container.entries):
            entry_path = path + ((index,) if container.is_array else entry.keys)
            for comment in list_comments(entry.prefix + entry.separator + entry.line_end):
                yield comment[2:], "/".join(map(str, entry_path))
            if isinstance(entry.value, Container):
                yield from iter_comments(entry.value, entry_path)

    def rename_path(path):
        return next(
            (new + path[len(old) :] for old, new in renames.items() if path.startswith(old)), path
        )

    return [
        (comment, path)
        for comment, path in iter_comments(parse_document(normalize_text(text)), ())
        # The comment above a removed dotted key passes to the next key of the same table.
        if rename_path(comment) != path and comment != "anchors/b/zone"
    ]


def normalize_text(text):
    return text.replace("\r\n", "\n") + "\n"


def count_comments(text, excluded_prefixes=()):
    comments = list_comments(normalize_text(text))
    return Counter(comment for comment in comments if not comment[2:].startswith(excluded_prefixes))


def apply_edit(text, edit):
    relabel = edit.apply(editor := TomlEditor(text))
    assert editor.data == parse_toml(editor.text)
    return Change({PATH: TextChange(text, editor.text, tuple(editor.moves))}, relabel)


@pytest.mark.parametrize("seed", range(12))
def test_edit_and_its_undo_keep_each_comment_with_its_entry(seed):
    rng = random.Random(seed)
    for edit, removed_prefixes, renames in EDITS:
        text = DocumentWriter(rng).write_document()
        assert parse_toml(text) == DATA
        after = (change := apply_edit(text, edit)).files[PATH].after
        assert count_comments(after, removed_prefixes) == count_comments(text, removed_prefixes)
        assert list_misplaced_comments(after, renames) == []
        assert ("\r\n" in after) == ("\r\n" in text)
        assert parse_toml(after) == parse_toml(
            apply_edit(tomlkit.dumps(DATA), edit).files[PATH].after
        )

        # An unrelated edit forces the undo to merge, rather than restore the earlier text.
        current = apply_edit(after, site.RenameSite("other")).files[PATH].after
        undone = invert_change(change, {PATH: current}).files[PATH].after
        assert {k: v for k, v in parse_toml(undone).items() if v} == DATA | {"name": "other"}
        assert count_comments(undone, ("anchors/b/zone",)) == count_comments(
            text, ("anchors/b/zone",)
        )
        assert count_comments(undone).keys() == count_comments(text).keys()
        assert list_misplaced_comments(undone, {}) == []


@pytest.mark.parametrize("seed", range(20))
def test_disabled_table_is_restored_with_its_comments(seed):
    text = DocumentWriter(random.Random(seed)).write_document()
    edits = config.ToggleComponent("history", False), config.RemoveTag("my.phone")
    after = text
    for edit in edits:
        after = apply_edit(after, edit).files[PATH].after
    assert "history" not in parse_toml(after)
    after = apply_edit(after, config.ToggleComponent("history", True)).files[PATH].after
    assert parse_toml(after)["history"] == DATA["history"]
    assert count_comments(after) == count_comments(text, ("tags/my.phone",))
