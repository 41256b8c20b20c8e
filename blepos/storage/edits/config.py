"""The edits that the web UI can apply to `blepos.toml`."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from blepos.core.identity import may_be_irk
from blepos.errors import InputError
from blepos.storage.edits.names import resolve_entry, validate_name
from blepos.storage.edits.toml_editor import TomlEditor

_Timeout = Annotated[float, Meta(ge=2, le=86_400)]


class _Edit(Struct, tag_field="edit", forbid_unknown_fields=True):
    pass


class PutTag(_Edit, tag="tag"):
    """Adds a tag, or updates the tag named `was`, whose id and IRK are kept unless given.

    `owner` is the person who carries it, or None for a pet or a thing.
    """

    name: str
    was: str | None = None
    id: str | None = None
    irk: str | None = None
    away_after_s: _Timeout | UnsetType | None = UNSET
    not_home_after_s: _Timeout | UnsetType | None = UNSET
    owner: str | UnsetType | None = UNSET

    def apply(self, config: TomlEditor) -> None:
        if not (self.was or self.id or self.irk):
            raise InputError("give the tag's address or id, or else its IRK")
        if may_be_irk(self.id or ""):
            raise InputError("that id looks like an IRK; enter it in the IRK's field")
        key_path = resolve_entry(config, "tags", name := validate_name(self.name), self.was)
        config.set_value(key_path, {k: v for k, v in {"id": self.id, "irk": self.irk}.items() if v})
        for key in ("away_after_s", "not_home_after_s"):
            if (timeout_s := getattr(self, key)) is not UNSET:
                config.set_value((*key_path, key), timeout_s)
        if self.was and (owner := _find_owner(config, self.was)):
            tags = [name if tag == self.was else tag for tag in config.get("people", owner, "tags")]
            config.set_value(("people", owner, "tags"), tags)
        if self.owner is not UNSET:
            _set_owner(config, name, self.owner and validate_name(self.owner))
        for index in _find_filtering_ports(config, self.was):
            config.set_value(("serial", index, "filter"), name)


class RemoveTag(_Edit, tag="remove_tag"):
    """Removes the tag `name`, unless a serial port filters on it."""

    name: str

    def apply(self, config: TomlEditor) -> None:
        if _find_filtering_ports(config, self.name):
            raise InputError(f"{self.name!r} is a serial port's filter; remove that by hand first")
        _set_owner(config, self.name, None)
        config.remove_key(("tags", self.name))
        config.set_value(("tags",), {})  # without the table, unlisted devices would be tracked


class RenamePerson(_Edit, tag="person"):
    """Renames the person `was` to `name`."""

    name: str
    was: str

    def apply(self, config: TomlEditor) -> None:
        resolve_entry(config, "people", validate_name(self.name), self.was)


class RemovePerson(_Edit, tag="remove_person"):
    """Removes the person `name`. Their tags remain, as things."""

    name: str

    def apply(self, config: TomlEditor) -> None:
        config.remove_key(("people", self.name))


class SetTrackUnlisted(_Edit, tag="track_unlisted"):
    """Sets `track_unlisted`."""

    on: bool

    def apply(self, config: TomlEditor) -> None:
        config.set_value(("track_unlisted",), self.on)


class ToggleComponent(_Edit, tag="switch"):
    """Enables or disables a component that is enabled by the presence of its `table`."""

    table: Literal["history", "learning"]
    on: bool

    def apply(self, config: TomlEditor) -> None:
        config.set_table_enabled(self.table, self.on)


ConfigEdit = PutTag | RemoveTag | RenamePerson | RemovePerson | SetTrackUnlisted | ToggleComponent


def _find_owner(config: TomlEditor, tag: str) -> str | None:
    people = (config.get("people") or {}).items()
    return next((name for name, person in people if tag in person.get("tags", ())), None)


def _set_owner(config: TomlEditor, tag: str, owner: str | None) -> None:
    """Move `tag` to the person `owner`, who may be new. A person left with no tag is removed."""
    if (previous_owner := _find_owner(config, tag)) == owner:
        return
    if owner:
        tags = config.get("people", owner, "tags") or []
        config.set_value(("people", owner), {"tags": [*tags, tag]})
    if previous_owner:
        tags = [other for other in config.get("people", previous_owner, "tags") if other != tag]
        config.set_value(("people", previous_owner), {"tags": tags} if tags else None)


def _find_filtering_ports(config: TomlEditor, tag: str | None) -> list[int]:
    """Return the indices of the `[[serial]]` tables whose filter is `tag`."""
    ports = enumerate(config.get("serial") or ())
    return [index for index, serial in ports if tag and serial.get("filter") == tag]
