"""Determines the role of each table column from its name or from `--columns`."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Self

from blepos.core.ids import MAX_ID_CHARACTERS, normalize_anchor_id, normalize_name
from blepos.storage.toml import suggest_name

# Aliases are matched ignoring case, spaces, punctuation, a unit, and affixes such as `id`.
_ROLE_ALIASES = {
    "time": "timestamp ts t datetime epoch unixtime unixtimestamp seconds",
    "tag": "transmitter emitter wearable target phone smartphone",
    "anchor": "sensor receiver rx gateway gw node scanner sniffer reader locator station ap bssid",
    "rssi": "rss signal signalstrength dbm",
    "channel": "ch chan",
    "antenna": "ant",
    "x": "distx posx xpos positionx xposition coordx xcoord xcoordinate locx truex gtx",
    "y": "disty posy ypos positiony yposition coordy ycoord ycoordinate locy truey gty",
    "floor": "storey",
    "zone": "room area location",
    "mean_over_s": "",
}
_ROLES_BY_NAME = {
    name: role for role, names in _ROLE_ALIASES.items() for name in (role, *names.split())
}
# These names mean the tag in some data sets, and the fixed anchor in others.
_TAG_OR_ANCHOR = re.compile(r"beacon|ibeacon|device|mac|macaddress|address|addr|uuid|name")
# Numeric columns whose values can resemble RSSI.
_NON_RSSI_NAME = re.compile(
    r"(pos|dist)?z|height|altitude|azimuth|elevation|heading|bearing|orientation|direction|angle"
    r"|yaw|pitch|roll|lat(itude)?|lo?ng?|longitude|tx(power)?|measuredpower|noise|temp(erature)?"
    r"|(acc|accel|gyro?|mag)[xyz]|unnamed\d+|"
)
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "m": 1.0, "cm": 0.01, "mm": 1e-3}
_NAME_WITH_UNIT = re.compile(rf"(.*[^ _(\[])[ _(\[]+({'|'.join(_UNITS)}|dbm)[)\]]?")
_ID_AFFIX = re.compile(r"^(mac|id)(?=...)|(?<=..)(id|mac(address)?|address|name)$")
_OPTIONAL_COLUMNS = ("floor", "zone", "mean_over_s")
# Of two columns for one role, the lower rank wins.
_RANK_EXPLICIT, _RANK_EXACT, _RANK_ALIAS, _RANK_FALLBACK = range(4)


@dataclass(frozen=True)
class ColumnNames:
    """The parsed `--columns` option. A column with an empty name is ignored."""

    in_order: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse positional names (`time,anchor,,rssi`) or renames (`sensor=anchor,azimuth=`)."""
        parts = [[*map(_normalize_name, part.split("="))] for part in text.split(",")]
        if all(len(part) == 2 and part[0] for part in parts):
            return cls(renamed=dict(parts))
        if len(parts) > 1 and all(len(part) == 1 for part in parts):
            return cls(tuple(name for (name,) in parts))
        raise ValueError(
            "name every column in order, such as time,anchor,tag,rssi, "
            "or else rename some, such as sensor=anchor,beacon=tag"
        )

    def __str__(self) -> str:
        return ",".join(self.in_order or map("=".join, self.renamed.items()))


class Header:
    """The column roles of a table whose header row is `fields`.

    `anchors` holds the site's anchor labels. A column named after one is that anchor's RSSI.
    """

    def __init__(self, fields: list[str], overrides: ColumnNames, anchors: Collection[str]) -> None:
        self._original_names, self._overrides = [*map(_normalize_name, fields)], overrides
        self.names = [overrides.renamed.get(name, name) for name in self._original_names]
        if overrides.in_order:
            self.names = [*overrides.in_order, *[""] * (len(fields) - len(overrides.in_order))]
        self.role_indices: dict[str, int] = {}  # the column index of each role
        self.role_units: dict[str, float] = {}  # in seconds or metres, if the name has a unit
        self.unassigned_indices: list[int] = []  # columns that may hold an anchor's RSSI
        self._candidates: dict[str, list[tuple[int, int, float | None]]] = {}
        for index, name in enumerate(self.names):
            base_name, unit = _split_name_and_unit(name)
            if (
                name not in _ROLE_ALIASES
                and name != "device"
                and normalize_anchor_id(name) in anchors
            ):
                self.unassigned_indices.append(index)
            elif role := _ROLES_BY_NAME.get(name) or _ROLES_BY_NAME.get(base_name):
                is_explicit = overrides.in_order or self._original_names[index] in overrides.renamed
                rank = (
                    _RANK_EXPLICIT if is_explicit else _RANK_EXACT if name == role else _RANK_ALIAS
                )
                self._candidates.setdefault(role, []).append((rank, index, unit))
            elif base_name == "date":
                self._candidates.setdefault("time", []).append((_RANK_FALLBACK, index, None))
            elif not _NON_RSSI_NAME.fullmatch(base_name):
                self.unassigned_indices.append(index)
        for role, candidates in self._candidates.items():
            _, self.role_indices[role], unit = min(candidates)
            if unit:
                self.role_units[role] = unit
        # Excel omits trailing empty cells, and a survey's last columns are often empty.
        required_indices = (
            n for n, name in enumerate(self.names) if name and name not in _OPTIONAL_COLUMNS
        )
        self.min_width = 1 + max(required_indices, default=0)

    def validate_roles(self) -> None:
        """Raise an error if columns are duplicated, ambiguous or missing.

        Call this only once the line is known to be a header and not a title.
        """
        if duplicates := [
            name for name, count in Counter(self.names).items() if name and count > 1
        ]:
            raise ValueError(f"two columns are called {duplicates[0]!r}")
        for role, candidates in self._candidates.items():
            if (
                len(best_indices := [n for rank, n, _ in candidates if rank == min(candidates)[0]])
                > 1
            ):
                first_name, second_name = (self.names[index] for index in best_indices[:2])
                raise AmbiguousColumnError(
                    f"both {first_name!r} and {second_name!r} may be the {role}", first_name, role
                )
        for old_name, new_name in self._overrides.renamed.items():
            self._validate_rename(old_name, new_name)
        if ("x" in self.role_indices) != ("y" in self.role_indices):
            raise ValueError("the header has only one of x and y")

    def _validate_rename(self, old_name: str, new_name: str) -> None:
        """Raise an error if the column `old_name` is absent and the rename is needed.

        One `--columns` option applies to all input files, of which some may need no rename or have
        no ground truth.
        """
        if old_name in self._original_names:
            return
        if new_name and new_name in self._original_names and new_name not in _ROLE_ALIASES:
            raise AmbiguousColumnError(
                f"--columns {old_name}={new_name} is the wrong way round", new_name, old_name
            )
        if (role := _ROLES_BY_NAME.get(_split_name_and_unit(new_name)[0])) not in (
            None,
            "x",
            "y",
            "zone",
            *self.role_indices,
        ):
            remedy = suggest_name(old_name, filter(None, self._original_names))
            raise AmbiguousColumnError(f"no column is called {old_name!r} ({remedy})", "NAME", role)

    def find_ambiguous_id_columns(self) -> list[int]:
        """Return the indices of columns whose name could mean either the tag or the anchor."""
        base_names = (
            (index, _split_name_and_unit(self.names[index])[0]) for index in self.unassigned_indices
        )
        return [index for index, base_name in base_names if _TAG_OR_ANCHOR.fullmatch(base_name)]

    def assign_role(self, index: int, role: str) -> None:
        self.unassigned_indices.remove(index)
        self.role_indices[role] = index

    def pad_row(self, fields: list[str]) -> list[str]:
        """Validate the length of `fields`, and append an empty field that represents absent
        columns.
        """
        field_count, expected_count = len(fields), len(self.names)
        if field_count == expected_count:
            return [*fields, ""]
        if field_count < self.min_width or "".join(fields[expected_count:]).strip():
            raise ValueError(f"{field_count} columns, where the header has {expected_count}")
        return [*fields, *[""] * expected_count]

    def make_getter(self, *roles: str) -> Callable[[list[str]], Any]:
        """Return a function that extracts the cells for `roles` from a row padded by `pad_row`."""
        return itemgetter(*(self.role_indices.get(role, -1) for role in roles))


class AmbiguousColumnError(Exception):
    """A column's role cannot be determined. The message suggests a `--columns` value."""

    def __init__(self, cause: str, name: str, role: str | None) -> None:
        super().__init__(f"{cause}; say which is which with --columns, such as {name}={role}")


def _normalize_name(name: str) -> str:
    """Return `name` normalised and in lower case.

    It is truncated to one character over the id limit, which keeps it invalid and bounds regex
    matching time.
    """
    name = normalize_name(name).lower()[: MAX_ID_CHARACTERS + 1]
    return "" if name == "-" else name


def _split_name_and_unit(name: str) -> tuple[str, float | None]:
    unit = None
    if match := _NAME_WITH_UNIT.fullmatch(name):
        name, unit = match[1], _UNITS.get(match[2])
    base_name = re.sub(r"[\W_]", "", name)
    is_known = base_name in _ROLES_BY_NAME or _TAG_OR_ANCHOR.fullmatch(base_name)
    return base_name if is_known else _ID_AFFIX.sub("", base_name) or base_name, unit


def get_base_name(name: str) -> tuple[str, float | None]:
    """Return the column `name` without case, punctuation, affix or unit, and the unit's scale."""
    return _split_name_and_unit(_normalize_name(name))
