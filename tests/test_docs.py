"""Tests that the documentation's links resolve, references are complete and examples parse."""

import re
import shlex

import msgspec
import pytest
from msgspec.inspect import StructType, type_info

from blepos.cli import COMMANDS, _build_parser
from blepos.core.people import PersonState
from blepos.core.records import Position
from blepos.core.site import Site
from blepos.receivers.motion import MotionMessage
from blepos.receivers.readings import Reading
from blepos.research.methods.registry import METHODS
from blepos.service.learning.questions import Question
from blepos.service.learning.scheduler import LearningStatus
from blepos.service.rig.operations import REQUEST_TYPES
from blepos.service.topics import AnchorHealth, Health, Occupancy, ZoneEvent
from blepos.sim.faults import ALL_FAULTS
from blepos.storage.config import Config, read_config
from blepos.storage.site import read_site
from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "models/README.md"]
FENCED_CODE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read_doc(name):
    return (ROOT / "docs" / name).read_text()


def read_prose(page):
    return FENCED_CODE.sub("", page.read_text())


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_links(page):
    targets = re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)#"]*)#?([^)"]*)[)"]', read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def find_undocumented(names, text):
    """Return the `names` that appear in no code span or code block of `text`."""
    assert names
    code = " ".join(re.findall(r"`+([^`]+)`+", text))
    return sorted(set(names) - set(re.findall(r"[\w-]+", code)))


def iter_field_names(info):
    """Yield the serialised field names of the type `info`, recursively."""
    if isinstance(info, StructType):
        for field in info.fields:
            yield field.encode_name
            yield from iter_field_names(field.type)
    for inner in ("item_type", "value_type"):
        if hasattr(info, inner):
            yield from iter_field_names(getattr(info, inner))
    for inner in getattr(info, "types", ()):
        yield from iter_field_names(inner)


def find_in_source(pattern):
    texts = (path.read_text() for path in (ROOT / "blepos").rglob("*.py"))
    return {match for text in texts for match in re.findall(pattern, text)}


@for_each_page
def test_links_and_anchors_resolve(page):
    for target, anchor in get_links(page):
        assert target.exists()
        assert not anchor or anchor in get_heading_anchors(target), f"{target.name}#{anchor}"


def test_readme_links_to_every_page():
    assert {*ROOT.glob("docs/*.md")} <= {target for target, _ in get_links(ROOT / "README.md")}


@for_each_page
def test_files_referenced_by_page_exist(page):
    pattern = r"(?<![\w/])(?:tools|systemd|models|blueprints|\.ci)/[\w/.-]*\w"
    assert [
        path for path in re.findall(pattern, read_prose(page)) if not (ROOT / path).exists()
    ] == []


def test_pages_referenced_by_code_exist():
    files = [*ROOT.glob("blepos/**/*.py"), *ROOT.glob("tools/**/*.py"), *ROOT.glob("systemd/*")]
    referenced_pages = {
        page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())
    }
    assert referenced_pages
    assert [page for page in referenced_pages if not (ROOT / page).exists()] == []


def test_every_command_is_in_its_reference():
    entries = re.findall(r"^(?:## .*|\| `\w+`)", read_doc("commands.md"), re.MULTILINE)
    assert find_undocumented(COMMANDS, "\n".join(entries)) == []


@for_each_page
def test_documented_commands_parse(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"^(?: {4}|sudo )?blepos ([a-z]+ .*)", text, re.MULTILINE):
        if line.split()[0] in COMMANDS:
            arguments = shlex.split(re.sub(r"[][&]", "", line), comments=True)
            _build_parser(arguments).parse_args(arguments)


def test_the_simulators_help_lists_every_fault(capsys):
    arguments = ["simulate", "--help"]
    with pytest.raises(SystemExit):
        _build_parser(arguments).parse_args(arguments)
    assert set(ALL_FAULTS) <= set(re.findall(r"^  (\S+) ", capsys.readouterr().out, re.MULTILINE))


def test_every_key_is_in_its_reference():
    service, _, site = read_doc("configuration.md").partition("\n## `site.toml`")
    service += read_doc("rig-reference.md") + read_doc("sharding.md")
    assert find_undocumented([*iter_field_names(type_info(Config))], service) == []
    # Derived from `replaces`.
    assert find_undocumented([*iter_field_names(type_info(Site))], site) == ["retired"]


def test_documented_configuration_examples_parse(tmp_path):
    service, *others, site = (text for _, text in FENCED_CODE.findall(read_doc("configuration.md")))
    for read, text in [*((read_config, text) for text in (service, *others)), (read_site, site)]:
        (path := tmp_path / "example.toml").write_text(text)
        read(path)


def test_every_topic_and_request_is_in_its_reference():
    topic_segments = find_in_source(r'f"\{[\w.]*(?:prefix|_own)\}/(\w+)')
    assert {"position", "available", "learning", "scanners"} <= topic_segments
    requests = find_in_source(r'requests\.register_handler\("(\w+)"')
    assert find_undocumented(requests, read_doc("mqtt.md")) == []
    reference = read_doc("mqtt.md") + read_doc("sharding.md")
    assert find_undocumented([*topic_segments, "reload", *REQUEST_TYPES], reference) == []


@pytest.mark.parametrize(
    "payload",
    [
        Position,
        ZoneEvent,
        Occupancy,
        AnchorHealth,
        Health,
        LearningStatus,
        Reading,
        Question,
        PersonState,
        MotionMessage,
    ],
)
def test_every_field_of_a_payload_is_in_its_reference(payload):
    assert find_undocumented([*iter_field_names(type_info(payload))], read_doc("mqtt.md")) == []


def test_documented_payloads_parse():
    position, question, reading = (
        code for kind, code in FENCED_CODE.findall(read_doc("mqtt.md")) if kind == "json"
    )
    assert [*msgspec.json.decode(position)] == [*Position.__struct_fields__]
    assert msgspec.json.decode(question, type=Question)
    assert msgspec.json.decode(reading, type=Reading)


def test_every_drop_reason_is_documented():
    assert find_undocumented(find_in_source(r'dropped\["(\w+)"'), read_doc("limits.md")) == []


def test_every_method_and_parameter_is_described():
    parameters = [name for method in METHODS.values() for name in method.__struct_fields__]
    assert find_undocumented([*METHODS, *parameters], read_doc("research.md")) == []
