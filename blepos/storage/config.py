"""Schema, validation and loading of `blepos.toml`, the service configuration."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field

from blepos.core.identity import (
    IdentityResolver,
    derive_irk_id,
    find_id_error,
    format_id_for_display,
    get_id_aliases,
    is_raw_irk_id,
    may_be_irk,
    normalize_identity,
    parse_irk,
    redact_secrets,
)
from blepos.core.ids import MAX_ID_CHARACTERS, is_address
from blepos.core.method import Model
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.receivers.espresense import Espresense as Espresense
from blepos.receivers.forwarded import ForwardedInput, get_shard_index
from blepos.receivers.openmqttgateway import OpenMqttGateway as OpenMqttGateway
from blepos.receivers.receiver import Receiver
from blepos.receivers.registry import MQTT_RECEIVER_TYPES, Receivers
from blepos.receivers.rig.receiver import SerialReceiver as Serial
from blepos.storage.model_file import read_model
from blepos.storage.site import read_site
from blepos.storage.toml import read_toml, suggest_name

MAX_SHARDS = 1000
DEFAULT_NOT_HOME_AFTER_S = 180.0

_DEFAULTS = Settings()
_RESTART_REQUIRED_KEYS = (
    "record",
    "mqtt",
    "serial",
    *MQTT_RECEIVER_TYPES,
    "home_assistant",
    "web",
    "logger",
    "node",
)
# A broker disconnects a client whose topic has a control character or a Unicode noncharacter.
_NONCHARACTERS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_TOPIC_LEVEL = re.compile(
    rf"(?!\$)[^/+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]"
    rf"{{1,{MAX_ID_CHARACTERS}}}"
)
_NAME_RULE = f"a name has 1 to {MAX_ID_CHARACTERS} printable characters, and no / + # $; change it"

_Timeout = Annotated[float, Meta(ge=2, le=86_400)]


class MqttConfig(Struct):
    """The `[mqtt]` table."""

    url: str = "mqtt://127.0.0.1:1883"
    prefix: str = "blepos"
    username: str | None = None
    password_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    requests: bool = False


class HomeAssistantConfig(Struct):
    """The `[home_assistant]` table."""

    prefix: str = "homeassistant"


class WebConfig(Struct):
    """The `[web]` table."""

    listen: str = "127.0.0.1:8080"
    token_file: str | None = None
    hosts: list[str] = field(default_factory=list)  # additional host names of the web UI
    read_token_file: str | None = None


class LoggerConfig(Struct):
    """The `[logger]` table."""

    listen: str


class HistoryConfig(Struct):
    """The `[history]` table."""

    file: str = "history.db"
    keep_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    max_mb: Annotated[float, Meta(ge=1, le=1e6)] = 500


class LearningConfig(Struct):
    """The `[learning]` table."""

    every_hours: Annotated[float, Meta(gt=0, le=8760)] = 6
    questions: bool = True
    question_interval_minutes: Annotated[float, Meta(ge=0.1, le=525_600)] = 180
    # Local hours: no question is asked from the first to the second.
    quiet_hours: tuple[Annotated[float, Meta(ge=0, le=24)], ...] = (21, 8)

    def __post_init__(self) -> None:
        if len(self.quiet_hours) not in (0, 2):
            raise ValueError("`quiet_hours` has a start and an end, such as [21, 8], or is []")

    @property
    def question_interval_s(self) -> float:
        return self.question_interval_minutes * 60


class NodeConfig(Struct):
    """The `[node]` table: one process of a multi-process site.

    `share` is a worker's shard index, or None for a gateway. `shares` is the shard count.
    """

    name: str
    share: Annotated[int, Meta(ge=0)] | None = None
    shares: Annotated[int, Meta(ge=1, le=MAX_SHARDS)] = 1


class TagConfig(Struct):
    """One entry of the `[tags]` table."""

    id: str | None = None
    irk: str | None = None
    away_after_s: _Timeout | None = None
    not_home_after_s: _Timeout | None = None

    @property
    def irk_bytes(self) -> bytes | None:
        """The tag's IRK, parsed from `irk` or from an ESPresense `id` that contains one."""
        text = self.id if not self.irk and is_raw_irk_id(self.id or "") else self.irk
        return parse_irk(text) if text else None

    @property
    def ids(self) -> list[str]:
        """Every id under which the tag can be reported, canonical id first. None holds a secret."""
        ids = get_id_aliases(normalize_identity(self.id)) if self.id else []
        return [*ids, *map(derive_irk_id, filter(None, [self.irk_bytes]))]


class PersonConfig(Struct):
    """One entry of the `[people]` table."""

    tags: list[str] = field(default_factory=list)  # names of listed tags


class _AbsentTags(dict[str, TagConfig]):
    """Sentinel type that distinguishes an absent `[tags]` table from an empty one."""


class Config(Receivers):
    """The contents of `blepos.toml`."""

    model: str | None = None
    site: str | None = None
    record: str | None = None
    interval: Annotated[float, Meta(ge=0, le=86_400)] = _DEFAULTS.interval_s
    wait_ms: Annotated[float, Meta(ge=1, le=1000)] = _DEFAULTS.wait_s * 1000
    away_after_s: _Timeout | None = None
    not_home_after_s: _Timeout | None = None
    track_unlisted: bool = False
    mqtt: MqttConfig = field(default_factory=MqttConfig)
    home_assistant: HomeAssistantConfig | None = None
    web: WebConfig | None = None
    logger: LoggerConfig | None = None
    history: HistoryConfig | None = None
    learning: LearningConfig | None = None
    node: NodeConfig | None = None
    tags: dict[str, TagConfig] = field(default_factory=_AbsentTags)
    people: dict[str, PersonConfig] = field(default_factory=dict)

    @property
    def has_receivers(self) -> bool:
        return bool(self.mqtt_receivers)

    @property
    def is_worker(self) -> bool:
        return self.node is not None and self.node.share is not None

    @property
    def broker_inputs(self) -> list[Receiver]:
        shard_index = self.node.share if self.node else None
        return [
            *self.mqtt_receivers.values(),
            *([] if shard_index is None else [ForwardedInput(shard_index)]),
        ]

    @property
    def has_inputs(self) -> bool:
        """Whether there is any input. A node that only records the site's history counts."""
        return bool(self.serial or self.broker_inputs or (self.node and self.history))

    @property
    def settings(self) -> Settings:
        tags = self.tags.values()
        return Settings(
            self.interval,
            self.wait_ms / 1000,
            self.away_after_s,
            names={tag.ids[0]: name for name, tag in self.tags.items()},
            track_unlisted=self.track_unlisted,
            track_fixed=isinstance(self.tags, _AbsentTags) and not self.tags,
            away_after_s_by_tag={tag.ids[0]: tag.away_after_s for tag in tags if tag.away_after_s},
        )

    @property
    def local_tag_names(self) -> list[str]:
        """The names of the listed tags in this process's shard."""
        return list(filter(self.is_local_tag, self.tags))

    @property
    def tags_by_person(self) -> dict[str, list[str]]:
        return {name: person.tags for name, person in self.people.items()}

    def is_local_tag(self, name: str) -> bool:
        """Return whether the listed tag `name` is in this process's shard."""
        node = self.node
        return not node or get_shard_index(self.tags[name].ids[0], node.shares) == node.share

    def get_owner(self, tag_name: str) -> str | None:
        """Return the name of the person who carries the tag `tag_name`, or None."""
        return next((name for name, person in self.people.items() if tag_name in person.tags), None)

    def get_not_home_after_s(self, tag_name: str) -> float:
        """Return how long the tag `tag_name` must be undetected before it is `not_home`.

        The default does not extend a configured `away_after_s`.
        """
        tag = self.tags[tag_name]
        return (
            tag.not_home_after_s
            or self.not_home_after_s
            or tag.away_after_s
            or self.away_after_s
            or DEFAULT_NOT_HOME_AFTER_S
        )

    def build_identities(self) -> IdentityResolver:
        ids = {id: tag.ids[0] for tag in self.tags.values() for id in tag.ids}
        return IdentityResolver(ids, [tag.irk_bytes for tag in self.tags.values() if tag.irk_bytes])

    def resolve_tag_id(self, name_or_id: str) -> str:
        """Return the id that reports of the tag `name_or_id` carry."""
        if name := self._find_tag_name(name_or_id):
            return self.tags[name].ids[0]
        if may_be_irk(name_or_id):  # as an id, the secret would be displayed and stored
            raise InputError("that tag's id looks like an IRK; list it under [tags], and name it")
        return normalize_identity(name_or_id)

    def add_tag(self, name_or_id: str) -> str:
        """Add `name_or_id` to `tags` unless it is listed, and return the tag's name.

        A new tag is named after its id as written, with any IRK redacted.
        """
        if name := self._find_tag_name(name_or_id):
            return name
        self.resolve_tag_id(name_or_id)  # rejects a bare IRK
        if error := _get_tag_id_error(tag := TagConfig(name_or_id)):
            raise InputError(f"--tag: {error}")
        self.tags = self.tags | {(name := format_id_for_display(name_or_id)): tag}
        return name

    def _find_tag_name(self, name_or_id: str) -> str | None:
        if name_or_id in self.tags:
            return name_or_id
        ids = get_id_aliases(normalize_identity(name_or_id))
        ids += [normalize_identity(f"irk:{name_or_id}")] * may_be_irk(name_or_id)
        return next((name for name, tag in self.tags.items() if set(ids) & set(tag.ids)), None)

    def get_filter_tag_id(self, serial: Serial) -> str | None:
        """Return the id of the only tag that the anchors on `serial` should report, if any."""
        return None if serial.filter is None else self.resolve_tag_id(serial.filter)

    def load_site_and_model(self) -> tuple[Site | None, Model | None]:
        """Return the site and the model. A site file's zones and names override the model's."""
        site = read_site(Path(self.site)) if self.site else None
        if not self.model:
            return site, derive_site_model(site) if site else None
        model = read_model(Path(self.model))
        try:
            model = model.adapt_to_site(site) if site else model
        except ValueError as error:
            raise InputError(f"{self.site}: {error}") from None
        return model.site, model

    def revert_restart_required_settings(self, running_config: Config) -> list[str]:
        """Reset the settings that a reload cannot change to their values in `running_config`.

        Returns the keys that differed.
        """
        changed_keys = [
            key
            for key in _RESTART_REQUIRED_KEYS
            if getattr(self, key) != getattr(running_config, key)
        ]
        for key in changed_keys:
            setattr(self, key, getattr(running_config, key))
        return changed_keys


def derive_site_model(site: Site) -> Model | None:
    """Return the model that serves `site` until one is trained: None with fewer than two zones."""
    zone_names = {anchor.zone for anchor in site.anchors.values()} - {None}
    return build_unsurveyed_model(site) if len(zone_names) > 1 else None


def read_config(path: Path) -> Config:
    """Read and validate the file at `path`, resolving relative paths against its directory."""
    config = read_toml(path, Config, _validate_config)
    for table, key, value in _iter_path_settings(config):
        setattr(table, key, str(path.parent / value))
    return config


def _iter_path_settings(config: Config) -> Iterator[tuple[object, str, str]]:
    """Yield the table, key and value of each setting that holds a path."""
    for table, keys in [
        (config, ("model", "site", "record")),
        (config.mqtt, ("password_file", "ca_file", "cert_file", "key_file")),
        (config.web, ("token_file", "read_token_file")),
        (config.history, ("file",)),
        *((serial, ("port",)) for serial in config.serial),
    ]:
        yield from ((table, key, value) for key in keys if (value := getattr(table, key, None)))


def validate_topic_prefix(prefix: str) -> Iterator[str]:
    """Yield an error message if `prefix` is not a valid MQTT topic prefix."""
    if len(prefix) > MAX_ID_CHARACTERS or not all(map(_TOPIC_LEVEL.fullmatch, prefix.split("/"))):
        yield f"the prefix {prefix!r} is not a topic; use words with / between them, and no + # $"


def _validate_config(config: Config) -> Iterator[str]:
    """Yield a message for each semantic error in `config`, prefixed with its key."""
    for key in ("mqtt", *MQTT_RECEIVER_TYPES, "home_assistant"):
        if (prefix := getattr(getattr(config, key), "prefix", None)) is not None:
            yield from (f"{key}.prefix: {error}" for error in validate_topic_prefix(prefix))
    for _, key, value in _iter_path_settings(config):
        if "\0" in value:
            yield f"{key}: {value!r} is not a path; write it between single quotes"
    yield from validate_tags(config.tags)
    yield from validate_people(config.people, config.tags)
    for number, serial in enumerate(config.serial, start=1):
        if serial.filter is not None and (error := _get_filter_error(serial.filter, config.tags)):
            yield f"serial[{number}].filter: {error}"
    if config.mqtt.password_file and not config.mqtt.username:
        yield "mqtt.username: missing, though there is a password_file; add it"
    if config.mqtt.key_file and not config.mqtt.cert_file:
        yield "mqtt.cert_file: missing, though there is a key_file; add it"
    if node := config.node:
        if not _TOPIC_LEVEL.fullmatch(node.name):
            yield f"node.name: {_NAME_RULE}"
        if node.share is None and node.shares > 1:
            yield "node.share: missing, though there are shares; add it, or remove those"
        if (node.share or 0) >= node.shares:
            yield f"node.share: counts from 0, so must be below node.shares, {node.shares}"


def _get_filter_error(filter: str, tags: dict[str, TagConfig]) -> str | None:
    tag = tags.get(filter, TagConfig(filter))
    if is_address(normalize_identity(tag.id or "")):
        return None
    remedy = (
        suggest_name(filter, tags) if tags and filter not in tags else "give its id under [tags]"
    )
    return f"{format_id_for_display(filter)!r} is not an address or a tag with one; {remedy}"


def validate_tags(tags: dict[str, TagConfig]) -> Iterator[str]:
    """Yield an error message for each invalid name and each invalid or duplicate id in `tags`."""
    names_by_id: dict[str, str] = {}
    for name, tag in tags.items():
        if not _TOPIC_LEVEL.fullmatch(name):
            yield f"tags.{name!r}: {_NAME_RULE}"
        if not (tag.id or tag.irk):
            yield f"tags.{name}.id: missing; give it an id, or else tags.{name}.irk"
        elif error := _get_tag_id_error(tag):
            yield f"tags.{name}{'.id' * bool(tag.id and not tag.irk)}: {error}"
        elif conflicting_names := {names_by_id.setdefault(id, name) for id in tag.ids} - {name}:
            yield f"tags.{name}.id: the same as that of {min(conflicting_names)}; remove one"


def validate_people(people: dict[str, PersonConfig], tags: dict[str, TagConfig]) -> Iterator[str]:
    """Yield an error message for each invalid name and each unknown or shared tag in `people`."""
    owners: dict[str, str] = {}
    for name, person in people.items():
        if not _TOPIC_LEVEL.fullmatch(name):
            yield f"people.{name!r}: {_NAME_RULE}"
        for tag in person.tags:
            if tag not in tags:
                remedy = suggest_name(tag, tags) if tags else "list it there first"
                yield f"people.{name}.tags: {redact_secrets(tag)!r} is not under [tags]; {remedy}"
            elif (owner := owners.setdefault(tag, name)) != name:
                yield f"people.{name}.tags: {owner} carries {tag!r} too; give it to one person"


def _get_tag_id_error(tag: TagConfig) -> str | None:
    try:
        ids = tag.ids
    except ValueError as error:
        return str(error)
    if may_be_irk(tag.id or ""):  # as an id, the secret would be displayed and stored
        return "looks like an IRK; write it as irk = ..."
    if not (ids and 0 < len(ids[0]) <= MAX_ID_CHARACTERS):
        return f"give it 1 to {MAX_ID_CHARACTERS} characters"
    return find_id_error(tag.id or "")
