"""Schema and parser for the supported subset of ESPresense-companion's `config.yaml`.

Invalid input raises `ValueError`.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
import yaml
from msgspec import Struct, field

from blepos.core.ids import normalize_name
from blepos.core.site import MAX_COORDINATE_M

MAX_BYTES = 250_000
MAX_VALUES = 100_000  # after expanding YAML aliases

_NULL_TAG, _MERGE_TAG = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_BUILT_IN_REASON = "blepos has its own way to find positions and calibrate"
_UNSUPPORTED_KEY_REASONS = {
    "gps": "blepos gives no latitude or longitude",
    "history": "add [history] to keep one here",
    **dict.fromkeys(
        ("optimization", "locators", "weighting", "filtering", "timeout"), _BUILT_IN_REASON
    ),
}


class NamedEntry(Struct):
    """An entry with an optional `id` and `name`, both normalised on creation."""

    id: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        self.id, self.name = (
            normalize_name(" ".join(text.split())) for text in (self.id, self.name)
        )

    @property
    def label(self) -> str:
        return self.name or self.id


class Room(NamedEntry):
    points: list[list[str]] = []


class Floor(NamedEntry):
    bounds: list[list[str]] = []
    rooms: list[Room] = []


class Node(NamedEntry):
    point: list[str] = []
    floors: list[str] = []
    enabled: str = "true"
    stationary: str = "true"

    @property
    def floor_aliases(self) -> set[str]:
        """The entries of `floors`, which the companion compares without case."""
        return {name.strip().lower() for name in self.floors}


class Mqtt(Struct):
    host: str = ""
    port: str = ""
    ssl: str = "false"
    insecure: str = "false"
    ca_cert_path: str = ""
    username: str = ""
    password: str = ""
    discovery_topic: str = "homeassistant"


class Map(Struct):
    flip_x: str = "false"
    flip_y: str = "true"


class CompanionConfig(Struct):
    """The companion's configuration.

    Every scalar is a string, as in the companion's own parser: a room may be named `No` or `1.10`.
    """

    floors: list[Floor] = []
    nodes: list[Node] = []
    devices: list[NamedEntry] = []
    exclude_devices: list[NamedEntry] = []
    away_timeout: str = "120"
    mqtt: Mqtt = field(default_factory=Mqtt)
    map: Map = field(default_factory=Map)


class _Loader(yaml.SafeLoader):
    """A YAML loader that resolves only nulls and merge keys, leaving other scalars as strings."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL_TAG, _MERGE_TAG)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_companion(data: bytes, notes: list[str]) -> CompanionConfig:
    """Parse `data`, appending a warning to `notes` for each unsupported setting."""
    tables = _load_yaml(data, notes)
    if not isinstance(tables, dict) or not tables.keys() & {"floors", "nodes"}:
        raise ValueError("it has no `floors` or `nodes`; give ESPresense-companion's config.yaml")
    keys_by_reason: dict[str, list[str]] = {}
    for key in tables:
        if key not in CompanionConfig.__struct_fields__:
            keys_by_reason.setdefault(
                _UNSUPPORTED_KEY_REASONS.get(key, "blepos has no such setting"), []
            ).append(str(key))
    notes += [f"{', '.join(keys)}: {reason}" for reason, keys in keys_by_reason.items()]
    try:
        return msgspec.convert(tables, CompanionConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}; compare it with the companion's example") from None


def is_true(text: str) -> bool:
    return text.strip().lower() in ("true", "yes", "y", "on")


def parse_point(texts: list[str], dimension_count: int, context: str) -> list[float]:
    """Return the first `dimension_count` coordinates in `texts`, in metres.

    Extra values are ignored, as in the companion. `context` prefixes the error message.
    """
    try:
        coordinates = [float(text) for text in texts[:dimension_count]]
    except ValueError:
        coordinates = []
    if len(coordinates) < dimension_count or not all(
        abs(coordinate) <= MAX_COORDINATE_M / 2 for coordinate in coordinates
    ):
        axis_names = ", ".join("xyz"[:dimension_count])
        raise ValueError(
            f"{context}: [{', '.join(texts)[:60]}] is no point; write [{axis_names}] in metres"
        )
    return coordinates


def _load_yaml(data: bytes, notes: list[str]) -> Any:
    if len(data) > MAX_BYTES:
        raise ValueError(f"over the limit of {MAX_BYTES:,} bytes; give the companion's config.yaml")
    try:
        loader = _Loader(data.decode(json.detect_encoding(data)))
        if not (root := loader.get_single_node()):
            return None
        for node_count, node in enumerate(_walk_nodes(root)):
            if node_count > MAX_VALUES:
                raise ValueError(f"its aliases stand for over {MAX_VALUES:,} values; use fewer")
            notes += _normalize_node(node)
        return _remove_nulls(loader.construct_document(root))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line_number}: not valid YAML; save it as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:  # str(error) quotes the line, which may hold a password
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "check its quotes and brackets, and indent with spaces"
        raise ValueError(
            f"line {line_number}: not valid YAML ({error.problem}); {remedy}"
        ) from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: it holds control characters; check the file") from None
    except RecursionError:
        raise ValueError("not valid YAML: nested too deeply; check the file") from None


def _walk_nodes(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else [item]:
                yield from _walk_nodes(child)


def _normalize_node(node: yaml.Node) -> Iterator[str]:
    """Retag `node` as a string, sequence or mapping, and yield a warning for each lost value."""
    line_number = node.start_mark.line + 1
    if isinstance(node, yaml.ScalarNode) and node.tag.startswith("!"):
        yield (
            f"line {line_number}: a value given by {node.tag} is not in this file; fill it in "
            "yourself"
        )
        node.tag = _NULL_TAG
    elif node.tag not in (_NULL_TAG, _MERGE_TAG):
        tag_names = {yaml.ScalarNode: "str", yaml.SequenceNode: "seq", yaml.MappingNode: "map"}
        node.tag = f"tag:yaml.org,2002:{tag_names[type(node)]}"
    if isinstance(node, yaml.MappingNode):
        key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key in (key for key, count in key_counts.items() if count > 1):
            yield (
                f"{key}: given twice in the table at line {line_number}, and only the last one "
                "counts"
            )


def _remove_nulls(value: Any) -> Any:
    """Return `value` without nulls, so that an empty `host:` equals an absent `host`."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):  # a missing coordinate must not shift the later ones
        items = ["" if item is None else _remove_nulls(item) for item in value]
        return [item for item in items if item != ""] if dict in map(type, items) else items
    return value
