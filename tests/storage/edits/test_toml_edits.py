"""Comment-preserving edits of user-written files, in each of TOML's table syntaxes."""

import re

import pytest

from blepos.core.site import Wall
from blepos.errors import InputError
from blepos.storage.edits.config import (
    PutTag,
    RemovePerson,
    RemoveTag,
    RenamePerson,
    ToggleComponent,
)
from blepos.storage.edits.site import (
    PutAnchor,
    PutDoor,
    PutFloor,
    PutWall,
    PutZone,
    RemoveAnchor,
    RemoveFloor,
    RemovePlan,
    RemoveWall,
    ReplaceAnchor,
    TransformPlan,
)
from blepos.storage.edits.toml_editor import TomlEditor, parse_toml

TAGS_TOML = """# of a
[tags.a]  # beside a
id = "1"

# of b
[tags.b]
id = "2"

# last
"""
TAGS_TOML_VARIANTS = [
    TAGS_TOML,
    TAGS_TOML.replace("\n", "\r\n"),
    TAGS_TOML.replace("\n", "\r"),
    TAGS_TOML.replace("# of b", "[espresense]\n# of b"),
    '[tags.a]\nid = "1"\n[tags.b]\nid = "2"',
    '[tags]\na = { id = "1" }\nb = { id = "2" }\n',
    '[tags]\na.id = "1"\nb.id = "2"\n',
    'tags = { a = { id = "1" }, b = { id = "2" } }\n',
    'tags.a.id = "1"\ntags.b.id = "2"\n',
]
SITE_TOML = '''# The house.
name = """
[not.a.heading]
"""

# of plan
[plan]  # beside plan
image = "p.png"
metres_per_pixel = 0.1

# ---- Anchors ----

# of anchors.a
[anchors.a]  # beside anchors.a
x = 1  # by the door
y = 2
# z = 3

# of anchors.b
[anchors.b]
x = 5
y = 2

# of zones.hall
[zones.hall]
polygon = [
  [0, 0],  # the front door
  [4, 0],
  [4, 4]
]

# of walls
[[walls]]
line = [[0, 0], [4, 0]]
'''


def apply_edits(text, *edits):
    for edit in edits:
        edit.apply(editor := TomlEditor(text))
        text = editor.text
        assert editor.data == parse_toml(text)
    return text


def find_commented_headers(text):
    """Return (NAME, header) for each `# of NAME` comment in `text` and the header below it."""
    return re.findall(r"# of (\S+)\r?\n\[+([^\]]+)", text)


@pytest.mark.parametrize("text", TAGS_TOML_VARIANTS, ids=range(len(TAGS_TOML_VARIANTS)))
def test_tag_edits_preserve_unrelated_comments(text):
    a, b = {"id": "1"}, {"id": "2"}
    for edits, tags in [
        ([PutTag('c."]', id="3")], {"a": a, "b": b, 'c."]': {"id": "3"}}),
        ([PutTag('c."]', was="a")], {'c."]': a, "b": b}),
        ([PutTag("b", was="b", away_after_s=9)], {"a": a, "b": b | {"away_after_s": 9}}),
        ([RemoveTag("a")], {"b": b}),
        ([RemoveTag("a"), RemoveTag("b")], {}),
        ([RemoveTag("a"), RemoveTag("b"), PutTag("b", id="2")], {"b": b}),
    ]:
        after = apply_edits(text, *edits)
        assert parse_toml(after) == parse_toml(text) | {"tags": tags}
        assert ("# last" in after) == ("# last" in text)
        assert len(set(re.findall(r"\r\n?|\n", after + text))) == 1


def test_renamed_table_keeps_its_position():
    assert apply_edits(TAGS_TOML, PutTag("c", was="a")) == TAGS_TOML.replace("tags.a", "tags.c")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_comments_remain_attached_to_their_tables(line_end):
    text = SITE_TOML.replace("\n", line_end)
    with_anchor = apply_edits(text, PutAnchor("c", x=3, y=3))
    new = "[anchors.c]\nx = 3\ny = 3\n\n# of zones"
    assert with_anchor == SITE_TOML.replace("# of zones", new).replace("\n", line_end)

    with_floors = apply_edits(
        with_anchor, PutFloor("up", 3, first="down"), TransformPlan("down", 2)
    )
    assert find_commented_headers(with_floors) == [
        ("plan", "floors.down.plan"),
        *find_commented_headers(text)[1:],
    ]
    assert re.findall("#.*", with_floors) == re.findall("#.*", text)
    assert "x = 2  # by the door" in with_floors

    removed = apply_edits(with_floors, RemoveAnchor("A"))
    removed_comments = {*re.findall("#.*\\S", text)} - {*re.findall("#.*\\S", removed)}
    assert removed_comments == {"# of anchors.a", "# beside anchors.a", "# by the door", "# z = 3"}
    assert set(re.findall(r"\r?\n", removed)) == {line_end}


@pytest.mark.parametrize("plan", ['[plan]  # mine\nimage = "p"\n', 'plan = { image = "p" }\n'])
def test_plan_is_moved_to_first_floor_or_removed(plan):
    text = f'name = "x"\n{plan}\n# anchors\n[anchors.a]\nz = 1  # low\n'
    after = apply_edits(text, PutFloor("up", 3, first="down"))
    assert parse_toml(after)["floors"]["down"] == {"z": 0, "plan": {"image": "p"}}
    assert after.count("#") == text.count("#")
    after = apply_edits(text, RemovePlan(), PutAnchor("A", z=1.5))
    assert after == 'name = "x"\n\n# anchors\n[anchors.a]\nz = 1.5  # low\n'


@pytest.mark.parametrize("walls", ["", "walls = []\n", "walls = [{ line = [[0, 0], [9, 9]] }]\n"])
def test_walls_are_added_changed_and_removed(walls):
    old = parse_toml(walls).get("walls", [])
    first, second = (Wall([(0, 0), (n, 1)]) for n in (1, 2))
    edits = [PutWall(first.line), PutWall(second.line), PutWall(was=second, loss_db=9)]
    after = apply_edits(walls, *edits, RemoveWall(first))
    assert parse_toml(after)["walls"] == [*old, {"line": [[0, 0], [2, 1]], "loss_db": 9}]


def test_disabled_component_keeps_its_settings():
    text = "# mine\n[history]\nkeep_days = 1  # no longer\n\nmax_mb = 5\n\n[learning]\n"
    off = apply_edits(text, ToggleComponent("history", False), ToggleComponent("learning", False))
    assert parse_toml(off) == {}
    assert (
        apply_edits(off, ToggleComponent("history", True), ToggleComponent("learning", True))
        == text
    )


def test_replacement_anchor_inherits_all_settings():
    anchors = parse_toml(apply_edits(SITE_TOML, ReplaceAnchor("a", "n"), ReplaceAnchor("n", "m")))[
        "anchors"
    ]
    assert (anchors["m"], anchors["n"]) == ({"x": 1, "y": 2, "replaces": "n"}, {"replaces": "a"})
    with pytest.raises(InputError, match="in the site already"):
        apply_edits(SITE_TOML, ReplaceAnchor("a", "b"))


def test_renamed_inline_entry_keeps_its_position_and_comments():
    text = (
        '[tags]\n# blue fob\nkeys = { id = "c0:de:00:00:00:01" }  # battery changed in May\n'
        '# the cat\ncat = { id = "fe:d7:ce:a7:5c:be" }\n'
    )
    assert apply_edits(text, PutTag("fob", was="keys")) == text.replace("keys =", "fob =")


def test_table_moved_into_inline_table_keeps_its_comments():
    text = 'name = "x"\nfloors = {}\n\n# scanned\n[plan]\nimage = "p"  # in May\n'
    after = apply_edits(text, PutFloor("up", 3, first="down"))
    assert parse_toml(after)["floors"]["down"] == {"z": 0, "plan": {"image": "p"}}
    assert re.findall("#.*", after) == ["# scanned", "# in May"]


def test_people_follow_renamed_reassigned_and_removed_tags():
    text = apply_edits(TAGS_TOML, PutTag("a", was="a", owner="Ann"), PutTag("b", "b", owner="Ann"))
    for edits, expected in [
        ([PutTag("c", was="a")], {"Ann": ["c", "b"]}),
        ([PutTag("c", was="a", owner="Bo")], {"Ann": ["b"], "Bo": ["c"]}),
        ([RemoveTag("a"), RenamePerson("Anna", "Ann")], {"Anna": ["b"]}),
        ([RemoveTag("a"), PutTag("b", was="b", owner=None)], {}),
        ([RemovePerson("Ann")], {}),
    ]:
        people = parse_toml(apply_edits(text, *edits)).get("people", {})
        assert {name: person["tags"] for name, person in people.items()} == expected


def test_doors_follow_their_wall():
    walls = [Wall([(0, 0), (4, 0)]), Wall([(4, 0), (4, 4)])]
    doors = [PutDoor(at) for at in ((2, 0), (4, 0), (4, 2))]
    text = apply_edits("", *(PutWall(wall.line) for wall in walls), *doors)

    def list_doors(edit):
        return [door["at"] for door in parse_toml(apply_edits(text, edit))["doors"]]

    assert list_doors(RemoveWall(walls[0])) == [[4, 0], [4, 2]]
    assert list_doors(PutWall([(0, 1), (4, 1)], was=walls[0])) == [[2, 1], [4, 0], [4, 2]]
    with pytest.raises(InputError, match="moved or removed"):
        apply_edits(text, RemoveWall(walls[0]), RemoveWall(walls[0]))


@pytest.mark.parametrize(
    ("zone", "x", "expected"),
    [
        ("hall", 3.5, "hall"),
        ("hall", 6, "den"),
        ("den", 8.2, "den"),
        ("den", 12, None),
        ("shed", 12, "shed"),
    ],
)
def test_moved_anchor_gets_zone_of_its_new_position(zone, x, expected):
    den = PutZone("den", [(4, 0), (8, 0), (8, 4), (4, 4)])
    text = apply_edits(SITE_TOML, den, PutAnchor("a", zone=zone), PutAnchor("a", x=x))
    assert parse_toml(text)["anchors"]["a"].get("zone") == expected


def test_anchor_without_coordinates_does_not_block_removal_of_floor():
    text = apply_edits(SITE_TOML, PutFloor("up", 3, first="down"), PutAnchor("c", floor="up"))
    site = parse_toml(apply_edits(text, RemoveFloor("up")))
    assert ([*site["floors"]], site["anchors"]["c"]) == (["down"], {})
